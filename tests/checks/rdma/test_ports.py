import shutil
from dataclasses import replace

import pytest

from preflight.checks.rdma.fabric import rdma_rates
from preflight.system.rdma import has_adapter_on_bus
from tests.support.site import Site, blame
from tests.support.sysfs import Sysfs

pytestmark = pytest.mark.needs("cc")


@pytest.fixture
def cabled(tmp_path, monkeypatch):
    def build(hosts):
        site = Site(tmp_path, monkeypatch, hosts)
        for host in site.hosts:
            host.sysfs.infiniband_host()
        return site

    return build


@pytest.mark.parametrize("hosts", [1, 2, 3])
def test_spares_storage_ports_and_a_bond_raise_nothing(cabled, hosts):
    site = cabled(hosts)
    for host in site.hosts:
        host.sysfs.rdma("mlx5_8", up=False)
        host.sysfs.rdma("mlx5_9", gbits=200)
        host.sysfs.rdma("mlx5_10", gbits=200)
    site[-1].sysfs.take_down("mlx5_bond_0")
    (finding,) = site.run("rdma.ports")
    assert finding.message == f"{10 * hosts} InfiniBand ports active at 400 Gb/s"
    assert rdma_rates(site.cluster) == {f"node{n}": 400e9 for n in range(hosts)}


FAULTS = {
    "is DOWN (Polling)": lambda sysfs: sysfs.take_down("mlx5_4"),
    "is INIT (LinkUp)": lambda sysfs: sysfs.port("mlx5_4", state="2: INIT"),
    "runs at 200 Gb/s": lambda sysfs: sysfs.port("mlx5_4", rate="200 Gb/sec (2X NDR)"),
    "is Ethernet, not InfiniBand": lambda sysfs: sysfs.port("mlx5_4", link_layer="Ethernet"),
    "is missing": lambda sysfs: shutil.rmtree(sysfs.root / "class/infiniband/mlx5_4"),
}


@pytest.mark.parametrize(("hosts", "victim"), [(2, 0), (2, 1), (3, 1)])
@pytest.mark.parametrize("words", FAULTS)
def test_one_bad_port_names_its_host_and_device(cabled, hosts, victim, words):
    site = cabled(hosts)
    FAULTS[words](site[victim].sysfs)
    problem = site.run("rdma.ports").problem
    assert blame(problem) == ("rdma.ports", "fail", (f"node{victim}",), True)
    assert problem.message.startswith(f"On node{victim}, mlx5_4 {words}")


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("words", list(FAULTS)[:3])
def test_a_port_that_is_bad_everywhere_is_a_warning_without_a_culprit(cabled, hosts, words):
    site = cabled(hosts)
    for host in site.hosts:
        FAULTS[words](host.sysfs)
    problem = site.run("rdma.ports").problem
    assert (problem.status.value, len(problem.hosts), problem.culprit) == ("warn", hosts, False)
    assert f"mlx5_4 {words}" in problem.message


@pytest.mark.parametrize(
    ("hca", "matters"),
    [
        ("^mlx5_4", False),
        ("=mlx5_0,mlx5_1", False),
        ("mlx5", True),
        ("mlx5_4:1,mlx5_5", True),
        ("^=mlx5_bond", True),
    ],
)
def test_only_the_ports_that_nccl_would_use_count(cabled, hca, matters):
    site = cabled(2)
    site[1].sysfs.take_down("mlx5_4")
    for host in site.hosts:
        (host.folder / ".nccl.conf").write_text(f"NCCL_IB_HCA={hca}\n")
    assert site.run("rdma.ports").status("rdma.ports") == ("fail" if matters else "pass")


def test_a_list_that_matches_nothing(cabled):
    site = cabled(2)
    for host in site.hosts:
        host.env["NCCL_IB_HCA"] = "ibp"
    problem = site.run("rdma.ports").problem
    assert blame(problem) == ("rdma.ports", "fail", ("node0", "node1"), False)
    assert "NCCL_IB_HCA=ibp matches none of the RDMA devices: mlx5_0, mlx5_1" in problem.message


def test_a_list_that_differs_on_one_host_is_the_jobs_fault(cabled):
    site = cabled(3)
    site[0].env["NCCL_IB_HCA"] = "^mlx5_3"
    assert blame(site.run("rdma.ports").problem) == ("rdma.ports", "fail", ("node0",), False)


def test_a_host_without_any_device_among_hosts_with_them(cabled):
    site = cabled(3)
    shutil.rmtree(site[2].sysfs.root / "class/infiniband")
    assert blame(site.run("rdma.ports").problem) == ("rdma.ports", "fail", ("node2",), True)


def test_names_and_cabling_may_differ_between_hosts(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch, 3)
    for number, host in enumerate(site.hosts):
        for rail in range(2):
            host.sysfs.rdma(f"ibP{number}p{rail}")
    assert site.run("rdma.ports").problems == []
    site[1].sysfs.take_down("ibP1p1")
    assert site.run("rdma.ports").problem.message.startswith("On node1, ibP1p1 is DOWN")


def test_a_pod_is_judged_only_on_the_devices_that_it_was_granted(cabled):
    site = cabled(2)
    for host in site.hosts:
        host.sysfs.write("class/infiniband_verbs", {f"uverbs{n}/ibdev": f"mlx5_{n}" for n in range(8)})
    site[1].sysfs.take_down("mlx5_4")
    assert site.run("rdma.ports").message("rdma.ports") == "2 InfiniBand ports active at 400 Gb/s"


