import json
import math
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic_core import to_json

from preflight.model.encoded import Encoded
from preflight.model.errors import InputError
from preflight.model.finding import Measurement
from preflight.model.report import Report
from preflight.reports.outputs import render
from preflight.reports.saved import load_report
from preflight.runner.control.messages import decode, encode
from tests.support.reports import cluster_report, hostile_report

# The least that format 1 promises. Every later release has to open it.
FORMAT_1 = {
    "format_version": 1,
    "verdict": "fail",
    "exit_code": 1,
    "seconds": None,
    "world_size": 4,
    "hosts": ["n0", "n1", "n2", "n3"],
    "findings": [
        {"id": "network.pairs", "status": "fail", "message": "Slow", "fix": "Drop it", "hosts": ["n2"]}
        | {"ranks": None, "file": None, "line": None, "step": None, "from_a_later_release": 1}
    ],
    "measurements": [{"id": "network.all_reduce", "name": "bus_bandwidth", "value": 1, "unit": "B/s"}],
    "culprits": {"hosts": ["n2"], "links": [["n0", "n1"]]},
    "jobs": [{"file": "train.sbatch", "launcher": "slurm", "nodes": None, "env": {"NCCL_DEBUG": "WARN"}}],
    "from_a_later_release": {},
}


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "r.json").write_text(text, encoding=encoding)
        return load_report(tmp_path / "r.json")

    return load


@pytest.mark.parametrize(
    "report", [replace(cluster_report(5, cut=[(0, 1)]), evidence={"a": [1, None]}), hostile_report()]
)
def test_a_report_comes_back_as_it_was(load, report):
    assert load(render(report, "json")) == report


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_opens_and_shows_in_every_format(load, encoding):
    report = load(json.dumps(FORMAT_1), encoding)
    assert report.culprits.exclude == ("n1", "n2")
    for name in ("table", "json", "html", "markdown", "junit", "prometheus"):
        assert "network.pairs" in render(report, name)


def test_a_gutter_wider_than_the_table_still_ends(load):
    finding = FORMAT_1["findings"][0] | {"file": "a", "line": 10**120, "detail": "the line"}
    assert "| the line" in render(load(json.dumps(FORMAT_1 | {"findings": [finding]})), "table")


def test_what_is_not_a_number_is_null(load):
    odd = Measurement(id="a.b", name="c", value=math.nan, unit="s")
    text = render(
        replace(cluster_report(2, slow=()), measurements=(odd,), evidence={"a": [math.inf]}), "json"
    )
    data = json.loads(text, parse_constant=pytest.fail)
    assert (data["measurements"][0]["value"], data["evidence"]) == (None, {"a": [None]})
    assert load(text).measurements == ()


def test_encoded_results_are_saved_as_plain_data_and_escaped():
    results = {"plain": {"node0": [1.5]}, "odd": {"n\u0153ud\x7f": "NaN"}}
    encoded = {name: Encoded(value, to_json(value)) for name, value in results.items()}
    report = replace(cluster_report(2, slow=()), evidence={"world_size": 2, "results": encoded})
    text = render(report, "json")
    assert text.isascii()
    assert json.loads(text)["evidence"] == {"world_size": 2, "results": results}
    # As it reaches a script that called the gate.
    assert decode(Report, encode(report)).evidence["results"] == results


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "the file is empty"),
        ('{\n"verdict": "fa', "not a JSON report, as --json writes it: line 2"),
        ("[]", "expected a JSON object"),
        ("[" * 100_000, "nesting"),
        ("{}", "no format_version"),
        (json.dumps(FORMAT_1 | {"format_version": 2}), "format_version is 2.* upgrade preflight"),
        (json.dumps(FORMAT_1 | {"verdict": "fine"}), "verdict: Input should be 'pass'"),
        (json.dumps(FORMAT_1 | {"findings": [{"id": "a.b"}]}), r"findings\.0\.status: Field required"),
        (json.dumps(FORMAT_1 | {"culprits": 3}), "culprits: "),
    ],
    ids=range(9),
)
def test_anything_else_is_refused_with_the_cause(load, text, cause):
    with pytest.raises(InputError, match=rf"r\.json: .*{cause}"):
        load(text)


few_hosts = st.lists(st.sampled_from(["n0", "n1", "other", ""]), max_size=3)
measurements = st.fixed_dictionaries(
    {
        "id": st.sampled_from(["network.pairs", "storage.throughput", ""]),
        "name": st.sampled_from(["bus_bandwidth", "bus_bandwidth_by_size"]),
        "value": st.floats(width=32),
        "unit": st.sampled_from(["B/s", "s", ""]),
        "hosts": few_hosts,
        "ranks": st.lists(st.integers(-1, 3), max_size=2),
        "subject": st.sampled_from([None, "", "a", "b", "c", "d"]),
        "message_bytes": st.none() | st.integers(-1, 2**40),
    }
)


@settings(max_examples=25, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(measurements, max_size=12), few_hosts)
def test_whatever_a_sites_check_measured_shows_in_every_format(load, measured, hosts):
    report = load(json.dumps(FORMAT_1 | {"measurements": measured, "hosts": hosts}))
    for name in ("table", "json", "html", "markdown", "junit", "prometheus"):
        assert "network.pairs" in render(report, name)
