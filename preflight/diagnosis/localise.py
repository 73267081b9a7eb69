"""Decides which pairs to measure next, until every suspect is confirmed or cleared, or noise wins."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, islice, pairwise, zip_longest
from math import inf

from preflight.diagnosis.blame import LOOKS_IF_DEAD, RailView, Suspect, find_suspects, rail_views
from preflight.diagnosis.pair_readings import PairReading, PairReadings, Role
from preflight.diagnosis.pairing import Pair, Round, Step, pack

# Runs a step, and leaves out the pairs with a host that has been lost.
Measure = Callable[[Step], list[PairReading]]

MAX_TURNS_PER_SUSPECT, MAX_TURNS = 25, 60
# After this long, or half of the time that was left, only trials that are well under way go on.
_SECONDS_FOR_NEW_SUSPECTS, _LOOKS_WORTH_FINISHING = 90, 2
# Even they stop when only this share is left, for the checks that follow.
_SHARE_OF_TIME_KEPT = 0.2
# Suspects go one at a time, unless the cluster is large enough for several not to disturb each other.
_HOSTS_PER_SUSPECT = 8
# The worst suspects go first, so that a real fault does not queue behind the noise.
_STEPS_PER_TURN = 3
# A suspect that is this much faster than the worst one waits, unless it can be measured beside it.
_MUCH_FASTER = 2
# Each pair that hangs costs a timeout, so a host that has hung with this many sits the rest out.
_MAX_DEAD_PARTNERS = 3
_HOSTS_TO_TRY_ON_A_BAD_RAIL = 4


class Localiser:
    def __init__(
        self,
        readings: PairReadings,
        measure: Measure,
        tolerance: float,
        allowed: Callable[[int, Pair], bool] = lambda rail, pair: True,
        seconds_left: Callable[[], float] = lambda: inf,
    ) -> None:
        """Adds to `readings`. `allowed` says whether a pair can be measured on a rail."""
        self._readings = readings
        self._measure = measure
        self._tolerance = tolerance
        self._allowed = allowed
        self._seconds_left = seconds_left
        self._hosts: list[int] = []
        self._turns_of: Counter[object] = Counter()
        self._times_used: Counter[tuple[int, Pair]] = Counter()

    def confirm(self, floor: float = 0) -> None:
        """Measures the suspects again. Pairs that were once under `floor` are also measured a second time."""
        self._hosts = sorted({host for reading in self._readings.taken for host in reading.pair})
        if floor:
            times = Counter((reading.rail, reading.pair) for reading in self._readings.taken)
            low = [r for r in self._readings.taken if 0 < r.rate < floor and times[r.rail, r.pair] == 1]
            rails = sorted({reading.rail for reading in low})
            self._take_all({rail: pack(r.pair for r in low if r.rail == rail) for rail in rails}, "first")
        at_first = self._seconds_left()
        for _ in range(MAX_TURNS):
            left = self._seconds_left()
            is_late = left < max(at_first / 2, at_first - _SECONDS_FOR_NEW_SUSPECTS)
            if left < _SHARE_OF_TIME_KEPT * at_first or not self._take_turn(is_late):
                return

    def screen(self, steps: Iterable[Step]) -> None:
        """Measures each step once, except for hosts and links that have hung several times."""
        dead_pairs: Counter[Pair] = Counter()
        worked: set[int | Pair] = set()
        for step in steps:
            dead_hosts = Counter(host for pair in dead_pairs for host in pair)
            unreachable = {host for host, times in dead_hosts.items() if times >= _MAX_DEAD_PARTNERS} - worked
            cut = {pair for pair, times in dead_pairs.items() if times >= LOOKS_IF_DEAD} - worked
            worthwhile = {
                rail: [pair for pair in pairs if unreachable.isdisjoint(pair) and pair not in cut]
                for rail, pairs in step.items()
            }
            for reading in self._take(worthwhile, "first"):
                if reading.rate:
                    worked.update((reading.pair, *reading.pair))
                else:
                    dead_pairs[reading.pair] += 1

    def _take(self, step: Step, role: Role) -> list[PairReading]:
        step = {rail: pairs for rail, pairs in step.items() if pairs}
        taken = self._measure(step) if step else []
        if role != "first":
            self._times_used.update((rail, pair) for rail, pairs in step.items() for pair in pairs)
            taken = [replace(reading, role=role) for reading in taken]
        self._readings.add(taken)
        return taken

    def _take_all(self, rounds: Mapping[int, Sequence[Round]], role: Role) -> list[PairReading]:
        """Runs each rail's rounds in order, and the rails side by side."""
        steps = zip_longest(*rounds.values(), fillvalue=Round())
        return [r for step in steps for r in self._take(dict(zip(rounds, step, strict=True)), role)]

    def _take_turn(self, is_late: bool) -> bool:
        """Measures the worst suspects and then their controls. Returns whether there was anything to do."""
        views = rail_views(self._readings, self._tolerance)
        suspects = sorted(find_suspects(views), key=lambda one: (one.kind == "link", one.rate))
        # A full trial is held on one rail only, since rails that share an adapter have to take turns.
        on_trial = {one.subject: one for one in sorted(suspects, key=lambda s: (s.second_looks, -s.rate))}
        suspects = [one for one in suspects if on_trial[one.subject] is one or not one.second_looks]
        suspects = [one for one in suspects if not is_late or one.second_looks >= _LOOKS_WORTH_FINISHING]
        rounds = {rail: found for rail, view in views.items() if (found := self._next_rounds(view, suspects))}
        taken = self._take_all(rounds, "again")
        controls: Step = {}
        for rail in {reading.rail for reading in taken if not views[reading.rail].keeps_up(reading)}:
            # As many as there were suspects at once, so that both meet the same contention.
            view = self._with_good_pairs(views, rail)
            controls[view.rail] = self._controls(view, max(map(len, rounds[rail])))
        self._take(controls, "control")
        return bool(rounds)

    def _next_rounds(self, view: RailView, suspects: Iterable[Suspect]) -> list[Round]:
        at_once = max(1, len(self._hosts) // _HOSTS_PER_SUSPECT)
        slow: list[Pair] = []
        dead: list[Pair] = []
        busy: Counter[int] = Counter()
        here = [one for one in suspects if one.rail == view.rail]
        mild = _MUCH_FASTER * min((one.rate for one in here if one.rate and not one.confirmed), default=inf)
        for suspect in sorted(here, key=lambda one: one.rate > mild):
            if len(slow) >= at_once * (1 if suspect.rate > mild else _STEPS_PER_TURN):
                break
            key = view.rail, suspect.kind, suspect.hosts[:1] or suspect.links[:1]
            hangs = sum(not reading.rate and reading.role != "first" for reading in suspect.readings)
            if self._turns_of[key] < MAX_TURNS_PER_SUSPECT and hangs <= 2 * LOOKS_IF_DEAD:
                pairs = [pair for pair in self._tests(view, suspect, busy) if self._allowed(view.rail, pair)]
                (slow if suspect.rate else dead).extend(pairs)
                busy.update(host for pair in pairs for host in pair)
                self._turns_of[key] += bool(pairs)
        # Pairs that hang cannot disturb each other, and each round of them costs a timeout.
        return pack(dict.fromkeys(slow), most_at_once=at_once) + pack(dict.fromkeys(dead))

    def _tests(self, view: RailView, suspect: Suspect, busy: Counter[int]) -> Iterator[Pair]:
        """Yields the pairs whose next readings could clear the suspect, or help to confirm it."""
        if suspect.kind == "link":
            [link] = suspect.links
            if not suspect.confirmed:
                yield link
            # One of its hosts may have become slow with everyone, which is asked early and again at the end.
            if suspect.confirmed or suspect.second_looks == 1:
                for host in link:
                    if host in view.slow_of_host and view.slow_of_host[host][-1][1].pair == link:
                        yield from self._with_partner(view, host, busy, avoid=link)
        elif suspect.confirmed:
            return
        elif suspect.kind == "rail":
            # Its few pairs may each have had a bad host.
            few = combinations(self._hosts[:_HOSTS_TO_TRY_ON_A_BAD_RAIL], 2)
            untried = [pair for pair in few if pair not in view.slow and self._allowed(view.rail, pair)]
            yield from untried or [min(suspect.links, key=lambda pair: self._times_used[view.rail, pair])]
        else:
            host = suspect.hosts[len(suspect.readings) % len(suspect.hosts)]
            yield from self._with_partner(view, host, busy, avoid=suspect.hosts)
            # Hosts behind one slow switch are fast with each other, and bad hosts are not.
            for pair in pairwise(sorted(view.isolated)) if suspect.kind == "host" and suspect.rate else ():
                if host == pair[0] and pair not in view.slow and pair not in view.once_good:
                    yield pair

    def _with_partner(
        self, view: RailView, host: int, busy: Counter[int], avoid: Sequence[int]
    ) -> Iterator[Pair]:
        """Yields the host with a healthy partner: another each time, and first one that it kept up with."""
        main = view.components[0] if view.components else ()
        # A few are enough to choose from, and a cluster may have thousands.
        others = islice((other for other in main if not busy[other]), 2 * MAX_TURNS_PER_SUSPECT)
        candidates = {*view.good_partners.get(host, ()), *others}
        if len(candidates) < MAX_TURNS_PER_SUSPECT:
            candidates.update(islice(view.good_partners, 2 * MAX_TURNS_PER_SUSPECT))
        pairs = {
            (min(host, partner), max(host, partner)): partner
            for partner in sorted(candidates)
            if partner not in avoid and partner not in view.isolated
        }
        history = [reading.pair for _, reading in view.slow_of_host.get(host, ())]
        tried, latest = Counter(history), history[-1:]
        fitting = [pair for pair in pairs if self._allowed(view.rail, pair)]

        def drawbacks(pair: Pair) -> tuple[int, ...]:
            partner = pairs[pair]
            return (
                pair in latest,
                tried[pair],
                pair not in view.once_good,
                partner not in main,
                pair in view.slow,
                busy[partner],
            )

        if fitting:
            yield min(fitting, key=drawbacks)

    def _with_good_pairs(self, views: Mapping[int, RailView], rail: int) -> RailView:
        """Returns the rail's own view, or if nothing ever kept up there, that of a rail like it."""
        kind_of = self._readings.kind_of
        alike = (view for view in views.values() if view.once_good and kind_of(view.rail) == kind_of(rail))
        return views[rail] if views[rail].once_good else next(alike, views[rail])

    def _controls(self, view: RailView, wanted: int) -> Round:
        """Picks disjoint pairs that kept up, in rotation, and away from the suspects if it can."""
        under_suspicion = {host for pair in view.slow for host in pair if host in view.slow_of_host}
        choice = view.good or [pair for pair in view.once_good if view.isolated.keys().isdisjoint(pair)]
        ranked = sorted(
            choice or view.once_good,
            key=lambda pair: (not under_suspicion.isdisjoint(pair), self._times_used[view.rail, pair], pair),
        )
        usable = islice((pair for pair in ranked if self._allowed(view.rail, pair)), 4 * wanted)
        return next(iter(pack(usable, most_rounds=1, most_at_once=wanted)), [])
