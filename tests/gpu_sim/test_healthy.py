"""The whole default gate on healthy simulated hosts.

A wrong clock or device raises no error and only gives an absurd rate, so each is compared with the model.
"""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support.gpu_sim.build import CURRENT_NCCL, OLD_NCCL
from tests.support.gpu_sim.cluster import HEALTHY, GpuCluster, needs_simulator, problems

pytestmark = needs_simulator

HOSTS, GPUS = 3, 2
# The gate's buffers take an eighth of the free memory.
LARGEST_MESSAGE = HEALTHY.cuda_free_memory // 8


def bus_bandwidth(link_rate, ranks, message_bytes=LARGEST_MESSAGE):
    """Returns what the model gives for an all-reduce."""
    crossing = message_bytes * 2 * (ranks - 1) / ranks
    return pytest.approx(crossing / (HEALTHY.latency + crossing / link_rate), rel=0.001)


def values(result, id, name, **fields):
    return [measured["value"] for measured in result.measured(id, name, **fields)]


@pytest.fixture(scope="module", params=[(OLD_NCCL, "efa"), (CURRENT_NCCL, "infiniband")], ids="-".join)
def healthy(request):
    """One of the two runs also has a layout, whose TP and PP groups get communicators of their own."""
    nccl, fabric = request.param
    layout = [f"--tp={GPUS}", f"--pp={HOSTS}"] if nccl == OLD_NCCL else []
    with GpuCluster(HOSTS, GPUS, nccl=nccl, fabric=fabric) as cluster:
        result = cluster.gate(*layout)
        yield SimpleNamespace(cluster=cluster, result=result, nccl=nccl, fabric=fabric, layout=layout)


def test_the_job_may_start(healthy):
    result = healthy.result
    assert (result.codes, problems(result), result.leftovers) == ([0] * HOSTS, [], ()), result.log
    assert healthy.cluster.events("misuse") == []


def test_everything_about_gpus_and_the_network_was_checked(healthy):
    families = ("gpu", "compute", "network", "rdma")
    findings = [found for found in healthy.result.findings() if found["id"].startswith(families)]
    others = {found["id"]: found["status"] for found in findings if found["status"] != "pass"}
    # Only root outside a container is sure to read the kernel's log.
    others.pop("gpu.xid", None)
    not_roce = ["rdma.gid", "rdma.mtu", *(["rdma.bandwidth"] if healthy.fabric == "efa" else [])]
    assert others == dict.fromkeys(not_roce, "skip")


def test_the_nccl_under_test_is_the_one_that_ran(healthy):
    assert f'"{healthy.nccl}"' in json.dumps(healthy.result.report["evidence"]["results"]["drift.versions"])


def test_no_communicator_falls_back_to_sockets(healthy):
    assert {event.details["path"] for event in healthy.cluster.events("communicator")} == {"nvlink", "plugin"}


def test_each_rank_starts_cuda_once_and_on_its_own_gpu(healthy):
    assert len(healthy.cluster.events("cuda_init")) == HOSTS * GPUS
    contexts = Counter((event.host, event.details["gpu"]) for event in healthy.cluster.events("context"))
    assert list(contexts.values()) == [1] * HOSTS * GPUS


def test_the_inspections_make_no_cuda_context():
    """So the contexts, which start one after another, can be made beside them."""
    with GpuCluster(1, GPUS) as cluster:
        result = cluster.gate("--only=gpu.available,gpu.lost,gpu.xid,cpu,drift,toolchain,host")
        assert result.report["backend"] == "nccl"
        assert cluster.events("context") == []


def test_no_rank_sets_up_more_than_six_communicators(healthy):
    assert max(Counter(event.pid for event in healthy.cluster.events("communicator")).values()) <= 6


