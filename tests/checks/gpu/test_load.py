import pytest
import torch

from preflight.checks.gpu import workloads
from tests.support.nvml import gpu_address
from tests.support.site import Site, blame

pytestmark = pytest.mark.needs("cc")

BRIEFLY = {"gpu.throttling": {"load_for": 0}}
IDLE_LINK, FULL_LINK = {"pcie_generation": 1, "pcie_width": 8}, {"pcie_generation": 5, "pcie_width": 16}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "_WINDOW", 0)
    return Site(tmp_path, monkeypatch, hosts=2, gpus=2, cuda=True)


def under_load(site):
    return site.run("gpu.throttling", "gpu.pcie", settings=BRIEFLY)


@pytest.mark.parametrize(
    ("answers", "id", "status", "words"),
    [
        (
            {"throttles": 0x48, "temperature": 90},
            "gpu.throttling",
            "fail",
            "hardware thermal (1980 MHz at 90 C)",
        ),
        ({"throttles": 0x80}, "gpu.throttling", "fail", "power brake"),
        ({"throttles": 0x24}, "gpu.throttling", "warn", "software thermal"),
        ({"pcie_width": 8}, "gpu.pcie", "fail", "Gen5 x8 under load, not Gen5 x16"),
        ({"pcie_generation": 3}, "gpu.pcie", "fail", "Gen3 x16"),
    ],
)
def test_what_shows_only_under_load(site, answers, id, status, words):
    site.after_inspection = lambda: site[1].nvml.set(0, **answers)
    problem = under_load(site).problem
    assert blame(problem) == (id, status, ("node1",), status == "fail")
    assert words in problem.message


def test_an_idle_link_and_the_power_cap_are_normal(site):
    site[1].nvml.set(0, **IDLE_LINK)
    site.after_inspection = lambda: site[1].nvml.set(0, throttles=0x4, **FULL_LINK)
    assert [finding.status.value for finding in under_load(site)] == ["pass", "pass"]


def test_a_slot_that_is_narrow_on_every_host_is_only_a_warning(site):
    for host in site.hosts:
        host.nvml.set(1, pcie_width=8)
    assert blame(under_load(site).problem) == ("gpu.pcie", "warn", ("node0", "node1"), False)


def test_without_a_load_nothing_passes_and_a_narrow_link_is_not_blamed(site):
    site.cuda = False
    site[0].nvml.set(0, throttles=0x40, **IDLE_LINK)
    found = under_load(site)
    assert (found.status("gpu.pcie"), found.status("gpu.throttling")) == ("unverified", "warn/unverified")


def test_the_copies_run_and_are_held_to_the_models_figures(site):
    found = site.run(
        "gpu.memory_bandwidth", settings={"gpu.memory_bandwidth": {"warn_loss": 1, "fail_loss": 1}}
    )
    # The CPU that does the work here is far from an H100.
    assert blame(found.problem) == ("gpu.memory_bandwidth", "fail", ("node0", "node1"), False)
    assert "a healthy H100 SXM reaches 2.9 TB/s" in found.problem.message
    site.gpu_name = "NVIDIA L4"
    found = site.run("gpu.host_copy", settings={"gpu.host_copy": {"warn_loss": 1, "fail_loss": 1}})
    assert found.status("gpu.host_copy") == "pass"
    assert [m.ranks for m in site.measurements if m.value > 0] == [(0,), (2,), (1,), (3,)]


def test_a_slow_copy_is_blamed_only_when_it_stays_slow(site):
    first = iter([10e9])
    site.answers["copy_from_host"] = lambda here, **_: next(first, 50e9) if here.rank == 3 else 50e9
    assert site.run("gpu.host_copy").problems == []
    site.answers["copy_from_host"] = lambda here, **_: 24e9 if here.rank == 3 else 50e9
    problem = site.run("gpu.host_copy").problem
    assert blame(problem) == ("gpu.host_copy", "fail", ("node1",), True)
    assert problem.message == "On node1, GPU 1 copies from the host at 24 GB/s, where its peers reach 50 GB/s"


def test_a_gpu_in_a_narrower_slot_is_not_blamed_for_it(site):
    site.answers["copy_from_host"] = lambda here, **_: 24e9 if here.local_rank else 50e9
    for host in site.hosts:
        host.nvml.set(1, max_pcie_width=8)
    assert site.run("gpu.host_copy").problems == []


def test_a_configured_floor_replaces_the_models(site):
    site.answers["copy_from_host"] = lambda here, **_: 12e9
    assert site.run("gpu.host_copy").status("gpu.host_copy") == "fail"
    assert site.run("gpu.host_copy", settings={"gpu.host_copy": {"warn_below": "10 GB/s"}}).problems == []


