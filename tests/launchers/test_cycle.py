"""Requeueing, the history and the administrators' scripts, on a real Slurm and as an ordinary user."""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from preflight.history import store
from preflight.history.record import record_of
from tests.launchers.conftest import Workspace
from tests.support.gate import kill_all
from tests.support.history import blame, gate_report
from tests.support.hosts import Hosts, needs_hosts
from tests.support.slurm import Slurm, needs_slurm

pytestmark = [needs_hosts, needs_slurm, pytest.mark.needs("setpriv")]

RATE = 200
SMALL = ("--ntasks-per-node=1", "--cpus-per-task=2")
ONE_RANK = {"#SBATCH --gpus-per-node=8\n": "", "GPUS_PER_NODE=8": "GPUS_PER_NODE=1"}
# A site's check that fails on the hosts that have a file bad-HOST in the job's folder.
MARKED_HOSTS = "only: [site]\ncommands: {{site.cable: 'test ! -e {}/bad-$(hostname)'}}\n"
# Slurm's hooks run the script that a test has left for this node, once.
HOOK = """#!/bin/sh
script=$0.$SLURMD_NODENAME
/bin/mv "$script" "$script.running" 2>/dev/null || exit 0
/bin/bash "$script.running"; status=$?
: >"$script.done"
exit $status
"""


@pytest.fixture(scope="module")
def slurm():
    with Hosts(4, mbit=RATE) as hosts:
        for name in ("prolog", "healthcheck"):
            (hosts.scratch / name).write_text(HOOK)
            (hosts.scratch / name).chmod(0o755)
        config = (
            f"Prolog={hosts.scratch}/prolog\nHealthCheckProgram={hosts.scratch}/healthcheck\nHealthCheckInterval=2\n"
            "SchedulerParameters=batch_sched_delay=0,sched_interval=1,nohold_on_prolog_fail\n"
        )
        with Slurm(hosts, "nobody", config) as slurm:
            yield slurm


class Jobs(Workspace):
    """The ordinary user's folder, and what that user does there."""

    def __init__(self, slurm):
        super().__init__(Path(tempfile.mkdtemp(dir=slurm.hosts.scratch)))
        shutil.chown(self.folder, slurm.user)
        self.slurm, self.history = slurm, self.folder / "preflight-history"
        self.env = {"HOME": str(self.folder)} | self.config(MARKED_HOSTS.format(self.folder))

    def start_cycle(self, *options, edits=None):
        script = self.folder / "train.sbatch"
        script.write_text(self.template("slurm-requeue", ONE_RANK | (edits or {})))
        return self._id(self.slurm.run("bash", script, *self._options(options), env=self.env))

    def submit(self, line, *options):
        return self._id(self.slurm.run("sbatch", *self._options(options), f"--wrap={line}", env=self.env))

    def _options(self, options):
        return "--parsable", f"--chdir={self.folder}", *SMALL, *options

    def _id(self, said):
        *self.notes, job = said.splitlines()
        assert job.isdecimal(), said
        return job

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.slurm.run("scontrol", "show", "job", job)))

    def finish(self, job):
        """Waits for the job's last attempt, and spares a requeued one Slurm's two minutes of delay."""
        spared = {"0"}

        def ended():
            shown = self.show(job)
            assert shown["Priority"] != "0" or shown["JobState"] != "PENDING", "the job is held"
            # The delay is what gives the earlier attempt the time to add its exclusions.
            is_delayed = shown["JobState"] == "PENDING" and shown["Restarts"] not in spared
            if is_delayed and not self.slurm.has_processes(job):
                # slurmd refuses a launch in the second of the requeue, with "Job credential revoked".
                self.slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now+2")
                spared.add(shown["Restarts"])
            return shown["JobState"] in ("COMPLETED", "FAILED", "CANCELLED")

        self.slurm.wait_until(ended)
        return self.show(job)

    def log(self, job, suffix=""):
        return (self.folder / f"slurm-{job}.out{suffix}").read_text(errors="replace")

    def hosts(self):
        said = self.slurm.run("python", "-m", "preflight", "history", self.history, "--json=-")
        return {host["host"]: host for host in json.loads(said)["hosts"]}


@pytest.fixture
def jobs(slurm):
    yield Jobs(slurm)
    slurm.admin("scancel", "--partition=main")
    slurm.admin("scontrol", "update", "NodeName=node[0-3]", "State=RESUME")
    slurm.hosts.slow_nic(1, RATE)
    slurm.wait_until(lambda: slurm.run("sinfo", "--noheader", "--format=%t").split() == ["idle"])


