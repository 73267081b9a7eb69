from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

from preflight.checks.common.second_look import unresolved_finding
from preflight.checks.core import Check, Run
from preflight.checks.core.judging import probe_error_findings
from preflight.checks.gpu.inventory import inventory
from preflight.checks.network.collectives import bus_bandwidth
from preflight.checks.network.floors import Floors, Shortfall
from preflight.checks.network.group_readings import GroupReading, GroupSettings
from preflight.checks.network.group_survey import ALL_REDUCE, GroupSurvey, group_survey, rates_within_nodes
from preflight.checks.network.pair_floor import PairFloor
from preflight.checks.network.pair_survey import pair_survey
from preflight.checks.network.pair_wording import TWO_HOSTS, FaultWording, resubmit
from preflight.checks.rdma.hosts import rdma_hosts
from preflight.diagnosis.stragglers import unresolved
from preflight.model.finding import Finding, Measurement
from preflight.model.hostlist import name_hosts, name_ranks
from preflight.model.levels import above
from preflight.model.units import BANDWIDTH, BYTES, SECONDS

# Faults that would slow or break a collective, and that say more about the cause.
_CAUSES = (
    *("network.pairs", "network.transport", "network.gpudirect", "network.p2p", "rdma.ports"),
    *("rdma.bandwidth", "gpu.nvlink", "gpu.lost", "gpu.fabric", "host.interface", "host.hostname"),
)


