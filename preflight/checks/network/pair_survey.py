"""Measures hosts in pairs, each rail on a different round, and measures the suspects again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise

from pydantic import Field

from preflight.checks.core import Cluster, NotApplicable, ProbeError, Stage, Unmeasured, survey
from preflight.checks.core.cluster import OutOfTime
from preflight.checks.gpu.in_use import nvlink_domains
from preflight.checks.gpu.ready import ready_ranks
from preflight.checks.network.collectives import Sweep, Timings, bus_bandwidth, sweep_collective
from preflight.checks.network.connections import Connection, blocked_hosts, try_connections
from preflight.checks.network.groups import job_groups
from preflight.checks.network.rails import Rails, find_rails
from preflight.diagnosis.blame import SIGNIFICANCE, Suspect, find_suspects, rail_views
from preflight.diagnosis.localise import Localiser
from preflight.diagnosis.pair_readings import PairReading, PairReadings
from preflight.diagnosis.pairing import Pair, Round, Step, across_rails, pack, schedule, side_by_side
from preflight.model.levels import BandwidthFloors, LossLevels
from preflight.model.topic import TopicSettings
from preflight.model.units import MIB, Bytes, Seconds

PAIRS = "network.pairs"
WRONG_VALUES = "gave wrong values"
# The least and the most that a pair is waited for.
_CPU_TIMEOUTS, _GPU_TIMEOUTS = (5, 20), (10, 60)
# A smaller message would time the latency, or the burst that a shaped link lets through.
_SMALLEST_SHARE = 16
# About how long one message may take. A short one is quick, but a busy host loses most of it to waiting
# for a core, so whatever is in doubt gets a long one.
_SHORT_WINDOW, _LONG_WINDOW = 0.03, 0.25
# On a busy host a whole reading has been seen to take this many windows, which must not count as a hang.
_WINDOWS_PER_READING = 30
_MAX_UNSTEADY_SHARE = 0.25
# The first release measured a suspect twice, and its reports are judged by what two turns can show.
_TWO_TURNS = 1 / 6


class PairSettings(BandwidthFloors, LossLevels, TopicSettings):
    all_pairs: bool = Field(default=False, description="measure every pair on every rail, at any size")
    most_rounds: int | None = Field(
        default=None, ge=2, description="the most rounds in the first pass; each rail gets at least one"
    )
    largest_message: Bytes | None = Field(default=None, gt=0, description="256 MiB on GPUs, 4 MiB on CPUs")
    timeout: Seconds | None = Field(
        default=None,
        gt=0,
        description="when a pair counts as hung; unset is 10 to 67 s on GPUs and 5 to 27 s on CPUs",
    )


@dataclass(frozen=True)
class FabricReadings:
    """Readings of pairs that are alike: all over the network, or all within racks that NVLink joins."""

    over_nvlink: bool
    readings: list[PairReading]
    # Only rails with the same entry are compared. Empty when all are alike.
    rail_kinds: list[int] = field(default_factory=list)
    # The significance at which the run stopped measuring a suspect.
    significance: float = _TWO_TURNS

    @cached_property
    def indexed(self) -> PairReadings:
        """Ask for it only once all the readings have been taken."""
        return PairReadings(self.readings, self.rail_kinds)

    def suspects(self, tolerance: float) -> list[Suspect]:
        return find_suspects(rail_views(self.indexed, tolerance), self.significance)


@dataclass(frozen=True)
class PairSurvey:
    # Readings name hosts and rails by their index in these.
    hosts: list[str]
    rails: list[str]
    fabrics: list[FabricReadings] = field(default_factory=list)
    # The stack of one rank of each pair that hung or failed, by what went wrong.
    stacks: dict[str, str] = field(default_factory=dict)
    cut_short: str | None = None
    # Empty unless some host could not connect to another.
    connections: list[Connection] = field(default_factory=list)
    # How many of a host's rails carry traffic side by side.
    adapters: int = 1
    # Whether the timings of the first pass scattered, so that it was repeated with longer messages.
    scattered: bool = False

    def dead_pairs(self) -> list[tuple[str, str]]:
        pairs = {pair for fabric in self.fabrics for pair in fabric.indexed.dead_pairs()}
        blocked = (one for _, _, failed in blocked_hosts(self.connections) for one in failed)
        pairs.update((min(one.source, one.target), max(one.source, one.target)) for one in blocked)
        return [(self.hosts[a], self.hosts[b]) for a, b in sorted(pairs)]

    def followed_by(self, later: "PairSurvey | None") -> "PairSurvey":
        """Returns this survey with the readings that `measure_again` took after it."""
        if later is None:
            return self
        added = {fabric.over_nvlink: fabric.readings for fabric in later.fabrics}
        fabrics = [replace(f, readings=f.readings + added.get(f.over_nvlink, [])) for f in self.fabrics]
        return replace(
            self,
            fabrics=fabrics,
            stacks=later.stacks | self.stacks,
            cut_short=self.cut_short or later.cut_short,
        )


@survey(PAIRS, Stage.BENCHMARK)
def pair_survey(cluster: Cluster) -> PairSurvey:
    if len(cluster.hosts) < 2:
        raise NotApplicable("One host only")
    on_host = ready_ranks(cluster)
    if len(on_host) < 2:
        raise Unmeasured("No two hosts were left to measure")
    hosts = sorted(on_host, key=lambda host: cluster.members[on_host[host][0]].switches)
    surveyor = _PairSurveyor(cluster, hosts, try_connections(cluster, hosts))
    return surveyor.run(surveyor.first_pass)


def measure_again(cluster: Cluster, earlier: PairSurvey, groups: Iterable[Sequence[int]]) -> PairSurvey:
    """Measures the neighbours in these groups' rings on every rail, and returns only the new readings."""
    surveyor = _PairSurveyor(cluster, earlier.hosts, earlier.connections)
    return surveyor.run(partial(surveyor.ring_pass, list(groups)), earlier.fabrics)