@pytest.mark.parametrize(("second", "statuses"), [("mlx5_0", ["pass"]), ("mlx5_4", ["pass", "unverified"])])
def test_a_second_pods_own_ports_are_not_passed_unread(tmp_path, monkeypatch, second, statuses):
    site = Site(tmp_path, monkeypatch, hosts=1, gpus=2, cuda=True)
    site.members = [replace(member, nccl_host=f"pod{member.rank}") for member in site.members]
    site[0].sysfs.rdma("mlx5_0")
    other = Sysfs(tmp_path / "second-pod")
    other.rdma(second)
    site.rank_env[1] = other.env
    findings = list(site.run("rdma.ports"))
    assert sorted(finding.status.value for finding in findings) == statuses
    assert any("the pod of rank 1 has mlx5_4" in one.message for one in findings) == (second == "mlx5_4")


def test_a_fabric_without_its_subnet_manager(cabled):
    site = cabled(2)
    for host in site.hosts:
        for rail in range(8):
            host.sysfs.port(f"mlx5_{rail}", state="2: INIT")
    assert "subnet manager" in site.run("rdma.ports").problem.message


def test_a_whole_fabric_that_went_down_is_not_taken_for_spares(cabled):
    site = cabled(1)
    for rail in range(8):
        site[0].sysfs.take_down(f"mlx5_{rail}")
    assert "no InfiniBand port is active" in site.run("rdma.ports").problem.message


def test_efa_ignores_the_list_and_is_counted(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch, 2)
    for number, host in enumerate(site.hosts):
        host.env["NCCL_IB_HCA"] = "mlx5"
        for device in range(4 - number):
            host.sysfs.rdma(f"rdmap{113 + device}s0", gbits=100, layer="Unknown")
    found = site.run("rdma.ports", "rdma.bandwidth")
    assert found.problem.message.startswith("On node1, rdmap116s0 is missing")
    assert found.status("rdma.bandwidth") == "skip"


def test_files_that_are_absent_or_rubbish(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch, 1)
    site[0].sysfs.port("odd0", state="4: ACTIVE", link_layer="Ethernet", rate=b"\xff", **{"gids/0": "?"})
    site[0].sysfs.write("class/infiniband/odd1/ports", {"x": 1})
    found = site.run(
        "rdma", settings={"rdma.bandwidth": {"severity": "off"}, "rdma.memlock": {"severity": "off"}}
    )
    assert (found.problems, found.message("rdma.ports")) == ([], "1 Ethernet port active")


def test_without_devices_every_check_skips(tmp_path, monkeypatch):
    assert {finding.status.value for finding in Site(tmp_path, monkeypatch, 2).run("rdma")} == {"skip"}


@pytest.mark.parametrize("words", ["is DOWN (Polling)", "runs at 200 Gb/s"])
def test_a_storage_port_as_fast_as_the_fabric_does_not_stop_the_job(cabled, words):
    site = cabled(2)
    for host in site.hosts:
        host.sysfs.rdma("mlx5_8")
        for storage in ("mlx5_4", "mlx5_9"):
            host.sysfs.rdma(storage, board="MT_STORAGE")
    FAULTS[words](site[1].sysfs)
    assert blame(site.run("rdma.ports").problem) == ("rdma.ports", "warn", ("node1",), False)


def test_hosts_may_number_their_storage_port_differently(cabled):
    site = cabled(3)
    for host, storage in zip(site.hosts, (8, 8, 0), strict=True):
        host.sysfs.rdma("mlx5_8")
        host.sysfs.rdma(f"mlx5_{storage}", gbits=100, board="MT_STORAGE")
    assert site.run("rdma.ports").problems == []


def add_function(sysfs, device, address, switch, parent=None):
    sysfs.rdma(device)
    folder = sysfs.pci(address, switch, **{"class": "0x020700"})
    sysfs.link(f"class/infiniband/{device}/device", folder)
    if parent:
        sysfs.link(f"{folder}/physfn", f"bus/pci/devices/{parent}")


@pytest.mark.parametrize(("hca", "rate"), [("mlx5", 400e9), ("mlx5_vf", 50e9)])
def test_virtual_functions_are_not_more_ports(cabled, hca, rate):
    site = cabled(2)
    for number, host in enumerate(site.hosts):
        host.env["NCCL_IB_HCA"] = hca
        # Other pods have taken one of node1's.
        for function in range(3 - number * (hca == "mlx5")):
            add_function(host.sysfs, f"mlx5_vf{function}", f"0000:19:01.{function}", 0, parent="0000:19:00.0")
    assert site.run("rdma.ports").problems == []
    assert rdma_rates(site.cluster) == {"node0": rate, "node1": rate}


def test_two_ports_of_one_card_carry_no_more_than_its_slot(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch, 1)
    for function in range(2):
        add_function(site[0].sysfs, f"mlx5_{function}", f"0000:19:00.{function}", 0)
    site.run("rdma.ports")
    assert rdma_rates(site.cluster) == {"node0": pytest.approx(63e9, rel=0.01)}


def test_the_ports_that_manage_a_b200s_nvswitches_are_no_fabric(tmp_path, monkeypatch):
    site = Site(tmp_path, monkeypatch, 1)
    sysfs = site[0].sysfs.use(monkeypatch)
    for function in range(4):
        add_function(sysfs, f"mlx5_{function}", f"0000:19:00.{function}", 0)
    assert ({finding.status.value for finding in site.run("rdma")}, has_adapter_on_bus()) == ({"skip"}, False)
    sysfs.link("bus/pci/devices/0000:19:00.3/physfn", "bus/pci/devices/0000:19:00.0")
    assert (site.run("rdma.ports").status("rdma.ports"), has_adapter_on_bus()) == ("pass", True)