class AllReduce(Check):
    """Collectives work and are fast enough, over the world and over the job's own groups.

    It measures bus bandwidth and latency as nccl-tests defines them, after a warm-up, and checks every
    result. TP groups all-reduce, DP groups all-reduce (or all-gather, under torchtitan), PP and CP groups
    send to the next rank, and EP groups exchange all-to-all. All groups of a kind run at once, as in
    training. On GPUs, each host's own ranks are also compared with those of hosts with the same hardware.
    The floor comes from the config, or else from what the detected GPUs and NICs should give at that message
    size and group size. A configured floor applies only to all-reduce groups, and a group that has only
    some of each host's ranks needs only that share of it. A slow group is measured again before it is
    reported.

    On any hardware, a group across hosts is also held against what `network.pairs` measured. Under half of
    that, the pairs are measured again. Under a quarter, the group is bisected until a culprit is found, or
    the report says that none was.

    Fix: read `network.pairs` and `network.transport` in the same report, which name the host or the cause.
    """

    id = ALL_REDUCE
    needs = (group_survey,)
    uses = (inventory, rdma_hosts)
    Settings = GroupSettings
    settings: GroupSettings

    def judge(self, run: Run) -> Iterator[Finding | Measurement]:
        found, floors = run[group_survey], Floors(run, self.settings)
        measured = [reading for reading in found.readings if reading.sizes]
        for reading in measured:
            yield from self._measurements(reading, run)
        # A group with two names, such as DP over the whole world, is reported only once.
        distinct = {(r.collective, *r.ranks): r for r in reversed(found.readings)}
        by_kind = defaultdict(list)
        for reading in reversed(distinct.values()):
            by_kind[reading.kind].append(reading)
        for readings in by_kind.values():
            yield from self._broken(readings, run)
        slow_nodes = list(self._slow_nodes(found, run))
        yield from slow_nodes
        under_floor = list(self._too_slow(list(by_kind.values()), floors, run, explained=bool(slow_nodes)))
        pairs = run.get(pair_survey)
        pair_floor = PairFloor(run, pairs, found.pairs_again, found.readings) if pairs else None
        culprits = list(self._found_by_bisection(found, run))
        # One cause gives one finding, and one that names a host says more than the hardware's figure.
        yield from culprits
        yield from (finding for finding in under_floor if finding.by_user_level or not culprits)
        doubts = list(self._unresolved_nodes(found, run))
        if pair_floor and not (culprits or under_floor or slow_nodes):
            doubts += self._slower_than_pairs(found, pair_floor)
        yield from doubts
        yield from self._too_late(measured)
        if found.left_out or len(measured) < len(found.readings):
            reason = found.left_out or "Some groups gave no result"
            if found.left_out or all(
                r.mishap.kind in ("lost", "cancelled") for r in found.readings if r.mishap
            ):
                yield self.unverified(reason, "Run again once the other problems are fixed")
        elif not doubts:
            yield self.passed(self._summary(measured[0], floors, pair_floor))

    def _summary(self, world: GroupReading, floors: Floors, pair_floor: PairFloor | None) -> str:
        measured = f"{len(world.ranks):,} ranks all-reduce correctly at {BANDWIDTH.show(world.rate)}"
        if floors.configured(world) != (None, None):
            return f"{measured}, above the configured floor"
        if normal := floors.normal(world):
            return f"{measured}; {normal.hardware} should give about {BANDWIDTH.show(normal.value)}"
        if pair_floor and (expected := pair_floor.expected(world)):
            return f"{measured}; its pairs allow about {BANDWIDTH.show(expected)}"
        return f"{measured}. No floor is known for this hardware: set fail_below to have one"

    def _slow_nodes(self, found: GroupSurvey, run: Run) -> Iterator[Finding]:
        for trial in (trial for trial in found.duels if trial.confirms(self.settings.tolerance)):
            ranks = _ranks_of_node(run, trial.suspect)
            [host], [peer] = run.hosts_of(ranks[:1]), run.hosts_of(_ranks_of_node(run, trial.peer)[:1])
            yield self.finding(
                self.settings.status_of(trial.loss),
                f"The GPUs of {host} all-reduce among themselves at "
                f"{BANDWIDTH.show(median(trial.suspect_rates))}; "
                f"those of {peer} reach {BANDWIDTH.show(median(trial.peer_rates))}",
                f"{resubmit([host])}, and have its NVLinks looked at",
                hosts=[host],
                ranks=ranks,
                culprit=True,
                symptom_of=_CAUSES[1:],
            )

    def _unresolved_nodes(self, found: GroupSurvey, run: Run) -> Iterator[Finding]:
        alike = rates_within_nodes(run, found.readings)
        if nodes := [n for rates in alike for n in unresolved(rates, found.duels, self.settings.tolerance)]:
            hosts = run.hosts_of(rank for node in nodes for rank in run.nccl_hosts[node])
            yield unresolved_finding(self, "The all-reduce within the host", hosts)

    def _found_by_bisection(self, found: GroupSurvey, run: Run) -> Iterator[Finding]:
        for fabric in found.bisection.fabrics if found.bisection else ():
            assert found.bisection
            faults = [suspect for suspect in fabric.suspects(self.settings.tolerance) if suspect.confirmed]
            for finding in FaultWording(self, self.settings, run, found.bisection, fabric).findings(faults):
                how = "Bisecting a slow collective showed this; single ranks of the hosts keep up"
                yield replace(finding, message=f"{finding.message}. {how}")

    def _slower_than_pairs(self, found: GroupSurvey, floor: PairFloor) -> Iterator[Finding]:
        if not (slow := next(filter(floor.falls_short, found.readings), None)):
            return
        said = (
            f"{_name(slow)} reaches {BANDWIDTH.show(slow.rate)}, where its pairs allow about "
            f"{BANDWIDTH.show(floor.expected(slow) or 0)}"
        )
        if found.bisection:
            yield self.warn(
                f"{said}. Measuring the pairs again and bisecting the hosts found no culprit",
                "Look for congestion in the switches, other work on the hosts, and NCCL_ALGO or NCCL_PROTO",
                symptom_of=_CAUSES[1:],
            )
        else:
            why = "noise or the deadline hid the cause" if found.pairs_again else "it had no second look"
            again = "Run the gate again with --only network, while nothing else runs on the hosts"
            yield self.unverified(f"{said}, but {why}", again)

    def _measurements(self, reading: GroupReading, run: Run) -> Iterator[Measurement]:
        of_group = partial(Measurement, id=self.id, group=reading.kind, collective=reading.collective)
        hosts, ranks, largest = tuple(run.hosts_of(reading.ranks)), tuple(reading.ranks), reading.sizes[-1][0]
        yield of_group(
            name="bus_bandwidth",
            value=reading.rate,
            unit="B/s",
            hosts=hosts,
            ranks=ranks,
            message_bytes=largest,
        )
        if reading.latency is not None:
            yield of_group(name="latency", value=reading.latency, unit="s", hosts=hosts, ranks=ranks)
        for size, seconds in reading.sizes if reading.kind == "world" else ():
            rate = bus_bandwidth(reading.collective, len(ranks), size, seconds)
            yield of_group(name="bus_bandwidth_by_size", value=rate, unit="B/s", message_bytes=size)

    def _broken(self, readings: Sequence[GroupReading], run: Run) -> Iterator[Finding]:
        what = _name(readings[0])
        if wrong := [rank for reading in readings for rank in reading.wrong]:
            # When every rank of a group has the same wrong sum, any of them may have caused it.
            odd = [rank for r in readings if len(r.wrong) < len(r.ranks) for rank in r.wrong]
            yield self.fail(
                f"{what} gave wrong values on {name_hosts(run.hosts_of(wrong))} ({name_ranks(wrong)})",
                "Do not train here. Unset any NCCL_PROTO and NCCL_ALGO, and have the hosts tested",
                hosts=run.hosts_of(odd),
                ranks=odd,
            )
        if recovered := next((reading.first_mishap for reading in readings if reading.first_mishap), None):
            yield self.warn(
                f"{what} {recovered.kind} once on {run.members[recovered.rank].host} ({recovered.message}); "
                "a second try worked",
                "Run again. If it recurs, look in that host's dmesg and at the fabric's error counters",
                detail=recovered.stack,
            )
        errors = [reading.mishap for reading in readings if reading.mishap]
        yield from probe_error_findings(self, self.id, [m for m in errors if m.kind == "raised"], run)
        if stuck := [r for r in readings if r.mishap and r.mishap.kind in ("hung", "failed", "crashed")]:
            first = stuck[0].mishap
            assert first
            ranks = [rank for reading in stuck for rank in reading.ranks]
            where = f"{run.members[first.rank].host} (rank {first.rank})"
            yield self.fail(
                f"{what} {first.kind}{' twice' * stuck[0].repeated} among {name_hosts(run.hosts_of(ranks))}. "
                f"On {where}: {first.message}",
                "Check NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME and firewalls, and look in that host's dmesg",
                hosts=run.hosts_of(
                    ranks if len(stuck) < len(readings) else [first.rank] * (first.kind == "crashed")
                ),
                detail=first.stack,
                symptom_of=_CAUSES,
            )

    def _too_slow(
        self, kinds: Sequence[Sequence[GroupReading]], floors: Floors, run: Run, explained: bool
    ) -> Iterator[Finding]:
        """Yields one finding for all groups below the same level, since they share their links."""
        alike: dict[object, list[Shortfall]] = defaultdict(list)
        for readings in kinds:
            for short in filter(None, map(floors.shortfall, readings)):
                if not (explained and short.normal):
                    local = len(run.hosts_of(short.reading.ranks)) == 1
                    alike[short.breach.status, short.normal is None, local].append(short)
        groups = {readings[0].kind: len(readings) for readings in kinds}
        return (self._short_of_floor(shortfalls, groups, run) for shortfalls in alike.values())

    def _short_of_floor(self, alike: Sequence[Shortfall], groups: Mapping[str, int], run: Run) -> Finding:
        kind = alike[0].reading.kind
        of_kind = [short for short in alike if short.reading.kind == kind]
        worst = min(of_kind, key=lambda short: short.reading.rate)
        slowest, normal = worst.reading, worst.normal
        hosts = run.hosts_of(rank for short in of_kind for rank in short.reading.ranks)
        only_some = len(of_kind) < groups[kind] and len(hosts) < len(run.hosts)
        message = (
            f"{_name(slowest)} reaches {BANDWIDTH.show(slowest.rate)} at {BYTES.show(slowest.sizes[-1][0])}"
        )
        message += f" on {name_hosts(hosts)}" if only_some else ""
        if normal:
            message += f"; {normal.hardware} should give about {BANDWIDTH.show(normal.value)}"
        else:
            message += f"; the config's floor is {BANDWIDTH.show(worst.breach.level)}"
        if others := sorted({short.reading.kind for short in alike} - {kind}):
            message += f". The {', '.join(others)} groups fall short too"
        if len(run.hosts) == len(run.hosts_of(slowest.ranks)) == 2:
            message += f". {TWO_HOSTS}"
        return self.finding(
            worst.breach.status,
            message,
            "Look at the transport, the links' rates and NCCL's variables, and at network.pairs",
            hosts=hosts if only_some else (),
            by_user_level=normal is None,
            symptom_of=_CAUSES if normal else (),
        )

    def _too_late(self, readings: Sequence[GroupReading]) -> Iterator[Finding]:
        slowest = max(readings, key=lambda reading: reading.latency or 0, default=None)
        levels = self.settings.latency_warn_above, self.settings.latency_fail_above
        if slowest and slowest.latency and (breach := above(slowest.latency, *levels)):
            yield self.finding(
                breach.status,
                f"{_name(slowest)} takes {SECONDS.show(slowest.latency)} for a tiny message; "
                f"the config's limit is {SECONDS.show(breach.level)}",
                "Look at the transport in use, and at how the ranks are placed and pinned",
                by_user_level=True,
            )


def _ranks_of_node(run: Run, node: str) -> list[int]:
    """Reports of the first release name a node as the scheduler does, and later ones as NCCL does."""
    return run.nccl_hosts.get(node) or run.hosts[node]


def _name(reading: GroupReading) -> str:
    kind, collective = reading.kind, reading.collective.replace("_", "-").capitalize()
    among = {"world": "over the world", "node": "within a host"}.get(kind, f"over a {kind.upper()} group")
    return f"{collective} {among}"
