"""Holds the readings of pairs of hosts in the order taken, and estimates what a healthy pair moves."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from preflight.diagnosis.pairing import Pair
from preflight.diagnosis.stragglers import healthy_rate

Role = Literal["first", "again", "control"]

# Fewer controls than this may all have met the same burst of noise, so they do not lower the bar.
MIN_CONTROLS = 8


@dataclass(frozen=True)
class PairReading:
    pair: Pair
    rail: int
    # Bytes per second. 0 when the pair hung, failed or gave wrong values, and then `trouble` says which.
    rate: float
    trouble: str | None = None
    # Suspects are measured `again`, and then healthy pairs as `control`s. Together that is one turn.
    role: Role = "first"
    # The TCP segments that both hosts sent meanwhile, and those that they had to send again.
    segments: int = 0
    retransmitted: int = 0


def top_rate(rates: Iterable[float]) -> float:
    """Returns what the fastest pairs reached. Not a median: one slow host in four slows half of them."""
    ordered = sorted(rates)
    return ordered[len(ordered) * 9 // 10] if ordered else 0.0


class PairReadings:
    """Indexes readings by rail and by turn. Only rails of the same `kinds` entry are compared."""

    def __init__(self, readings: Iterable[PairReading] = (), kinds: Sequence[int] = ()) -> None:
        self.taken: list[PairReading] = []
        # Each reading with the number of its turn.
        self.by_rail: dict[int, list[tuple[int, PairReading]]] = defaultdict(list)
        self.controls_of_turn: dict[int, list[PairReading]] = defaultdict(list)
        self._kinds = kinds
        self._best: dict[int, dict[tuple[Pair, int], float]] = defaultdict(dict)
        self._top_rates: dict[int, float] = {}
        self._turn = 0
        self.add(readings)

    def add(self, readings: Iterable[PairReading]) -> None:
        self._top_rates.clear()
        for reading in readings:
            if self.taken and self.taken[-1].role != reading.role != "control":
                self._turn += 1
            self.taken.append(reading)
            self.by_rail[reading.rail].append((self._turn, reading))
            best, key = self._best[self.kind_of(reading.rail)], (reading.pair, reading.rail)
            best[key] = max(reading.rate, best.get(key, 0))
            if reading.role == "control":
                self.controls_of_turn[self._turn].append(reading)

    def kind_of(self, rail: int) -> int:
        return self._kinds[rail] if self._kinds else 0

    def dead_pairs(self) -> set[Pair]:
        """Returns the pairs whose last try on some rail moved nothing."""
        last = {(reading.pair, reading.rail): reading.rate for reading in self.taken}
        return {pair for (pair, _), rate in last.items() if not rate}

    def top_rate(self, rail: int) -> float:
        if (kind := self.kind_of(rail)) not in self._top_rates:
            self._top_rates[kind] = top_rate(self._best[kind].values())
        return self._top_rates[kind]

    def control_rates(self, rail: int) -> list[float]:
        """Returns the best control of each turn, on rails like this one."""
        kind = self.kind_of(rail)
        turns = self.controls_of_turn.values()
        best = (max((r.rate for r in turn if self.kind_of(r.rail) == kind), default=0) for turn in turns)
        return list(filter(None, best))

    def healthy_rate(self, rail: int) -> float:
        """Returns the rate that pairs are held to: the top rate, unless many controls fell short of it."""
        top, controls = self.top_rate(rail), self.control_rates(rail)
        return min(top, healthy_rate(controls)) if len(controls) >= MIN_CONTROLS else top
