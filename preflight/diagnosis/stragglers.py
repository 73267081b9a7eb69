"""Finds what is slower than its peers with the same hardware.

One cheap reading of each picks the suspects. Each suspect is then measured several times, alternating with
a healthy peer. The first step only has to be sensitive and the second only has to be certain, so one rule
works at 2 ranks and raises no false alarm at 16,384. Higher rates are better.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

TURNS, MAX_TURNS = 5, 15
# A peer that is slow for this many turns has not stalled: its first reading was lucky.
_TURNS_OF_A_STALL = 3
_OBVIOUS_LOSS = 0.7
_ROBUST_SIGMAS = 4
_SIGMAS_PER_MAD = 1.4826
# With fewer readings than this, their spread says too little to raise the bar.
_MIN_READINGS_FOR_SPREAD = 32
_HEALTHY_PER_SUSPECT = 8
_MAX_BATCHES = 8
_FEW_PEERS = 3


@dataclass
class PairedTrial(Generic[K]):
    """Holds the rates of a suspect and a healthy peer, which were measured alternately."""

    suspect: K
    peer: K
    suspect_rates: list[float] = field(default_factory=list)
    peer_rates: list[float] = field(default_factory=list)

    @property
    def loss(self) -> float:
        return 1 - median(self.suspect_rates) / median(self.peer_rates)

    @property
    def has_enough_turns(self) -> bool:
        """Whether it could confirm yet. Chance can slow a core briefly, so a small loss needs more."""
        turns = len(self.suspect_rates)
        return turns >= TURNS and (turns >= MAX_TURNS or self.loss >= _OBVIOUS_LOSS)

    def confirms(self, tolerance: float) -> bool:
        """Whether the loss is both large enough and beyond chance.

        The suspect's fastest run must be slower than 80% of the peer's runs, by half the tolerance. Between
        equals, that order alone arises in 1 of 42 short trials and 1 of 190,000 long ones.
        """
        if not self.has_enough_turns or self.loss < tolerance:
            return False
        spared = len(self.peer_rates) // TURNS
        return max(self.suspect_rates) < (1 - tolerance / 2) * sorted(self.peer_rates)[spared]

    def clears(self, tolerance: float) -> bool:
        """Whether the suspect has kept up, so that more turns would add nothing."""
        if not self.suspect_rates:
            return False
        caught_up = max(self.suspect_rates) >= (1 - tolerance / 2) * median(self.peer_rates)
        return caught_up or (len(self.suspect_rates) > 1 and self.loss < tolerance)


def healthy_rate(rates: Sequence[float]) -> float:
    """Estimates the healthy rate as the upper quartile, which holds even when most are slow."""
    return sorted(rates)[len(rates) * 3 // 4]


def suspects(rates: Mapping[K, float], tolerance: float) -> list[K]:
    """Returns those that are far enough below the rest to be measured again, slowest first."""
    if len(rates) < 2:
        return []
    values = list(rates.values())
    healthy = healthy_rate(values)
    gap = tolerance * healthy
    if len(values) >= _MIN_READINGS_FOR_SPREAD:
        faster_half = sorted(values)[len(values) // 2 :]
        # The faster half has about half the spread of the whole, and no straggler is in it.
        spread = 2 * _SIGMAS_PER_MAD * median(abs(value - healthy) for value in faster_half)
        gap = max(gap, min(_ROBUST_SIGMAS * spread, healthy / 2))
    return sorted((key for key, rate in rates.items() if rate < healthy - gap), key=rates.__getitem__)


def may_hide_a_straggler(rates: Mapping[K, float], tolerance: float) -> bool:
    """Whether these peers look alike, but are so few that one stall of the healthy ones could explain it."""
    return 1 < len(rates) <= _FEW_PEERS and not suspects(rates, tolerance)


def unresolved(rates: Mapping[K, float], trials: Sequence[PairedTrial[K]], tolerance: float) -> list[K]:
    """Returns the suspects among these peers that no trial confirms or clears at this tolerance.

    A saved report may be judged by a tighter tolerance than the one that chose whom to measure again.
    Noise or the deadline may also have left a trial undecided.
    """
    decided = {trial.suspect for trial in trials if trial.confirms(tolerance) or trial.clears(tolerance)}
    # A peer that got a trial of its own was no suspect by its first reading.
    trailing = (t.suspect for t in trials if t.suspect in rates and t.suspect_rates and t.loss >= tolerance)
    return [key for key in dict.fromkeys([*suspects(rates, tolerance), *trailing]) if key not in decided]


def second_look(
    rates: Mapping[K, float], tolerance: float, measure: Callable[[Sequence[K]], Mapping[K, float]]
) -> list[PairedTrial[K]]:
    """Measures each suspect among these peers again, alone and alternating with a healthy one.

    `measure` runs the given ones at the same time, and leaves out any that gave no result. Suspects go
    one at a time, unless the cluster is large enough for several not to disturb each other.
    """
    slow = suspects(rates, tolerance)
    if not slow:
        return []
    typical, excluded = healthy_rate(list(rates.values())), set(slow)
    peers = sorted((key for key in rates if key not in excluded), key=lambda key: abs(rates[key] - typical))
    at_once = min(len(peers), max(1, len(peers) // _HEALTHY_PER_SUSPECT, len(slow) // _MAX_BATCHES))
    trials = []
    for start in range(0, len(slow), at_once):
        batch = [PairedTrial(*pair) for pair in zip(slow[start : start + at_once], peers, strict=False)]
        _take_turns(batch, rates, tolerance, measure)
        trials += batch
        # If a stall made a healthy one the suspect, the peer that looked healthy may be the slow one.
        tried = {trial.suspect for trial in trials}
        beaten = (t for t in batch if t.peer not in tried and _beats_its_peer(t, rates[t.peer], tolerance))
        swapped = [PairedTrial(trial.peer, trial.suspect) for trial in beaten]
        _take_turns(swapped, rates, tolerance, measure)
        trials += swapped
    return trials


def _beats_its_peer(trial: PairedTrial[K], peer_at_first: float, tolerance: float) -> bool:
    return max([peer_at_first, *trial.peer_rates]) < (1 - tolerance) * max(trial.suspect_rates, default=0)


def _take_turns(
    trials: list[PairedTrial[K]],
    first_rates: Mapping[K, float],
    tolerance: float,
    measure: Callable[[Sequence[K]], Mapping[K, float]],
) -> None:
    for turn in range(MAX_TURNS):
        if not trials:
            return
        # Who goes first alternates, since one may pay for what the other left in a cache or a queue.
        order = -1 if turn % 2 else 1
        sides = [[trial.suspect for trial in trials], [trial.peer for trial in trials]]
        theirs, healthy = [measure(side) for side in sides[::order]][::order]
        trials = [trial for trial in trials if trial.suspect in theirs and healthy.get(trial.peer)]
        for trial in trials:
            trial.suspect_rates.append(theirs[trial.suspect])
            trial.peer_rates.append(healthy[trial.peer])
        trials = [t for t in trials if _needs_another_turn(t, first_rates[t.peer], tolerance)]


def _needs_another_turn(trial: PairedTrial[K], peer_at_first: float, tolerance: float) -> bool:
    if trial.confirms(tolerance):
        return False
    if not trial.clears(tolerance):
        return True
    healthy = (1 - tolerance) * peer_at_first
    if max(median(trial.peer_rates), *trial.suspect_rates) >= healthy:
        return False
    # The suspect may have kept up only because its peer stalled.
    return len(trial.peer_rates) < _TURNS_OF_A_STALL or max(trial.peer_rates) >= healthy