def test_a_job_on_a_slow_host_requeues_itself_and_trains_and_later_jobs_avoid_the_host(slurm, jobs):
    slurm.hosts.slow_nic(1, RATE // 10)
    jobs.config("only: [runner, network.pairs]")
    job = jobs.start_cycle("--nodes=3")
    shown = jobs.finish(job)
    assert (shown["JobState"], shown["Restarts"], shown["ExcNodeList"]) == ("COMPLETED", "1", "node1"), (
        jobs.log(job)
    )
    assert shown["UserId"].startswith("nobody")
    assert jobs.trained() == {"node0": "3", "node2": "3", "node3": "3"}
    assert "preflight: FAIL (no-go)" in jobs.log(job) and f"requeueing job {job} away from node1" in jobs.log(
        job
    )
    bad = jobs.hosts()["node1"]
    assert bad["excluded"] and (bad["last_fault"]["id"], bad["last_fault"]["job_id"]) == (
        "network.pairs",
        job,
    )

    # The good run did not make the history forget, and the user's own exclusion is kept beside it.
    later = jobs.start_cycle("--nodes=2", "--hold", edits={"#SBATCH --requeue": "#SBATCH --requeue -x node0"})
    assert jobs.show(later)["ExcNodeList"] == "node[0-1]"


def test_a_job_whose_host_dies_in_mid_run_comes_back_elsewhere(slurm, jobs):
    pause = 'import os\nos.getenv("SLURM_RESTART_COUNT") or os.system("touch running; sleep 600")\n'
    train = jobs.folder / "train.py"
    train.write_text(pause + train.read_text())
    job = jobs.start_cycle("--nodes=2")
    slurm.wait_until((jobs.folder / "running").exists)
    try:
        kill_all(slurm.hosts.processes(1))
        # As the controller would do after SlurmdTimeout, which is five minutes.
        slurm.admin("scontrol", "update", "NodeName=node1", "State=DOWN", "Reason=Not responding")
        shown = jobs.finish(job)
    finally:
        slurm.start_node(1)
    assert (shown["JobState"], shown["Restarts"], shown["ExcNodeList"]) == ("COMPLETED", "1", "node1"), (
        jobs.log(job)
    )
    assert list(jobs.trained().values()) == ["2", "2"] and "node1" not in jobs.trained()
    assert [name for name, host in jobs.hosts().items() if host["excluded"]] == ["node1"]


def test_a_name_that_slurm_no_longer_knows_stays_off_the_exclude_list(slurm, jobs):
    hosts = ("retired", *slurm.hosts.names)
    store.write(jobs.history, record_of(gate_report(hosts, blame("retired"), blame("node2"))))
    job = jobs.start_cycle("--nodes=2", "--hold")
    assert jobs.show(job)["ExcNodeList"] == "node2"
    assert jobs.notes == ["preflight: Not excluded, since Slurm has no such node: retired"]


def test_under_torchrun_the_limit_the_users_exclusions_and_the_earlier_log_are_kept(jobs):
    for host in ("node1", "node2"):
        (jobs.folder / f"bad-{host}").touch()
    torchrun = "torchrun --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=node0:29400"
    job = jobs.submit(f"srun -K1 {torchrun} -m preflight --requeue 1", "--nodes=2", "--exclude=node3")
    shown = jobs.finish(job)
    assert (shown["JobState"], shown["Restarts"], shown["ExcNodeList"]) == ("FAILED", "1", "node[1,3]"), (
        jobs.log(job)
    )
    assert "--exclude=node1" in jobs.log(job, ".attempt0")
    assert "restarted 1 time, and --requeue allows 1" in jobs.log(job) and "--exclude=node2" in jobs.log(job)


def test_a_fault_of_the_config_is_not_requeued_even_beside_a_bad_host(jobs):
    (jobs.folder / "bad-node1").touch()
    job = jobs.submit("srun python -m preflight --requeue 3 --only site,layout --tp 3", "--nodes=2")
    shown = jobs.finish(job)
    assert (shown["JobState"], shown["Restarts"]) == ("FAILED", "0")
    assert "not requeued: layout.degree_product would fail on other hosts too" in jobs.log(job)


def requeue_line(retry):
    """A batch script's line that requeues as the gate and `diagnose` do, without their seconds of imports."""
    code = (
        "from preflight.history.actions import *; "
        f"try_requeue(lambda: Retry({retry}), 5, slurm.own_job()); raise SystemExit(1)"
    )
    return f'python -c "{code}"'


@pytest.mark.parametrize(
    ("options", "restarts", "advice"),
    [
        ((), "1", "failure.hang came at step 40 before too"),
        (("--no-requeue",), "0", "Add `#SBATCH --requeue`, and submit it again with: sbatch --exclude=node0"),
        (("--nodelist=node0",), "0", "the job asks for node0 by name"),
        (("--exclude=node[1-3]",), "0", "main has 0 nodes and the job needs 1"),
    ],
)
def test_a_requeue_that_cannot_help_is_refused_with_advice(jobs, options, restarts, advice):
    job = jobs.submit(requeue_line("('node0',), ('failure.hang', 40)"), *options)
    shown = jobs.finish(job)
    assert (shown["JobState"], shown["Restarts"]) == ("FAILED", restarts), jobs.log(job)
    assert advice in jobs.log(job)


def test_a_job_that_its_owner_has_cancelled_stays_cancelled(jobs):
    job = jobs.submit(f"trap '' TERM; scancel $SLURM_JOB_ID; {requeue_line('()')}")
    shown = jobs.finish(job)
    assert (shown["JobState"], shown["Restarts"]) == ("CANCELLED", "0")
    assert "is being cancelled" in jobs.log(job)


def test_one_task_of_an_array_is_requeued_without_the_others(jobs):
    line = f'[ "$SLURM_ARRAY_TASK_ID$SLURM_RESTART_COUNT" != 1 ] || {requeue_line("()")}'
    job = jobs.submit(line, "--array=0-1")
    ends = [jobs.finish(f"{job}_{task}") for task in (1, 0)]
    assert [(end["JobState"], end["Restarts"]) for end in ends] == [("COMPLETED", "1"), ("COMPLETED", "0")]


def install(slurm, jobs, hook, hosts, edits=None):
    """Has Slurm run a shipped script once on each host. Returns a function that says whether all have."""
    edits = {
        "/opt/preflight/bin/python": f"{sys.executable}\nexport SLURM_CONF={slurm.env['SLURM_CONF']}",
        "OPTIONS=()": f"OPTIONS=(--config {jobs.folder}/site.yaml --history {jobs.history} --deadline 200)",
        "--kill-after=2 55": "--kill-after=2 220",
        "DRAIN=no": "DRAIN=yes",
        "export PATH=": f'logger() {{ echo "$*" >>{jobs.folder}/syslog; }}\nexport PATH=',
    } | (edits or {})
    scripts = [slurm.hosts.scratch / f"{hook}.{host}" for host in hosts]
    for script in scripts:
        Path(f"{script}.done").unlink(missing_ok=True)
        (jobs.folder / "script").write_text(jobs.template(f"slurm-{hook}", edits))
        (jobs.folder / "script").rename(script)
    return lambda: all(Path(f"{script}.done").exists() for script in scripts)


def reasons(slurm):
    lines = slurm.run("sinfo", "--Node", "--noheader", "--states=drain", "--format=%N %E").splitlines()
    return dict(line.split(" ", 1) for line in lines)


def test_the_prolog_drains_a_bad_node_with_its_reason_and_the_job_runs_on_a_good_one(slurm, jobs):
    (jobs.folder / "bad-node0").touch()
    have_run = install(slurm, jobs, "prolog", ["node0", "node1"])
    shown = jobs.finish(jobs.submit("true", "--exclude=node[2-3]"))
    assert have_run() and (shown["JobState"], shown["NodeList"]) == ("COMPLETED", "node1")
    assert reasons(slurm) == {"node0": "preflight: site.cable: The command exited with code 1 on node0"}
    assert "site.cable" in (jobs.folder / "syslog").read_text()


def test_a_prolog_that_breaks_drains_nothing(slurm, jobs):
    (jobs.folder / "bad-node0").touch()
    jobs.config("no_such_key: 1")
    have_run = install(slurm, jobs, "prolog", ["node0"])
    shown = jobs.finish(jobs.submit("true"))
    assert have_run() and (shown["JobState"], shown["NodeList"]) == ("COMPLETED", "node0")
    assert reasons(slurm) == {}


def test_the_health_check_drains_only_when_told_to_and_keeps_anothers_reason(slurm, jobs):
    for host in ("node0", "node1", "node2"):
        (jobs.folder / f"bad-{host}").touch()
    slurm.admin("scontrol", "update", "NodeName=node1", "State=DRAIN", "Reason=new fans")
    slurm.wait_until(install(slurm, jobs, "healthcheck", ["node0", "node1", "node3"]))
    slurm.wait_until(install(slurm, jobs, "healthcheck", ["node2"], {"DRAIN=no": "DRAIN=no"}))
    assert reasons(slurm) == {
        "node0": "preflight: site.cable: The command exited with code 1 on node0",
        "node1": "new fans",
    }
    assert "code 1 on node2" in (jobs.folder / "syslog").read_text()
    assert [name for name, host in jobs.hosts().items() if host["excluded"]] == ["node0"]


def test_the_sweep_checks_the_idle_nodes_and_a_busy_one_is_seen_as_busy(slurm, jobs):
    (jobs.folder / "bad-node3").touch()
    jobs.submit("touch running; sleep 600", "--nodes=2")
    slurm.wait_until((jobs.folder / "running").exists)
    edits = {
        "PARTITION=gpu": "PARTITION=main",
        "/shared/preflight-history": str(jobs.history),
        "GPUS_PER_NODE=8": "GPUS_PER_NODE=1",
        "CPUS_PER_GPU=12": "CPUS_PER_GPU=2",
        '--gpus-per-node="$GPUS_PER_NODE"': "",
    }
    said = slurm.run("bash", "-c", jobs.template("slurm-sweep", edits), env=jobs.env)
    assert {name: host["excluded"] for name, host in jobs.hosts().items()} == {
        "node2": False,
        "node3": True,
    }, said
    assert "node3" in Path(f"{jobs.history}.html").read_text()

    has_jobs = ("python", "-c", "from preflight.system import slurm; print(slurm.has_jobs())")
    assert slurm.admin(*has_jobs) == "True\n"
    slurm.admin("scancel", "--partition=main")
    slurm.wait_until(lambda: slurm.admin(*has_jobs) == "False\n", limit=60)