@pytest.mark.parametrize(
    ("id", "name", "rate"),
    [
        ("compute.straggler", "matmul_rate", HEALTHY.matmul_rate),
        ("gpu.memory_bandwidth", "bandwidth", HEALTHY.memory_rate),
        ("gpu.host_copy", "bandwidth", HEALTHY.host_copy_rate),
    ],
)
def test_each_gpu_gives_the_modelled_rate(healthy, id, name, rate):
    assert values(healthy.result, id, name) == [pytest.approx(rate, rel=0.001)] * HOSTS * GPUS


def test_the_collectives_give_the_modelled_rates(healthy):
    def all_reduce(name, group, **fields):
        return values(healthy.result, "network.all_reduce", name, group=group, **fields)

    largest = {"message_bytes": LARGEST_MESSAGE}
    world = bus_bandwidth(GPUS * HEALTHY.rail_rate, HOSTS * GPUS)
    assert all_reduce("bus_bandwidth", "world", **largest) == [world]
    assert (
        all_reduce("bus_bandwidth", "node", **largest) == [bus_bandwidth(HEALTHY.nvlink_rate, GPUS)] * HOSTS
    )
    assert all_reduce("latency", "world") == [pytest.approx(HEALTHY.latency, rel=0.001)]
    pairs = values(healthy.result, "network.pairs", "bus_bandwidth")
    assert pairs == [bus_bandwidth(HEALTHY.rail_rate, 2)] * max(len(pairs), HOSTS)
    assert values(healthy.result, "network.pairs", "pairs_covered") == [1]


def test_a_pipeline_sends_at_the_rate_of_one_rail(healthy):
    seconds = HEALTHY.latency + LARGEST_MESSAGE / HEALTHY.rail_rate
    rates = values(
        healthy.result, "network.all_reduce", "bus_bandwidth", group="pp", message_bytes=LARGEST_MESSAGE
    )
    assert rates == [pytest.approx(LARGEST_MESSAGE / seconds, rel=0.001)] * (GPUS if healthy.layout else 0)


def test_two_pods_of_one_node_are_not_held_to_the_rate_of_nvlink():
    with GpuCluster(2, 2, pods=True) as cluster:
        result = cluster.gate()
    assert (result.codes, problems(result)) == ([0, 0], []), result.log
    world = values(
        result, "network.all_reduce", "bus_bandwidth", group="world", message_bytes=LARGEST_MESSAGE
    )
    assert world == [bus_bandwidth(2 * HEALTHY.rail_rate, 4)]


def test_a_job_that_is_meant_to_use_sockets_is_not_held_to_the_hosts_rdma():
    with GpuCluster(2, 1, fabric="infiniband") as cluster:
        for node in cluster.nodes:
            shutil.rmtree(node.device_files)
            node.env["NCCL_NET_PLUGIN"] = "none"
        result = cluster.gate("--set=checks.network.transport.severity=off")
    assert (result.codes, problems(result)) == ([0, 0], []), result.log
    assert {found["status"] for found in result.findings() if found["id"].startswith("rdma.")} == {"skip"}
    world = values(
        result, "network.all_reduce", "bus_bandwidth", group="world", message_bytes=LARGEST_MESSAGE
    )
    assert world == [bus_bandwidth(HEALTHY.socket_rate, 2)]


EAGER_PLUGIN = """
import torch
from preflight import Check

HAS_GPU = torch.cuda.is_available()

class Eager(Check):
    id = "site.eager"
    def judge(self, run):
        yield self.passed(f"{HAS_GPU}")
"""


def test_a_plugin_that_starts_cuda_on_import_does_not_break_the_workers(tmp_path):
    (tmp_path / "eager.py").write_text(EAGER_PLUGIN)
    with GpuCluster(1, 1) as cluster:
        result = cluster.gate(f"--set=plugins={tmp_path}/eager.py", "--only=site,gpu.available,compute")
    assert (result.codes, problems(result)) == ([0], []), result.log
    assert values(result, "compute.straggler", "matmul_rate") == [
        pytest.approx(HEALTHY.matmul_rate, rel=0.001)
    ]
