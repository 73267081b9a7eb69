"""Invariants and traces of the first release open whole, and are judged as they were then.

The invariants come from a healthy run on two ranks. In the traced run, both have one shard and neither clips.
"""

import json
from pathlib import Path

import pytest

from preflight.cli.main import main
from preflight.invariants.codec import decode, encode
from preflight.invariants.facts import Call, RunEnd, Step, Update
from preflight.invariants.judge import Judge
from preflight.invariants.rank_states import RankStates
from preflight.invariants.relations import migration, storing
from preflight.model.config import Config

FOLDER = Path(__file__).with_name("v1")
INVARIANTS, TRACE = FOLDER / "invariants.json", FOLDER / "trace.jsonl"
SECOND_RANK = FOLDER / "trace.jsonl.rank1"
SAVED_AS = {
    "written": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: f"\n{text}".replace("\n", "\n\n").encode(),
}


def verify(folder, *words):
    files = ["-i", str(folder / INVARIANTS.name), "--from-trace", str(folder / TRACE.name)]
    return main(["verify", "--json", "-", *files, *words])


def copy_to(folder, save=str.encode):
    for file in (INVARIANTS, TRACE, SECOND_RANK):
        (folder / file.name).write_bytes(save(file.read_text()))


def problems(capsys):
    findings = json.loads(capsys.readouterr().out)["findings"]
    return [(f["id"], f["step"], f["hosts"], f["line"]) for f in findings if f["status"] in ("warn", "fail")]


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_trace_is_judged_against_the_invariants(form, tmp_path, capsys):
    copy_to(tmp_path, SAVED_AS[form])
    assert verify(tmp_path) == 1
    assert problems(capsys) == [("training.same_data", 1, ["node0", "node1"], None)]
    assert verify(tmp_path, "--skip", "training.same_data") == 1
    assert problems(capsys) == [("training.calls", 1, ["node0", "node1"], 17)]


def test_no_invariant_is_lost():
    again = json.loads(storing.dumps(storing.load(str(INVARIANTS))))
    stored = INVARIANTS.read_text()
    for old, new in migration.RENAMED.items():
        stored = stored.replace(old, new)
    assert again["invariants"] == json.loads(stored)["invariants"]


@pytest.mark.parametrize(
    ("relation", "calls", "id"),
    [
        ("clips after backward", ["backward", "clip", "backward"], "training.clip_order"),
        ("clips after unscaling", ["backward", "unscale", "clip", "unscale"], "training.clip_order"),
        ("scheduler steps after update", ["backward", "scheduler"], "training.calls"),
    ],
)
def test_a_relation_that_a_template_took_over_still_fails_under_its_id(relation, calls, id):
    line = {"subject": "step SGD", "when": "training", "holds": {relation: True}}
    text = json.dumps({"format_version": 1, "runs": 1, "steps": 9, "invariants": [line]})
    judge = Judge(Config(), storing.loads(text, "file"))
    for number in (1, 2):
        judge.see(Step(number, Update("SGD"), calls=[Call(name, target="SGD") for name in calls]))
    assert {id: problem.status for id, problem in judge.problems().items()} == {id: "fail"}


def test_no_fact_is_lost():
    for line in TRACE.read_text().splitlines()[1:]:
        [(kind, data)] = json.loads(line).items()
        record = decode({"step": Step, "gathering": RankStates, "ending": RunEnd}[kind], data)
        assert json.loads(encode(record)) == data


def test_the_trace_is_learned_from_and_merged(tmp_path):
    merged = str(tmp_path / "merged.json")
    assert main(["learn", "-o", merged, "--merge", str(INVARIANTS), "--from-trace", str(TRACE)]) == 0
    assert main(["verify", "-i", merged, "--from-trace", str(TRACE)]) == 0


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (INVARIANTS, lambda text: '{"format_version": 3}', "reads up to 2; upgrade preflight"),
        (TRACE, lambda text: '{"format_version": 2}', "reads up to 1; upgrade preflight"),
        (INVARIANTS, lambda text: text[:-90], "cut short or wrongly edited"),
        (
            INVARIANTS,
            lambda text: text.replace('"clips": true', '"clips": "true"'),
            '"clips": true, unquoted',
        ),
        (TRACE, lambda text: text[:30], "not a trace"),
        (SECOND_RANK, lambda text: TRACE.read_text(), "this is the trace of rank 0"),
    ],
)
def test_a_newer_or_damaged_file_is_refused_by_name(file, change, message, tmp_path, capsys):
    copy_to(tmp_path)
    (tmp_path / file.name).write_text(change(file.read_text()))
    assert verify(tmp_path) == 2
    error = capsys.readouterr().err
    assert f"{file.name}:" in error
    assert message in error
