"""Checks the state, rate and link layer of the ports that NCCL would use."""

from collections import Counter
from collections.abc import Iterator

from preflight.checks.common.faults import Fault, merge
from preflight.checks.common.peer_stats import most_common, usual
from preflight.checks.core import Check, NotApplicable, Run
from preflight.checks.rdma.fabric import RdmaFabric, broken_fabric, fabrics, gigabits
from preflight.checks.rdma.hosts import rdma_hosts
from preflight.checks.rdma.nearest import NEAREST_SURVEYS, other_jobs_ports
from preflight.checks.rdma.pods import later_pods, unread_ports
from preflight.model.finding import Finding, Status
from preflight.model.text import count
from preflight.system.rdma import Port

_DOWN = "Run without this host, and have the port's cable and switch port looked at (ibstat, mlxlink)"
_DOWN_HERE = "If the port should be up, have its cable and switch port looked at (ibstat, mlxlink)"
_SLOW = "Have the cable reseated or replaced, and the switch port's speed checked"
_NO_MANAGER = "Have the subnet manager checked (sminfo). If the port is spare, leave it out of NCCL_IB_HCA"


class Ports(Check):
    """The RDMA ports that NCCL would use are up, at full rate, and the same on every host.

    NCCL silently skips a port that is down. Two GPUs then share one adapter, and every
    collective waits for them. NCCL_IB_HCA is honoured. A port that is down on every host counts as a
    spare, and an Ethernet bond beside the fabric is ignored. A job on one host does not use the fabric,
    so there a fault is only a warning.

    Fix: run without the host, and have the cable, the transceiver and the switch port looked at.
    """

    id = "rdma.ports"
    needs = (rdma_hosts,)
    uses = (*NEAREST_SURVEYS, later_pods)

    def judge(self, run: Run) -> Iterator[Finding]:
        yield from unread_ports(self, run)
        found = [_PortComparison(fabric, broken_fabric(run)) for fabric in fabrics(run)]
        faults, ignored = (
            (fault for comparison in found for fault in comparison.faults()),
            other_jobs_ports(run),
        )
        findings = list(
            merge(self, (f for f in faults if f.part not in ignored.get(f.host, ())), len(run.hosts))
        )
        ports = [port for comparison in found for ports in comparison.fabric.ports.values() for port in ports]
        if not ports and not findings:
            raise NotApplicable("No RDMA port is active")
        yield from findings
        if ports:
            (layer, rate), _ = Counter((port.layer, port.rate) for port in ports).most_common(1)[0]
            at = f" at {gigabits(rate)}" if rate else ""
            yield self.passed(f"{count(len(ports), f'{layer} port')} active{at}")


