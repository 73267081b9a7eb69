"""Puts failed TCP connections into words."""

from collections import defaultdict
from collections.abc import Iterator

from preflight.checks.common.faults import Fault, merge
from preflight.checks.core import Check, Run
from preflight.checks.network.connections import Connection, blocked_hosts
from preflight.checks.network.pair_survey import PairSurvey
from preflight.model.finding import Finding, Status
from preflight.model.hostlist import name_hosts
from preflight.model.text import count

_OPEN_THE_PORTS = (
    "Allow TCP on all ports between the job's hosts, since NCCL and gloo listen on ports that the kernel "
    "picks. See nft list ruleset, iptables -S, or the cloud's security group"
)
_CAUSES = ("host.interface", "host.hostname")


def connection_findings(check: Check, run: Run, found: PairSurvey) -> Iterator[Finding]:
    """Names the hosts behind a firewall, and warns of other failures that no dead pair is reported for."""
    failures: dict[int, dict[str, list[Connection]]] = defaultdict(dict)
    for host, direction, failed in blocked_hosts(found.connections):
        failures[host][direction] = failed
    faults = (_fault(run, found, host, by_direction) for host, by_direction in failures.items())
    yield from merge(check, faults, len(run.hosts))
    if (said := unexplained_failures(found)) and not any(f.indexed.dead_pairs() for f in found.fabrics):
        yield check.warn(f"{said}. The pairs work even so", _OPEN_THE_PORTS, symptom_of=_CAUSES)


def _fault(run: Run, found: PairSurvey, host: int, failures: dict[str, list[Connection]]) -> Fault:
    failed = [one for of_direction in failures.values() for one in of_direction]
    peers = name_hosts(found.hosts[end] for one in failed for end in (one.source, one.target) if end != host)
    if len(failures) > 1:
        text = f"a firewall or a missing route blocks TCP connections to and from {peers}"
    elif "in" in failures:
        text = f"a firewall blocks incoming TCP connections: {peers} cannot connect to it"
    else:
        text = f"a firewall blocks outgoing TCP connections: it cannot connect to {peers}"
    name = found.hosts[host]
    return Fault(
        name,
        Status.FAIL,
        f"{text} ({failed[0].error})",
        _OPEN_THE_PORTS,
        kind=" ".join(failures),
        ranks=tuple(run.hosts[name]),
        culprit=True,
        symptom_of=_CAUSES,
    )


def unexplained_failures(found: PairSurvey) -> str | None:
    """Describes the failed connections in which no one host is to blame."""
    blocked = {host for host, _, _ in blocked_hosts(found.connections)}
    failed = [one for one in found.connections if one.error and blocked.isdisjoint((one.source, one.target))]
    if not failed:
        return None
    first = failed[0]
    more = f", as did {count(len(failed) - 1, 'other')}" if failed[1:] else ""
    return (
        f"A TCP connection from {found.hosts[first.source]} to {found.hosts[first.target]} failed "
        f"({first.error}){more}, which points to a firewall or a missing route"
    )
