from collections.abc import Iterator, Mapping, Sequence
from math import comb

from preflight.checks.core import Check, Run, Unmeasured
from preflight.checks.gpu.inventory import inventory
from preflight.checks.network.connection_wording import connection_findings
from preflight.checks.network.group_survey import all_pair_readings
from preflight.checks.network.pair_survey import (
    PAIRS,
    WRONG_VALUES,
    FabricReadings,
    PairSettings,
    PairSurvey,
    pair_survey,
)
from preflight.checks.network.pair_wording import TWO_HOSTS, FaultWording
from preflight.diagnosis.blame import RailView, Suspect, find_suspects, rail_views
from preflight.diagnosis.pair_readings import MIN_CONTROLS, PairReading, PairReadings
from preflight.model.finding import Finding, Measurement, Status
from preflight.model.hostlist import name_hosts
from preflight.model.levels import below
from preflight.model.text import count
from preflight.model.units import BANDWIDTH

_RUN_AGAIN = f"Run the gate again with this config and --only {PAIRS}, while nothing else runs on the hosts"


class Pairs(Check):
    """Every host can connect to its partners and keeps up with them, or the slow host or link is named.

    First each host must accept TCP connections and make them, which finds a firewall. Then hosts all-reduce
    in disjoint pairs, on all rails at once: every pair up to 16 hosts, and above that a number of rounds
    that grows as log N, with the job's own pairs first. One slow link sets the pace of every collective that
    crosses it. A suspect host, rail, switch or link is measured again at least eight times, alternating
    with healthy pairs. It is blamed only if it is slower by more than chance could explain. When noise
    leaves no answer, the check is `unverified` and blames nobody. A cluster that is evenly slow has no
    culprit, and two hosts alone can only be judged against `warn_below`, `fail_below` or their other rails.

    Fix: resubmit with the `--exclude=` line of the report, and have the link looked at.
    """

    id = PAIRS
    needs = (pair_survey,)
    uses = (inventory,)
    Settings = PairSettings
    settings: PairSettings

    def judge(self, run: Run) -> Iterator[Finding | Measurement]:
        found = all_pair_readings(run)
        yield from connection_findings(self, run, found)
        if not found.fabrics:
            raise Unmeasured(found.cut_short or "No two hosts were left to measure")
        doubts = (
            [self.unverified(found.cut_short, "Raise --deadline, or use --config quick")]
            if found.cut_short
            else []
        )
        for fabric in found.fabrics:
            readings = fabric.indexed
            views = rail_views(readings, self.settings.tolerance)
            suspects = find_suspects(views, fabric.significance)
            faults = [suspect for suspect in suspects if suspect.confirmed]
            current = _current_readings(readings, views)
            yield from (self._measurement(found, fabric, reading) for reading in current)
            yield from FaultWording(self, self.settings, run, found, fabric).findings(faults)
            explained = _Explained(faults, found, run)
            yield from self._unconfirmed_trouble(found, readings, explained)
            training = set(run.evidence.train_hosts or found.hosts)
            in_use = [one for one in current if training.issuperset(found.hosts[host] for host in one.pair)]
            yield from self._against_floors(found, in_use, faults)
            doubts += [*self._slowdown(readings)] or self._undecided(found, suspects, explained)
        covered = {reading.pair for fabric in found.fabrics for reading in fabric.readings}
        possible = comb(len(found.hosts), 2)
        yield Measurement(id=self.id, name="pairs_covered", value=len(covered) / possible, unit="share")
        first = found.fabrics[0]
        rate = BANDWIDTH.show(first.indexed.healthy_rate(first.readings[0].rail))
        if doubts:
            yield from doubts
        elif possible == 1:
            yield self.passed(f"The two hosts move {rate}; there is no other pair to compare that with")
        else:
            share = f"{len(covered):,} of {possible:,} pairs of hosts ({len(covered) / possible:.1%})"
            yield self.passed(f"{share.replace('.0%', '%')} keep up with each other, at about {rate}")

    def _measurement(self, found: PairSurvey, fabric: FabricReadings, reading: PairReading) -> Measurement:
        return Measurement(
            id=self.id,
            name="bus_bandwidth",
            value=reading.rate,
            unit="B/s",
            hosts=tuple(found.hosts[host] for host in reading.pair),
            subject=found.rails[reading.rail] or None,
            group="nvlink" if fabric.over_nvlink else None,
            collective="all_reduce",
        )

    def _slowdown(self, readings: PairReadings) -> Iterator[Finding]:
        """Reports that the controls fell too, which lowered the bar for every pair."""
        rail = min(readings.by_rail, key=lambda r: readings.healthy_rate(r) / (readings.top_rate(r) or 1))
        top, now = readings.top_rate(rail), readings.healthy_rate(rail)
        if now >= (1 - self.settings.tolerance) * top:
            return
        latest = readings.control_rates(rail)[-MIN_CONTROLS:]
        said = f"Pairs of hosts reached {BANDWIDTH.show(top)}, but later about {BANDWIDTH.show(now)}"
        steady = min(latest) >= (1 - self.settings.tolerance) * max(latest)
        if steady and max(latest) <= (1 - self.settings.fail_loss) * top:
            fix = "Look for other traffic on the fabric, and at the switches and the links' rates"
            yield self.warn(f"{said}, and stayed there. No host stands out", fix)
        else:
            yield self.unverified(f"{said}. The readings are too noisy to rule out a slow link", _RUN_AGAIN)

    def _undecided(
        self, found: PairSurvey, suspects: Sequence[Suspect], explained: "_Explained"
    ) -> list[Finding]:
        slow = [
            r for one in suspects if not one.confirmed for r in one.readings if r.rate and r not in explained
        ]
        if not slow:
            return []
        hosts = name_hosts(found.hosts[host] for reading in slow for host in reading.pair)
        measured_again = any(one.second_looks for one in suspects if not one.confirmed)
        why = (
            "the second looks were too few or too noisy to decide" if measured_again else "had no second look"
        )
        pairs = count(len({reading.pair for reading in slow}), "pair")
        return [self.unverified(f"{pairs} among {hosts} seemed slow, but {why}", _RUN_AGAIN)]

    def _unconfirmed_trouble(
        self, found: PairSurvey, readings: PairReadings, explained: "_Explained"
    ) -> Iterator[Finding]:
        """Reports pairs that hung or failed where no host or link could be blamed."""
        troubled = [reading for reading in readings.taken if reading.trouble and reading not in explained]
        if not troubled:
            return
        dead = readings.dead_pairs()
        serious = [reading for reading in troubled if reading.trouble == WRONG_VALUES or reading.pair in dead]
        first, pairs = (serious or troubled)[0], {reading.pair for reading in serious or troubled}
        common = set.intersection(*map(set, pairs))
        ends = " and ".join(found.hosts[host] for host in first.pair)
        others = f", as did that of {count(len(pairs) - 1, 'more pair')}" if len(pairs) > 1 else ""
        again = (
            "no second look could say whose fault that is" if first.pair in dead else "a second try worked"
        )
        yield self.finding(
            Status.FAIL if serious else Status.WARN,
            f"The all-reduce of {ends} {first.trouble}{others}; {again}",
            "Run again with --only network.pairs, and look in the dmesg of these hosts",
            hosts=[found.hosts[host] for host in common],
            detail=found.stacks.get(first.trouble or ""),
        )

    def _against_floors(
        self, found: PairSurvey, best: Sequence[PairReading], faults: Sequence[Suspect]
    ) -> Iterator[Finding]:
        """Applies the configured floors, which are the only way to catch a cluster that is evenly slow."""
        levels = self.settings.warn_below, self.settings.fail_below
        under = [reading for reading in best if reading.rate and below(reading.rate, *levels)]
        if not under:
            return
        slowest = min(under, key=lambda reading: reading.rate)
        breach = below(slowest.rate, *levels)
        assert breach
        ends = [found.hosts[host] for host in slowest.pair]
        message = (
            f"{' and '.join(ends)} move {BANDWIDTH.show(slowest.rate)}, below the floor of "
            f"{BANDWIDTH.show(breach.level)}"
        )
        if len(found.hosts) == 2:
            message += f". {TWO_HOSTS}"
        elif len(under) > 1:
            message += f"; {len(under):,} of {len(best):,} readings are below a floor"
        yield self.finding(
            breach.status,
            message,
            "Fix the faults named above" if faults else "Look at the links' rates and the transport in use",
            hosts=ends if len(found.hosts) == 2 else (),
            by_user_level=True,
        )