class _PortComparison:
    """Compares each host's ports with the same ports of similar hosts, or else with each other."""

    def __init__(self, fabric: RdmaFabric, severity: Status) -> None:
        self.fabric, self._severity = fabric, severity
        self._usual_count = usual((None, len(ports)) for ports in fabric.ports.values())[None]
        everywhere = [port for ports in fabric.ports.values() for port in ports]
        self._usual_rates = usual((port.name, port.rate) for port in everywhere)
        self._usual_total = usual((None, _total_rate(ports)) for ports in fabric.ports.values())[None]
        self._storage_ports = _storage_ports(everywhere, self._usual_rates)
        active_on = Counter(port.name for port in everywhere)
        self._usually_active = [name for name, hosts in active_on.items() if 2 * hosts >= len(fabric.hosts)]

    def faults(self) -> Iterator[Fault]:
        for name, host in self.fabric.hosts.items():
            if not host.selected and "IB_HCA" in host.settings:
                yield from self._unmatched(name)
            else:
                is_short = len(self.fabric.ports[name]) < self._usual_count
                yield from self._missing(name) if is_short else self._down(name)
                yield from self._slow(name)

    def _unmatched(self, host: str) -> Iterator[Fault]:
        own = self.fabric.hosts[host]
        if own.active:
            setting = own.settings["IB_HCA"]
            text = f"{setting} matches none of the RDMA devices: {', '.join(p.device for p in own.active)}"
            fix = f"{setting.removal}, or have it name those devices"
            yield Fault(host, self._severity, text, fix, symptom_of=("network.transport",))

    def _missing(self, host: str) -> Iterator[Fault]:
        """Yields the faults of a host that has fewer active ports than similar hosts."""
        own = self.fabric.hosts[host]
        active, present = {p.name for p in self.fabric.ports[host]}, {p.name: p for p in own.ports}
        names = [name for name in self._usually_active if name not in active]
        if len(names) > self._usual_count - len(active) or not names:
            # Its devices have other names than its peers'.
            names = [
                port.name for port in own.selected if not port.active and port.layer == self.fabric.layer
            ]
        for name in names:
            port = present.get(name)
            status = Status.WARN if name in self._storage_ports else self._severity
            if port in own.usable and port not in own.selected:
                setting = own.settings["IB_HCA"]
                text = f"is left out by {setting}, but used on other hosts"
                fix = "Give every host an NCCL_IB_HCA that names its whole fabric"
                yield Fault(host, status, text, fix, part=name)
            else:
                text = f"{self._condition(port)}, but active on other hosts"
                yield Fault(host, status, text, _DOWN, culprit=status is Status.FAIL, part=name)
        if not names:
            text = f"has {len(active)} active ports where other hosts have {self._usual_count}"
            yield Fault(
                host, self._severity, text, _DOWN, culprit=True, part=f"the {self.fabric.layer} fabric"
            )

    def _condition(self, port: Port | None) -> str:
        if port is None:
            return "is missing"
        if port.withheld:
            return "has no file in /dev/infiniband"
        return f"is {port.layer}, not {self.fabric.layer}" if port.active else _state(port)

    def _down(self, host: str) -> Iterator[Fault]:
        """Yields the faults of ports that are down, where no other host shows that they are needed."""
        own = self.fabric.hosts[host]
        for port in own.selected:
            if port.active:
                continue
            siblings = len(self._siblings(host, port))
            if own.wanted.names(port.device, port.number):
                text = f"{_state(port)}, though NCCL_IB_HCA names it"
                # With none of them up, NCCL has only sockets left.
                status = Status.WARN if self.fabric.ports[host] else self._severity
                yield Fault(host, status, text, _DOWN_HERE, part=port.name)
            elif port.state in ("INIT", "ARMED") and self.fabric.layer != "InfiniBand":
                text = f"{_state(port)}: it is cabled, but no subnet manager has brought it up"
                yield Fault(host, Status.WARN, text, _NO_MANAGER, part=port.name)
            elif port.layer == "InfiniBand" != self.fabric.layer and port.has_received:
                text = f"{_state(port)}, though it has carried traffic, and no InfiniBand port is active"
                yield Fault(host, Status.WARN, text, _DOWN_HERE, part=port.name)
            elif _is_incomplete(siblings) and port.has_received is not False:
                text = f"{_state(port)} beside {siblings} active ports of its model"
                yield Fault(host, Status.WARN, text, _DOWN_HERE, part=port.name)

    def _siblings(self, host: str, port: Port) -> list[Port]:
        return [p for p in self.fabric.ports[host] if (p.layer, p.board) == (port.layer, port.board)]

    def _slow(self, host: str) -> Iterator[Fault]:
        ports = self.fabric.ports[host]
        beside = usual((port.board, port.rate) for port in ports)
        # A host that carries as much as the others merely numbers its devices differently.
        is_short = _total_rate(ports) < self._usual_total
        for port in ports:
            if not port.rate:
                continue
            peers = self._usual_rates[port.name]
            if port.rate < peers and is_short:
                halves_a_rail = port.name not in self._storage_ports and 2 * port.rate <= peers
                status = self._severity if halves_a_rail else Status.WARN
                text = f"runs at {gigabits(port.rate)}, but at {gigabits(peers)} on other hosts"
                yield Fault(host, status, text, _SLOW, culprit=status is Status.FAIL, part=port.name)
            elif port.rate < beside[port.board] and self._stands_out(host, port):
                own, others = gigabits(port.rate), gigabits(beside[port.board])
                text = f"runs at {own} beside ports of its model at {others}"
                yield Fault(host, Status.WARN, text, _SLOW, part=port.name)

    def _stands_out(self, host: str, port: Port) -> bool:
        """Tells a fault from storage ports: two slow ports beside eight are normal, one in eight is not."""
        return _is_incomplete(sum(sibling.rate != port.rate for sibling in self._siblings(host, port)))


def _total_rate(ports: list[Port]) -> float:
    return sum(port.rate or 0 for port in ports)


def _storage_ports(ports: list[Port], usual_rates: dict[str, float]) -> set[str]:
    """Returns the ports that probably serve storage: slower ones, and those of a rare model."""
    top = max(usual_rates.values(), default=0)
    boards = most_common((port.name, port.board) for port in ports)
    fast = Counter(boards.get(name) for name, rate in usual_rates.items() if rate == top)
    most = max(fast.values(), default=0)
    return {name for name, rate in usual_rates.items() if rate < top or 2 * fast[boards.get(name)] < most}


def _is_incomplete(ports: int) -> bool:
    """Tells whether a port must be missing, given that hosts are built with 1, 2, 4 or 8."""
    return ports.bit_count() > 1


def _state(port: Port) -> str:
    return f"is {port.state}" + (f" ({port.physical_state})" if port.physical_state else "")
