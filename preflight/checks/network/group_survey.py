"""Measures collectives over the world, within each host, and over the job's own groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from preflight.checks.common.devices import devices
from preflight.checks.core import Cluster, NotApplicable, ProbeError, Run, Stage, Unmeasured, survey
from preflight.checks.core.cluster import OutOfTime
from preflight.checks.gpu.ready import ready_ranks
from preflight.checks.network.collectives import Collective, Sweep, Timings, sweep_collective
from preflight.checks.network.floors import Floors
from preflight.checks.network.group_readings import GroupReading, GroupSettings
from preflight.checks.network.groups import job_groups
from preflight.checks.network.pair_floor import PairFloor
from preflight.checks.network.pair_survey import (
    FabricReadings,
    PairSurvey,
    measure_again,
    pair_survey,
)
from preflight.diagnosis.bisection import bisect
from preflight.diagnosis.blame import LOOKS_IF_DEAD, SIGNIFICANCE
from preflight.diagnosis.localise import Localiser
from preflight.diagnosis.pair_readings import PairReading, PairReadings
from preflight.diagnosis.pairing import Step, schedule
from preflight.diagnosis.stragglers import PairedTrial, second_look
from preflight.model.hostlist import name_ranks
from preflight.model.levels import above
from preflight.model.units import MIB

ALL_REDUCE = "network.all_reduce"
# How often a slow group is measured before it is reported.
_LOOKS = 3
# Healthy hosts that serve as partners and controls for those that bisection leaves.
_HEALTHY_PARTNERS = 3


@dataclass(frozen=True)
class GroupSurvey:
    readings: list[GroupReading]
    # Hosts whose own ranks seemed slower than those of hosts with the same hardware.
    duels: list[PairedTrial[str]]
    # Why some groups were left out.
    left_out: str | None = None
    # Pairs that were measured again because a collective was much slower than they had been.
    pairs_again: PairSurvey | None = None
    # If that explained nothing: the hosts that bisection led to, in pairs with all the group's ranks.
    bisection: PairSurvey | None = None


def all_pair_readings(run: Run) -> PairSurvey:
    """Returns the survey of the pairs, with those that were measured again after the collectives."""
    groups = run.get(group_survey)
    return run[pair_survey].followed_by(groups.pairs_again if groups else None)


def rates_within_nodes(run: Run, readings: Sequence[GroupReading]) -> list[dict[str, float]]:
    """Returns each node's own all-reduce rate by NCCL's name for it, for each set of like nodes."""
    alike: dict[object, dict[str, float]] = {}
    for reading in readings:
        if reading.kind == "node" and reading.rate and run.on_gpu:
            first = reading.ranks[0]
            kind = run[devices][first].model, len(reading.ranks)
            alike.setdefault(kind, {})[run.nccl_host(first)] = reading.rate
    return list(alike.values())


@survey(ALL_REDUCE, Stage.COLLECTIVE)
def group_survey(cluster: Cluster) -> GroupSurvey:
    if cluster.evidence.world_size < 2:
        raise NotApplicable("One rank only")
    return _GroupSurveyor(cluster).run()


class _GroupSurveyor:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._settings = cluster.config.settings(ALL_REDUCE, GroupSettings)
        self._floors = Floors(cluster, self._settings)
        self._usable = {rank for ranks in ready_ranks(cluster).values() for rank in ranks}
        self._ranks = cluster.training_ranks
        self._found = GroupSurvey([], [])
        # Only if the pairs have been measured: asking the cluster for them would measure them.
        self._pairs = Run(cluster.evidence, cluster.config).get(pair_survey)

    @cached_property
    def _first_floor(self) -> PairFloor | None:
        """What the pairs allow, before any collective has been measured."""
        return PairFloor(self._cluster, self._pairs, None, ()) if self._pairs else None

    def run(self) -> GroupSurvey:
        cluster, settings = self._cluster, self._settings
        left_out = self._why_not_across_hosts()
        wanted: dict[tuple[str, Collective], list[list[int]]] = {}
        if not left_out:
            wanted["world", "all_reduce"] = [self._ranks]
            wanted |= job_groups(cluster, self._ranks) if settings.job_groups else {}
        # Among CPUs there is no link within a host that could be faulty.
        asked = settings.intra_node.warn_below is not None or settings.intra_node.fail_below is not None
        nodes = [r for r in cluster.nccl_hosts.values() if len(r) > 1 and self._usable.issuperset(r)]
        if (cluster.on_gpu or asked) and len(cluster.nccl_hosts) > 1 and nodes:
            wanted["node", "all_reduce"] = nodes
        if not wanted:
            raise Unmeasured(left_out)
        self._found = GroupSurvey([], [], left_out)
        readings = self._found.readings
        try:
            for (kind, collective), groups in wanted.items():
                # If the world's all-reduce hangs, the job's groups would only add their timeouts.
                if kind == "node" or not any(r.mishap and r.kind == "world" for r in readings):
                    readings += self._reuse(readings, kind, collective, groups) or self._with_retry(
                        kind, collective, groups
                    )
            for rates in rates_within_nodes(cluster, readings):
                self._found.duels.extend(second_look(rates, settings.tolerance, self._measure_nodes))
            # A host whose own GPUs are slow together slows every group that it is in.
            if not any(trial.confirms(settings.tolerance) for trial in self._found.duels):
                self._hold_against_pairs()
        except OutOfTime as reason:
            if not readings:
                raise
            return replace(self._found, left_out=str(reason))
        return self._found

    def _why_not_across_hosts(self) -> str | None:
        cluster, evidence = self._cluster, self._cluster.evidence
        everyone = range(evidence.world_size) if evidence.train_hosts is None else self._ranks
        if missing := set(everyone) - self._usable:
            return f"Not run across hosts, since {name_ranks(missing)} cannot take part"
        hosts = set(cluster.hosts_of(self._ranks))
        pairs = self._pairs
        dead = next((ends for ends in pairs.dead_pairs() if hosts.issuperset(ends)), None) if pairs else None
        return f"Not run across hosts, since {' and '.join(dead)} cannot exchange data" if dead else None

    @staticmethod
    def _reuse(
        readings: Sequence[GroupReading], kind: str, collective: Collective, groups: list[list[int]]
    ) -> list[GroupReading]:
        taken = {tuple(r.ranks): r for r in readings if r.collective == collective}
        if not all(tuple(group) in taken for group in groups):
            return []
        return [replace(taken[tuple(group)], kind=kind) for group in groups]

    def _with_retry(self, kind: str, collective: Collective, groups: list[list[int]]) -> list[GroupReading]:
        readings = self._measure(kind, collective, groups)
        doubtful = list(range(len(readings)))
        for looks in range(1, _LOOKS):
            doubtful = [index for index in doubtful if self._in_doubt(readings[index], looks)]
            try:
                again = self._measure(kind, collective, [groups[index] for index in doubtful])
            except OutOfTime:
                # A slow reading proves nothing yet, but a hang is no pass.
                if not any(reading.mishap for reading in readings):
                    raise
                return [reading for reading in readings if reading.mishap]
            for index, later in zip(doubtful, again, strict=True):
                readings[index] = _better(readings[index], later)
        return readings

    def _in_doubt(self, reading: GroupReading, looks: int) -> bool:
        if reading.mishap:
            return looks < LOOKS_IF_DEAD and reading.mishap.kind in ("failed", "crashed", "hung")
        latency_levels = self._settings.latency_warn_above, self._settings.latency_fail_above
        if above(reading.latency or 0, *latency_levels):
            return True
        if not (short := self._floors.shortfall(reading)):
            return False
        # Each look sets up a communicator, which takes minutes in a large job.
        return not (short.normal and self._first_floor and self._first_floor.explains(reading))

    def _measure(
        self, kind: str, collective: Collective, groups: list[list[int]], longer: bool = False
    ) -> list[GroupReading]:
        cluster, settings = self._cluster, self._settings
        # A busy host loses less of a long message to waiting for a core.
        window = settings.window * (3 if longer else 1)
        sweep = Sweep(
            collective=collective,
            largest=settings.largest_message or (1024 if cluster.on_gpu else 16) * MIB,
            window=window,
            windows=settings.windows,
            with_latency=True,
        )
        usual = 60 if cluster.on_gpu else 20 + max(map(len, groups), default=0) / 200
        call = sweep_collective(sweep).within(settings.timeout or usual + 4 * window * settings.windows)
        outcomes = cluster.in_groups(call, groups)
        return [_reading(kind, collective, *both) for both in zip(groups, outcomes, strict=True)]

    def _measure_nodes(self, nodes: Sequence[str]) -> dict[str, float]:
        again = self._measure("node", "all_reduce", [self._cluster.nccl_hosts[node] for node in nodes])
        return {node: reading.rate for node, reading in zip(nodes, again, strict=True) if reading.rate}

    def _hold_against_pairs(self) -> None:
        """Looks for the cause of collectives that are much slower than their pairs were."""
        cluster, pairs, readings = self._cluster, self._pairs, self._found.readings
        if not pairs:
            return
        floor = PairFloor(cluster, pairs, None, readings)
        if not (doubtful := [reading.ranks for reading in readings if floor.is_doubtful(reading)]):
            return
        # Most likely a link has fallen since, or this ring has a pair that a large cluster did not try.
        self._found = replace(self._found, pairs_again=measure_again(cluster, pairs, doubtful))
        floor = PairFloor(cluster, pairs, self._found.pairs_again, readings)
        for _ in range(1, _LOOKS):
            short = [index for index, reading in enumerate(readings) if floor.falls_short(reading)]
            for kind, collective in dict.fromkeys((readings[i].kind, readings[i].collective) for i in short):
                of_kind = [index for index in short if readings[index].kind == kind]
                again = self._measure(
                    kind, collective, [readings[index].ranks for index in of_kind], longer=True
                )
                for index, later in zip(of_kind, again, strict=True):
                    readings[index] = _better(readings[index], later)
        if not floor.is_noisy and (slow := next(filter(floor.falls_short, readings), None)):
            self._bisect(slow, floor)

    def _bisect(self, slow: GroupReading, floor: PairFloor) -> None:
        cluster = self._cluster
        ranks_on: dict[str, list[int]] = {}
        for rank in slow.ranks:
            ranks_on.setdefault(cluster.members[rank].host, []).append(rank)

        def measure(parts: Sequence[Sequence[str]]) -> list[GroupReading]:
            groups = [[rank for host in part for rank in ranks_on[host]] for part in parts]
            found = self._measure(slow.kind, slow.collective, groups)
            self._found.readings.extend(reading for reading in found if reading.wrong)
            return found

        def are_slow(parts: Sequence[Sequence[str]]) -> list[bool]:
            return [bool(reading.mishap) or floor.falls_short(reading) for reading in measure(parts)]

        def measure_pairs(step: Step) -> list[PairReading]:
            found = measure([[hosts[host] for host in pair] for pair in step[0]])
            return [PairReading(p, 0, r.rate) for p, r in zip(step[0], found, strict=True) if r.rate]

        left = set(bisect(list(ranks_on), are_slow))
        partners = [host for host in ranks_on if host not in left][:_HEALTHY_PARTNERS]
        hosts = [host for host in ranks_on if host in left or host in partners] if left else []
        readings = PairReadings()
        fabric = FabricReadings(False, readings.taken, significance=SIGNIFICANCE)
        self._found = replace(self._found, bisection=PairSurvey(hosts, [""], [fabric]))
        localiser = Localiser(
            readings, measure_pairs, self._settings.tolerance, seconds_left=lambda: cluster.seconds_left
        )
        localiser.screen({0: pairs} for pairs in schedule(len(hosts)))
        localiser.confirm()


def _better(first: GroupReading, second: GroupReading) -> GroupReading:
    """Returns the faster of two readings, unless one gave wrong values, which must still be reported."""
    better = max(second, first, key=lambda reading: (bool(reading.wrong), reading.rate))
    latency = min(filter(None, (first.latency, second.latency)), default=None)
    recovered = None if better.mishap else first.mishap or first.first_mishap
    return replace(better, latency=latency, repeated=True, first_mishap=recovered)


def _reading(
    kind: str, collective: Collective, ranks: list[int], outcome: list[Timings] | ProbeError
) -> GroupReading:
    if isinstance(outcome, ProbeError):
        return GroupReading(kind, collective, ranks, mishap=outcome)
    spoilt = [
        (rank, one) for rank, one in zip(ranks, outcome, strict=True) if one.wrong or one.wrong_when_timed
    ]
    wrong = [rank for rank, one in spoilt if one.wrong] or [rank for rank, _ in spoilt]
    first = outcome[0]
    final = min(first.windows[-2:], default=None)
    return GroupReading(kind, collective, ranks, first.sizes, first.latency, wrong, final_seconds=final)
