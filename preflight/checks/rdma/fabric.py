"""Works out which RDMA ports make up the fabric that NCCL would use."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from preflight.checks.common.devices import rank_gpus
from preflight.checks.common.memoize import memoize_per_run
from preflight.checks.core import NotApplicable, Run, Unmeasured
from preflight.checks.rdma.hosts import RdmaHost, rdma_hosts
from preflight.model.finding import Status
from preflight.system.nccl_config import NameList
from preflight.system.rdma import Layer, Port


@dataclass(frozen=True)
class RdmaFabric:
    """Hosts with one model of GPU, which should be cabled alike."""

    hosts: dict[str, RdmaHost]
    # The link layer with the most bandwidth. None if no selected port is active.
    layer: Layer | None
    # Each host's active ports of that layer, without any separate bonded port.
    ports: dict[str, list[Port]]


@memoize_per_run
def fabrics(run: Run) -> list[RdmaFabric]:
    """Groups the hosts by GPU model. Raises `NotApplicable` if the job has no RDMA device on any."""
    hosts = run[rdma_hosts]
    if not any(host.ports for host in hosts.values()):
        raise NotApplicable("No RDMA devices")
    # Whether the job should have had RDMA there is for `network.transport` to say.
    found = {name: host for name, host in hosts.items() if not host.is_closed_to_job}
    if not any(host.ports for host in found.values()):
        raise not_used(next(host for host in hosts.values() if host.ports))
    models = {run.members[rank].host: gpu.name for rank, gpu in rank_gpus(run).items()}
    alike: dict[str | None, dict[str, RdmaHost]] = defaultdict(dict)
    for name, host in found.items():
        alike[models.get(name)][name] = host
    return [_fabric(hosts) for hosts in alike.values()]


def not_used(host: RdmaHost) -> NotApplicable:
    return NotApplicable(f"This job does not use RDMA: {host.why_unusable}")


def _fabric(hosts: dict[str, RdmaHost]) -> RdmaFabric:
    active = {name: _active_ports(host) for name, host in hosts.items()}
    carried: Counter[tuple[Layer, bool]] = Counter()
    for ports in active.values():
        for port in ports:
            carried[_kind_of(port)] += round(port.rate or 1)
    # In a tie InfiniBand wins, because its name sorts last.
    main = max(carried, key=lambda sort: (carried[sort], sort[0]), default=None)
    ports_of = {name: [port for port in ports if _kind_of(port) == main] for name, ports in active.items()}
    return RdmaFabric(hosts, main[0] if main else None, ports_of)


def _active_ports(host: RdmaHost) -> list[Port]:
    """Returns the active ports, less their virtual functions, which come and go with pods and add no link."""
    active = [port for port in host.selected if port.active]
    addresses = {port.pci_address for port in active if port.pci_address}
    return [port for port in active if port.parent_address not in addresses]


def _kind_of(port: Port) -> tuple[Layer, bool]:
    return port.layer, "bond" in port.device


@memoize_per_run
def fabric_ports(run: Run) -> dict[str, list[Port]]:
    """Returns the fabric's active ports by host. Raises `NotApplicable` if no host has any."""
    found = {
        host: _without_storage_ports(ports, fabric.hosts[host].wanted)
        for fabric in fabrics(run)
        for host, ports in fabric.ports.items()
        if ports
    }
    if not found:
        raise NotApplicable("No RDMA port that NCCL would use is active")
    return found


def _without_storage_ports(ports: list[Port], wanted: NameList) -> list[Port]:
    """Drops slower adapters of another model. They serve storage or management, and may not carry RDMA."""
    top = max(port.rate or 0 for port in ports)
    boards = {port.board for port in ports if (port.rate or top) == top}
    return [port for port in ports if port.board in boards or wanted.names(port.device, port.number)]


def reachable_rate(host: RdmaHost, port: Port) -> float | None:
    """Returns the port's rate, or its PCIe slot's rate if that is lower."""
    slot = host.links.get(port.device)
    return min(port.rate, slot[1].rate) if port.rate and slot else port.rate


@memoize_per_run
def rdma_rates(run: Run) -> dict[str, float]:
    """Returns the combined bytes per second of each host's fabric ports, where NCCL may use them."""
    try:
        hosts, ports_of = run[rdma_hosts], fabric_ports(run)
    except (NotApplicable, Unmeasured):
        return {}
    rates = {name: _combined_rate(hosts[name], ports) for name, ports in ports_of.items()}
    return {name: rate for name, rate in rates.items() if rate and not hosts[name].why_unusable}


def _combined_rate(host: RdmaHost, ports: list[Port]) -> float:
    rates = [reachable_rate(host, port) for port in ports]
    top = max(rate or 0 for rate in rates)
    # The ports of a card share its slot, and the virtual functions of a port share its cable.
    cards: dict[str, dict[tuple[str, int], Port]] = defaultdict(dict)
    for port, rate in zip(ports, rates, strict=True):
        # Slower ports beside the fastest serve storage or management.
        if rate == top:
            function = port.parent_address or port.pci_address or port.device
            cards[function.partition(".")[0]][function, port.number] = port
    total = 0.0
    for cables in cards.values():
        slots = (host.links[port.device][1].rate for port in cables.values() if port.device in host.links)
        total += min([top * len(cables), *slots])
    return total


def broken_fabric(run: Run) -> Status:
    """Returns the status for a fault that stops traffic between hosts, which one host alone does not need."""
    return Status.FAIL if len(run.nccl_hosts) > 1 else Status.WARN


def gigabits(rate: float) -> str:
    """Formats bytes per second as Gb/s, the unit in which ports are rated."""
    return f"{rate * 8 / 1e9:.3g} Gb/s" if rate < 1e11 else f"{rate * 8 / 1e9:.0f} Gb/s"
