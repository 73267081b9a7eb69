import pytest

from preflight.checks.network.collectives import Timings
from tests.support.site import Site, blame

pytestmark = pytest.mark.needs("cc")

SIZE = 2**28


def table(gigabytes, wrong=0):
    half = f"1200.0 223.70 {gigabytes} {wrong}"
    return f"echo '{SIZE} {SIZE // 4} float sum -1 {half} {half}'; echo '# Avg bus bandwidth : 68.4'"


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch, hosts=2, gpus=2, cuda=True)
    site.answers["sweep_collective"] = lambda here, sweep: Timings([(SIZE, SIZE / 400e9)], None, 0)
    for host in site.hosts:
        host.program("all_reduce_perf", table(410))
    return site


def run(site, **settings):
    return site.run("network.nccl_tests", settings={"network.nccl_tests": settings})


def test_agreement(site):
    assert (
        run(site).message("network.nccl_tests")
        == "all_reduce_perf gives 410 GB/s, in line with our own figure"
    )
    figures = [
        (m.subject, round(m.value / 1e9), m.message_bytes) for m in site.measurements if m.hosts == ("node1",)
    ]
    assert figures == [("nccl-tests", 410, SIZE), ("preflight", 400, SIZE)]


@pytest.mark.parametrize("theirs", [200, 800])
def test_disagreement_either_way(site, theirs):
    site[1].program("all_reduce_perf", table(theirs))
    problem = run(site).problem
    assert blame(problem) == ("network.nccl_tests", "warn", ("node1",), False)
    assert f"gives {theirs} GB/s and torch 400 GB/s, at 256 MiB" in problem.message


def test_one_low_reading_is_measured_again_and_not_reported(site):
    mark = site[1].folder / "ran"
    site[1].program(
        "all_reduce_perf", f"if [ -e {mark} ]; then {table(405)}; else {table(90)}; fi; touch {mark}"
    )
    rates = iter([100e9] * 2 + [400e9] * 4)
    site.answers["sweep_collective"] = lambda here, sweep: Timings([(SIZE, SIZE / next(rates))], None, 0)
    assert run(site).status("network.nccl_tests") == "pass"
    assert site.ranks_in_steps("run_nccl_test") == [[1, 3], [3]]
    assert site.ranks_in_steps("sweep_collective") == [[0, 1, 2, 3], [0, 1]]


def test_a_tighter_tolerance_cannot_warn_on_one_reading(site):
    site[1].program("all_reduce_perf", table(340))
    assert run(site).problems == []
    assert site.judge_again("network.nccl_tests", tolerance=0.1).status("network.nccl_tests") == "unverified"


def test_our_figure_comes_from_the_all_reduce_that_was_timed_anyway(site):
    site.run("network.all_reduce")
    alone = len(site.ranks_in_steps("sweep_collective"))
    found = site.run("network.all_reduce", "network.nccl_tests")
    assert "in line with our own figure" in found.message("network.nccl_tests")
    assert len(site.ranks_in_steps("sweep_collective")) == 2 * alone


def test_it_is_not_started_just_before_the_deadline(site):
    site.seconds_left = lambda: 5
    assert run(site).status("network.nccl_tests") == "unverified"
    assert site.ranks_in_steps("release_gpu") == []


def test_without_a_figure_of_ours_it_is_compared_with_the_model_and_its_peers(site):
    site.cuda = False
    site[1].program("all_reduce_perf", table(20))
    assert "gives 20 GB/s where a healthy H100 SXM host gives" in run(site).problem.message
    site[1].program("all_reduce_perf", table(250))
    assert "gives 250 GB/s where a host with the same GPUs gives 410 GB/s" in run(site).problem.message


def test_wrong_values_fail_the_host(site):
    site[0].program("all_reduce_perf", f"{table(410, wrong=3)}; exit 1")
    assert blame(run(site).problem) == ("network.nccl_tests", "fail", ("node0",), True)


@pytest.mark.parametrize(
    ("script", "words", "quoted"),
    [
        ("echo 'Test NCCL failure common.cu:1005' >&2; exit 3", "exited with code 3", "common.cu:1005"),
        (f"{table(410)}; kill -SEGV $$", "killed by signal 11", "410"),
        ("echo '<html>'", "printed no result", "<html>"),
        ("echo started; sleep 600", "did not finish within 1 s", "all_reduce_perf -b 268435456"),
    ],
)
def test_a_broken_tool_is_quoted(site, script, words, quoted):
    site[1].program("all_reduce_perf", script)
    problem = run(site, timeout=1 if "sleep" in script else 60).problem
    assert (problem.status.value, words in problem.message, quoted in problem.detail) == ("error", True, True)


def test_the_environment_stays_out_of_the_report(site):
    site[1].env["PROJECT"] = "unannounced"
    site[1].program(
        "all_reduce_perf", 'echo "{\\"env\\":[\\"PROJECT=$PROJECT\\"]"; env | grep PROJECT; exit 1'
    )
    assert "unannounced" not in repr(run(site).problem)


def test_it_runs_outside_the_jobs_mpi_after_every_rank_has_freed_its_gpu(site):
    released = []
    site.answers["release_gpu"] = lambda here: released.append(here.rank)
    site[0].env |= {"PMI_RANK": "0", "SLURM_JOB_ID": "7", "NCCL_DEBUG_FILE": "own.log", "NCCL_ALGO": "Ring"}
    record = site[0].folder / "record"
    site[0].program(
        "all_reduce_perf", f'echo "$PMI_RANK$SLURM_JOB_ID$NCCL_DEBUG_FILE$NCCL_ALGO $*" > {record}'
    )
    run(site)
    assert (released, record.read_text()) == (
        [0, 1, 2, 3],
        f"Ring -b {SIZE} -e {SIZE} -w 5 -n 20 -c 1 -g 2\n",
    )


def test_siblings_in_a_configured_folder(site):
    folder = site[0].program("reduce_scatter_perf", table(300)).parent
    found = run(site, folder=str(folder), tests=["all_reduce", "reduce_scatter"])
    assert "reduce_scatter_perf gives 300 GB/s" in found.message("network.nccl_tests")
    assert "There is no alltoall_perf in" in run(site, folder=str(folder), tests=["alltoall"]).problem.message


def test_absent_it_says_how_to_get_it(site):
    site[1].env["PATH"] = "/nowhere"
    assert run(site).status("network.nccl_tests") == "unverified/pass"
    site[0].env["PATH"] = "/nowhere"
    (finding,) = run(site)
    assert (finding.status.value, "github.com/NVIDIA/nccl-tests" in finding.message) == ("skip", True)
