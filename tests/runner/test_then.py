"""`--then`: the gate's process becomes the training."""

import json
import os
import subprocess
import sys
import time

import pytest

from tests.support.gate import MISBEHAVING, run_command, run_gate

CORES = sorted(os.sched_getaffinity(0))
TRAIN = """\
import json, os, sys
seen = {"argv": sys.argv[1:], "cores": sorted(os.sched_getaffinity(0)), "flags": sys.orig_argv[1],
        "descriptors": len(os.listdir("/proc/self/fd")), "quieted": "TORCH_CPP_LOG_LEVEL" in os.environ}
if os.environ.get("FAIL_FIRST") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(9)
if "RANK" in os.environ and not os.environ.get("FAIL_FIRST"):
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    seen["total"] = total.item()
    dist.destroy_process_group()
with open(f"trained{os.environ.get('RANK', '')}", "w") as file:
    json.dump(seen, file)
sys.exit(int(os.environ.get("EXIT", 0)))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pretrain_gpt.py").write_text(TRAIN)
    return tmp_path


def test_training_follows_a_go_as_if_the_gate_had_not_run(folder):
    arguments = ["--tensor-model-parallel-size", "2", "--json", "theirs", "--", "--help"]
    result = run_gate("--only=layout,network", "--then", "pretrain_gpt.py", *arguments, cwd=folder)
    assert result.code == 0, result.log
    assert result.report["jobs"][0]["tensor_parallel"] == 2
    for rank in (0, 1):
        assert json.loads((folder / f"trained{rank}").read_text()) == {
            "argv": arguments,
            "cores": CORES,
            "flags": "-u",
            "descriptors": 4,
            "quieted": False,
            "total": 2,
        }


def test_a_no_go_leaves_the_training_unexecuted(folder):
    result = run_gate(
        "--only=layout", "--then", "pretrain_gpt.py", "--tensor-model-parallel-size=4", cwd=folder
    )
    assert result.code == 1
    assert result.findings("layout.degree_product", "fail")
    assert not list(folder.glob("trained*"))


def test_a_module_may_stand_for_the_script_and_its_exit_code_comes_through(folder):
    # With this, importing torch binds the gate's process to one core.
    env = {"EXIT": 7, "OMP_PROC_BIND": "true", "OMP_NUM_THREADS": 2}
    result = run_gate("--only=layout", "--then", "-m", "pretrain_gpt", "x", ranks=None, cwd=folder, env=env)
    assert result.code == 7
    seen = json.loads((folder / "trained").read_text())
    assert (seen["argv"], seen["cores"]) == (["x"], CORES)


def test_it_never_starts_with_a_rank_missing(folder):
    env = {"MISBEHAVE": "kill_rank", "MISBEHAVE_ON": "1"}
    arguments = (*MISBEHAVING, "--ranks=2", "--fail-on=never", "--then", "pretrain_gpt.py")
    result = run_gate(*arguments, ranks=None, cwd=folder, env=env)
    assert result.code == 3
    assert not list(folder.glob("trained*"))


def test_a_restart_runs_the_quick_profile_and_keeps_the_earlier_report(folder):
    arguments = ("--only=network", "--tp=2", "--json=report.json", "--then", "pretrain_gpt.py")
    result = run_gate(*arguments, torchrun=["--max-restarts=1"], cwd=folder, env={"FAIL_FIRST": 1})
    assert result.code == 0, result.log
    groups = [
        {one["group"] for one in json.loads((folder / name).read_text())["measurements"]}
        for name in ("report.json", "report.restart1.json")
    ]
    assert groups == [{"world", "tp"}, {"world"}]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--then"], "--then needs SCRIPT"),
        (["--then", "absent.py"], "absent.py: no such file"),
        (["--train-nodes=2", "--then", "pretrain_gpt.py"], "cannot leave out spares"),
        (["--nodelist-file=x"], "needs --train-nodes"),
        (["--tp=0"], "not a whole number above 0"),
        (["--rank-order=tp-xx"], "rank order 'tp-xx'"),
        (["--framework=megatorn"], "did you mean 'megatron'?"),
        (["--dead-line=3"], "did you mean '--deadline'?"),
        (["--deadline=soon"], "--deadline: 'soon' is not a duration"),
        (["--deadline=99999999999"], "86400"),
        (["--config=~nobody-at-all/x.yaml"], "No such file"),
        (["--then", "x" * 300], "no such file"),
        (["--job=absent.sbatch"], "absent.sbatch"),
        (["--baseline=pretrain_gpt.py"], "pretrain_gpt.py"),
    ],
)
def test_bad_usage_exits_2_with_its_cause(arguments, said, folder):
    result = run_command([sys.executable, "-m", "preflight", *arguments], cwd=folder)
    assert result.code == 2
    assert said in result.log
    assert "Traceback" not in result.log


def test_a_signal_after_the_verdict_still_keeps_it_from_training(folder):
    # The gate waits to write this report until it is read, and writes the JSON meanwhile.
    os.mkfifo(folder / "report.md")
    arguments = ["--only=layout", "--json=report.json", "--markdown=report.md", "--then", "pretrain_gpt.py"]
    with subprocess.Popen([sys.executable, "-m", "preflight", *arguments], cwd=folder) as gate:
        while not (folder / "report.json").exists():
            assert gate.poll() is None
            time.sleep(0.02)
        gate.terminate()
        assert "PASS" in (folder / "report.md").read_text()
    assert gate.returncode == 3
    assert not (folder / "trained").exists()


def test_the_guardian_imports_nothing_heavy():
    code = (
        "import sys, preflight.cli.run; print({'torch', 'pydantic', 'preflight.checks'} & set(sys.modules))"
    )
    assert run_command([sys.executable, "-c", code]).log.strip() == "set()"
