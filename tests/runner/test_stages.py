"""What the default run does in sequence, and in what order."""

import threading
import time

import pytest

from preflight import Check, Stage, survey
from preflight.checks.core.cluster import OutOfTime
from preflight.checks.registry import CHECKS
from preflight.runner.stages import FIRST, LAST
from tests.support.full_simulation import FullSimulation, communicator_setups, cuda_starts, h100_host

pytestmark = pytest.mark.needs("cc")

HARDWARE = ("compute", "gpu", "network", "rdma")


@pytest.fixture(autouse=True)
def host(tmp_path):
    with h100_host(tmp_path):
        yield


def quiet(hosts):
    return FullSimulation(hosts, noise=0, spread=0, stalls=0)


def test_the_order_names_real_surveys():
    assert {*FIRST, *LAST} <= {survey.name for check in CHECKS for survey in (*check.needs, *check.uses)}


@pytest.mark.parametrize("hosts", [1, 4, 64])
@pytest.mark.parametrize(("degrees", "most"), [({}, 6), ({"tp": 2, "pp": 2}, 8)])
def test_a_healthy_run_starts_cuda_once_and_sets_up_few_communicators(hosts, degrees, most):
    simulation = quiet(hosts)
    report = simulation.run(only=HARDWARE, **degrees)
    assert report.problems == ()
    passed = {finding.id for finding in report.findings if finding.status.value == "pass"}
    assert passed >= {"network.transport", "network.nccl_tests", "rdma.bandwidth", "gpu.host_copy"}
    assert cuda_starts(simulation.steps) == 1
    assert len(communicator_setups(simulation.steps)) <= most


def test_a_deadline_cuts_the_lesser_checks_before_the_worlds_all_reduce():
    simulation = quiet(4)
    exchange = simulation.exchange

    def until_the_load(step, requests):
        if step == "gpu.load" or simulation.seconds_hung:
            simulation.seconds_hung = 1
            raise OutOfTime("Not measured: the deadline came first")
        return exchange(step, requests)

    simulation.exchange = until_the_load
    statuses = {finding.id: finding.status.value for finding in simulation.run(only=HARDWARE).findings}
    main = ("compute.corruption", "compute.straggler", "network.pairs", "network.all_reduce", "network.p2p")
    assert {statuses[id] for id in main} == {"pass"}
    assert {statuses[id] for id in ("gpu.host_copy", "rdma.bandwidth", "network.nccl_tests")} == {
        "unverified"
    }


def test_with_spares_every_benchmark_comes_before_the_collectives():
    simulation = quiet(4)
    simulation.run(only=HARDWARE, train_nodes=3)
    order = [step.group_size if step.probe == "sweep_collective" else step.probe for step in simulation.steps]
    assert order.index("run_endpoints") < order.index(24)


def test_the_gpus_are_read_before_cuda_starts_beside_the_other_inspections():
    simulation = quiet(4)
    exchange, started = simulation.exchange, threading.Event()

    def hold_an_inspection(step, requests):
        if step == "compute.corruption":
            started.set()
        return exchange(step, requests) if step != "rdma.hosts" or started.wait(30) else {}

    simulation.exchange = hold_an_inspection
    assert simulation.run(only=HARDWARE).problems == ()
    order = [step.probe for step in simulation.steps]
    assert max(map(order.index, ("read_gpus", "read_kernel_log"))) < order.index("seeded_computation")


def test_a_sites_inspection_finds_the_gpus_unused():
    simulation, seen = quiet(2), []

    @survey("site.idle", Stage.INSPECT)
    def idle(cluster) -> bool:
        time.sleep(0.2)
        seen.extend(step.probe for step in simulation.steps)
        return True

    class Idle(Check):
        id, needs = "site.idle", (idle,)

        def judge(self, run):
            yield self.passed("Idle")

    simulation.checks = (*CHECKS, Idle)
    simulation.run()
    assert "read_gpus" in seen
    assert "seeded_computation" not in seen


def test_ib_write_bw_runs_while_nccl_tests_does_and_on_other_ranks():
    simulation = quiet(4)
    exchange, both = simulation.exchange, threading.Barrier(2, timeout=30)

    def meet(step, requests):
        if next(iter(requests.values())).probe.endswith(("run_endpoints", "run_nccl_test")):
            both.wait()
        return exchange(step, requests)

    simulation.exchange = meet
    assert simulation.run(only=HARDWARE).problems == ()
    ranks = {step.probe: set(step.ranks) for step in simulation.steps}
    assert ranks["run_endpoints"].isdisjoint(ranks["run_nccl_test"])