def _current_readings(readings: PairReadings, views: Mapping[int, RailView]) -> list[PairReading]:
    """Returns each pair's best reading on each rail. For one that is slow now, the best since it fell."""
    current: list[PairReading] = []
    for rail, view in views.items():
        taken = [reading for _, reading in readings.by_rail[rail] if reading.pair not in view.slow]
        taken += [reading for slow in view.slow.values() for _, reading in slow]
        current += {r.pair: r for r in sorted(taken, key=lambda reading: reading.rate)}.values()
    return sorted(current, key=lambda reading: (reading.pair, reading.rail))


class _Explained:
    """Holds the readings that a confirmed fault, or a host that was lost, accounts for."""

    def __init__(self, faults: Sequence[Suspect], found: PairSurvey, run: Run) -> None:
        lost = {absence.host for absence in run.evidence.absences}
        self._hosts = {host for fault in faults for host in fault.hosts}
        self._hosts |= {index for index, host in enumerate(found.hosts) if host in lost}
        self._links = {link for fault in faults for link in fault.links}
        self._everything = any(fault.kind == "rail" and not fault.rate for fault in faults)

    def __contains__(self, reading: PairReading) -> bool:
        return self._everything or reading.pair in self._links or not self._hosts.isdisjoint(reading.pair)