Allowed = Callable[[int, int], bool]
Plan = Callable[[Allowed], list[tuple[int, Round]]]


class _PairSurveyor:
    def __init__(self, cluster: Cluster, hosts: list[str], connections: list[Connection]) -> None:
        self._cluster = cluster
        self._settings = cluster.config.settings(PAIRS, PairSettings)
        self._slowest_success: float | None = None
        self._latest_rates: dict[tuple[int, Pair], float] = {}
        self._failures = 0
        self._in_doubt = self._over_tcp = False
        # For each reading, whether its own timings differed by more than the tolerance.
        self._unsteady: list[bool] = []
        on_host = ready_ranks(cluster)
        self._ranks = [on_host.get(host, []) for host in hosts]
        self._rails: Rails = find_rails(cluster, [ranks for ranks in self._ranks if ranks])
        self._slots = self._rails.slots
        self._found = PairSurvey(
            hosts, self._rails.names, connections=connections, adapters=self._rails.adapters
        )
        # A host behind a firewall is named already, and each of its pairs would cost a timeout.
        self._blocked = {host for host, _, _ in blocked_hosts(connections)}

    def run(self, plan: Plan, earlier: Sequence[FabricReadings] = ()) -> PairSurvey:
        racks = nvlink_domains(self._cluster)
        rack = [racks.get(ranks[0]) if ranks else None for ranks in self._ranks]

        def allowed(over_nvlink: bool, a: int, b: int) -> bool:
            same_rack = rack[a] is not None and rack[a] == rack[b]
            return same_rack == over_nvlink and a not in self._blocked and b not in self._blocked

        try:
            for over_nvlink in (False, True) if racks else (False,):
                before = [
                    r for fabric in earlier if fabric.over_nvlink == over_nvlink for r in fabric.readings
                ]
                self._survey(over_nvlink, plan, partial(allowed, over_nvlink), before)
        except OutOfTime as reason:
            # Hangs may be what took the time, so what was seen must not be lost.
            return replace(self._found, cut_short=str(reason))
        return self._found

    def first_pass(self, allowed: Allowed) -> list[tuple[int, Round]]:
        settings, hosts, rails = self._settings, len(self._ranks), self._rails
        groups = job_groups(self._cluster, sorted(rank for ranks in self._ranks for rank in ranks)).values()
        used_by_job = self._ring_pairs(group for of_kind in groups for group in of_kind)
        rounds = schedule(hosts, used_by_job, all_pairs=settings.all_pairs, allowed=allowed)
        # Of three hosts, only one pair is without the bad one, so a rail that has no like needs all three.
        per_rail = 3 if hosts == 3 and rails.kinds else 2
        turns = across_rails(rounds, len(rails.names), len(rounds) if settings.all_pairs else per_rail)
        return turns[: settings.most_rounds and max(settings.most_rounds, len(rails.names))]

    def ring_pass(self, groups: Iterable[Sequence[int]], allowed: Allowed) -> list[tuple[int, Round]]:
        rounds = pack(dict.fromkeys(pair for pair in self._ring_pairs(groups) if allowed(*pair)))
        return across_rails(rounds, len(self._rails.names), len(rounds))

    def _ring_pairs(self, groups: Iterable[Sequence[int]]) -> Iterator[Pair]:
        """Yields the hosts that are neighbours in the ring of one of these groups of ranks."""
        index = {rank: number for number, ranks in enumerate(self._ranks) for rank in ranks}
        for group in groups:
            ring = [index[rank] for rank in (*group, group[0]) if rank in index]
            yield from ((min(a, b), max(a, b)) for a, b in pairwise(ring) if a != b)

    def _survey(self, over_nvlink: bool, plan: Plan, allowed: Allowed, before: list[PairReading]) -> None:
        settings, rails = self._settings, self._rails
        # Within a rack each GPU has NVLinks of its own, whatever adapters it shares.
        kinds, slots = ([], [0] * len(rails.names)) if over_nvlink else (rails.kinds, rails.slots)
        self._over_tcp = rails.over_tcp and not over_nvlink
        readings = PairReadings(before, kinds)
        localiser = Localiser(
            readings,
            self._measure,
            settings.tolerance,
            lambda rail, pair: allowed(*pair) and self._ends(rail, pair) is not None,
            lambda: self._cluster.seconds_left,
        )
        try:
            self._slots, self._in_doubt = slots, bool(before)
            self._unsteady.clear()
            localiser.screen(steps := side_by_side(plan(allowed), slots))
            if not before and sum(self._unsteady) > max(1, _MAX_UNSTEADY_SHARE * len(self._unsteady)):
                # Noise that slows every pair could hide a slow host among them.
                self._found, self._in_doubt = replace(self._found, scattered=True), True
                localiser.screen(steps)
            self._slots, self._in_doubt = slots if over_nvlink else rails.separate_slots, True
            localiser.confirm(floor=max(settings.warn_below or 0, settings.fail_below or 0))
        finally:
            if taken := readings.taken[len(before) :]:
                self._found.fabrics.append(FabricReadings(over_nvlink, taken, kinds, SIGNIFICANCE))

    def _ends(self, rail: int, pair: Pair) -> list[int] | None:
        """Returns the two ranks that measure a pair on a rail, or None if one is missing or lost."""
        local = rail if self._cluster.on_gpu else 0
        ranks = self._ranks[pair[0]][local : local + 1] + self._ranks[pair[1]][local : local + 1]
        return ranks if len(ranks) == 2 and all(map(self._cluster.is_alive, ranks)) else None

    def _measure(self, step: Step) -> list[PairReading]:
        return [r for part in side_by_side(step.items(), self._slots) for r in self._measure_at_once(part)]

    def _measure_at_once(self, step: Step) -> Iterator[PairReading]:
        cluster, settings = self._cluster, self._settings
        groups = {(r, pair): ends for r in step for pair in step[r] if (ends := self._ends(r, pair))}
        largest = settings.largest_message or (256 if cluster.on_gpu else 4) * MIB
        window = _LONG_WINDOW if self._in_doubt else _SHORT_WINDOW
        # Each size costs several round trips, so pairs that have been measured skip those that are too small.
        slowest = min((self._latest_rates.get(key, 0) for key in groups), default=0)
        sweep = Sweep(
            smallest=min(largest, max(largest // _SMALLEST_SHARE, int(slowest * window / 2))),
            largest=largest,
            growth=_SMALLEST_SHARE,
            window=window,
            windows=3,
            interface=None if cluster.on_gpu else self._rails.names[min(step)] or None,
        )
        timeout = settings.timeout or self._timeout() + _WINDOWS_PER_READING * (window - _SHORT_WINDOW)
        call = sweep_collective(sweep).within(timeout)
        for (rail, pair), outcome in zip(groups, cluster.in_groups(call, list(groups.values())), strict=True):
            if reading := self._reading(pair, rail, outcome):
                self._latest_rates[rail, pair] = reading.rate
                yield reading

    def _timeout(self) -> float:
        """Returns a pair's timeout, which follows how long the slowest pair that worked has taken."""
        least, most = _GPU_TIMEOUTS if self._cluster.on_gpu else _CPU_TIMEOUTS
        if self._slowest_success is not None:
            return min(most, max(least, 5 * self._slowest_success))
        # NCCL may need long to start.
        return (most / 2 if self._failures else most) if self._cluster.on_gpu else least

    def _reading(self, pair: Pair, rail: int, outcome: list[Timings] | ProbeError) -> PairReading | None:
        if not isinstance(outcome, ProbeError):
            self._slowest_success = max(self._slowest_success or 0, *(timings.seconds for timings in outcome))
            if any(timings.wrong or timings.wrong_when_timed for timings in outcome):
                return PairReading(pair, rail, 0, WRONG_VALUES)
            # The first window is left out, since an idle link lets a burst through.
            windows = outcome[0].windows[1:] or [0.0]
            self._unsteady.append(min(windows) < (1 - self._settings.tolerance) * max(windows))
            counted = outcome if self._over_tcp else []
            return PairReading(
                pair,
                rail,
                round(bus_bandwidth("all_reduce", 2, *outcome[0].sizes[-1])),
                segments=sum(timings.segments for timings in counted),
                retransmitted=sum(timings.retransmitted for timings in counted),
            )
        if outcome.kind in ("lost", "cancelled", "raised"):
            self._cluster.report([outcome])
            return None
        self._failures += 1
        trouble = f"{outcome.kind} ({outcome.message})"
        if outcome.stack and len(self._found.stacks) < 10:
            self._found.stacks.setdefault(trouble, outcome.stack)
        return PairReading(pair, rail, 0, trouble)