@pytest.mark.parametrize("built", ["virtual", "older slots"])
def test_a_host_that_is_built_slower_is_held_only_to_a_configured_figure(site, built):
    site.answers["copy_from_host"] = lambda here, **_: 12e9
    for host in site.hosts:
        if built == "virtual":
            host.sysfs.write("class/dmi/id", {"sys_vendor": "Amazon EC2", "product_name": "p5.48xlarge"})
        else:
            for gpu in range(2):
                host.nvml.set(gpu, max_pcie_generation=3)
    assert site.run("gpu.host_copy").problems == []
    own = {"gpu.profile": {"host_copy": "25 GB/s"}}
    assert site.run("gpu.host_copy", settings=own).status("gpu.host_copy") == "warn"


def test_a_profile_for_another_model_is_a_warning(site):
    found = site.run("gpu.profile", settings={"gpu.profile": {"name": "B200", "matches": "B200"}})
    assert "is for the B200, but node[0-1] has the NVIDIA H100" in found.problem.message


def test_a_device_copy_counts_bytes_read_and_written(monkeypatch):
    monkeypatch.setattr(workloads, "timed", lambda device, work, repeats=1: 0.5)
    cpu = torch.device("cpu")
    assert (workloads.memory_copy_rate(cpu), workloads.host_copy_rate(cpu)) == (4 * 2**20, 2 * 2**20)


@pytest.fixture
def eight_gpus(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch, hosts=1, gpus=8, cuda=True)
    site.answers |= {"copy_from_host": lambda here, **_: 50e9, "copy_within": lambda here: 2.9e12}
    return site


@pytest.mark.parametrize(
    ("switches", "virtual", "batches"),
    [
        (range(8), False, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        ((0, 0, 1, 1, 4, 4, 5, 5), False, [[0, 3, 4, 7], [1, 2, 5, 6]]),
        ((0, 0, 0, 0, 4, 4, 4, 4), False, [[0, 4], [1, 5], [2, 6], [3, 7]]),
        (range(8), True, [[rank] for rank in range(8)]),
        ((), False, [[rank] for rank in range(8)]),
    ],
)
def test_gpus_copy_at_once_where_they_share_no_link(eight_gpus, switches, virtual, batches):
    site = eight_gpus
    for gpu, switch in enumerate(switches):
        site[0].sysfs.pci(gpu_address(gpu), switch)
    site[0].sysfs.write("class/dmi/id", {"sys_vendor": "QEMU" if virtual else "Dell"})
    assert site.run("gpu.host_copy", "gpu.memory_bandwidth").problems == []
    assert site.ranks_in_steps("copy_from_host") == batches
    assert site.ranks_in_steps("copy_within") == [list(range(8))]


def test_gpus_that_slow_each_other_unexpectedly_are_judged_alone(eight_gpus):
    site = eight_gpus
    for gpu in range(8):
        site[0].sysfs.pci(gpu_address(gpu), switch=gpu)
    site.answers["copy_from_host"] = lambda here, **_: 50e9 / len(site.steps[-1][1])
    assert site.run("gpu.host_copy").status("gpu.host_copy") == "pass"
    assert {measured.value for measured in site.measurements} == {50e9}


for_each_rate = pytest.mark.parametrize(
    ("id", "probe", "healthy"),
    [
        ("gpu.host_copy", "copy_from_host", 50e9),
        ("gpu.memory_bandwidth", "copy_within", 2.9e12),
        ("compute.straggler", "matmul_rate", 700e12),
    ],
)


@for_each_rate
@pytest.mark.parametrize("hosts", [2, 3])
def test_one_stall_of_the_healthy_gpus_does_not_hide_a_slow_one(
    tmp_path, monkeypatch, hosts, id, probe, healthy
):
    site = Site(tmp_path, monkeypatch, hosts=hosts, gpus=1, cuda=True)
    site.gpu_name = "Unheard-of 9000"
    site.answers[probe] = lambda here, **_: (
        healthy / 4 if here.rank == 1 or len(site.ranks_in_steps(probe)) == 1 else healthy
    )
    assert blame(site.run(id).problem) == (id, "fail", ("node1",), True)


@for_each_rate
def test_a_tighter_tolerance_leaves_a_gpu_that_was_measured_once_unverified(site, id, probe, healthy):
    site.answers[probe] = lambda here, **_: healthy * (0.85 if here.rank == 3 else 1)
    assert site.run(id).status(id) == "pass"
    (finding,) = site.judge_again(id, warn_loss="10%")
    assert blame(finding) == (id, "unverified", ("node1",), False)
    assert site.judge_again(id, warn_loss="20%").status(id) == "pass"
