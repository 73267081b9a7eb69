"""Groups measurements of the same thing, so that 16,384 figures read as a minimum, median and maximum."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from statistics import median

from preflight.model.finding import Measurement
from preflight.model.hostlist import name_hosts, name_ranks, natural_order
from preflight.model.units import show
from preflight.reports.words import one_line

# A few subjects are usually different things, such as two sensors, and get a series each.
# Many are usually of one kind, such as a host's GPUs or rails, and share a series.
_MAX_SUBJECTS_APART = 3
_MAX_FOLDERS_APART = 16
_MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class Series:
    """A series holds the measurements of one thing, lowest first."""

    members: tuple[Measurement, ...]
    subject: str | None = None

    @property
    def id(self) -> str:
        return self.members[0].id

    @property
    def unit(self) -> str:
        return self.members[0].unit

    @property
    def heading(self) -> str:
        return one_line(f"{self.id} {self.subject or ''}")

    @property
    def label(self) -> str:
        """Returns a label such as `bus bandwidth, tp all_gather, 4 MiB`."""
        first, sizes = self.members[0], {member.message_bytes for member in self.members}
        size = sizes.pop() if len(sizes) == 1 else None
        parts = (first.name.replace("_", " "), traffic(first), size and show(size, "B"))
        return one_line(", ".join(part for part in parts if part))

    @cached_property
    def median(self) -> float:
        return median(member.value for member in self.members)

    @property
    def spread(self) -> tuple[str, str, str]:
        """Returns the minimum, median and maximum as text. A single figure is shown as the median."""
        middle = self.show(self.median)
        if len(self.members) == 1:
            return "", middle, ""
        return self.show(self.members[0].value), middle, self.show(self.members[-1].value)

    @property
    def is_speed(self) -> bool:
        return self.unit == "s" or self.unit.endswith("/s")

    @property
    def worst(self) -> Measurement:
        """Returns the slowest member, or for a quantity that is no speed, the furthest from the median."""
        low, high = self.members[0], self.members[-1]
        if self.is_speed:
            return high if self.unit == "s" else low
        return high if high.value - self.median > self.median - low.value else low

    def name_worst(self, max_characters: int = 60) -> str:
        if self.members[0].value == self.members[-1].value:
            return ""
        end = "" if self.is_speed else "min: " if self.worst is self.members[0] else "max: "
        return end + self.name(self.worst, max_characters)

    def name(self, member: Measurement, max_characters: int = 60) -> str:
        """Says where one of the figures was measured."""
        if is_pair(member):
            parts = [" - ".join(member.hosts)]
        else:
            parts = [name_hosts(member.hosts, max_characters)]
            if member.ranks and (not member.hosts or (len(member.hosts) == 1 and self._several_per_host)):
                parts.append(name_ranks(member.ranks, max_runs=2))
        return one_line(" ".join([*parts, "" if self.subject else member.subject or ""]))

    @cached_property
    def _several_per_host(self) -> bool:
        return len(set(map(attrgetter("hosts", "subject"), self.members))) < len(self.members)

    def outliers(self, blamed: Callable[[Measurement], bool]) -> list[Measurement]:
        """Returns the outliers, furthest first.

        An outlier is 10% worse than the median, and is either blamed or four robust standard deviations away.
        """
        sigma = _MAD_TO_SIGMA * median(abs(member.value - self.median) for member in self.members)
        behind = (member for member in self.members if self._shortfall(member) > 0.1 * abs(self.median))
        far = (member for member in behind if self._shortfall(member) > 4 * sigma or blamed(member))
        return sorted(far, key=self._shortfall, reverse=True)

    def _shortfall(self, member: Measurement) -> float:
        excess = member.value - self.median
        return excess if self.unit == "s" else -excess if self.is_speed else abs(excess)

    def show(self, value: float) -> str:
        return one_line(show(value, self.unit))


def is_pair(measurement: Measurement) -> bool:
    return len(measurement.hosts) == 2 and measurement.group is None


def is_curve(measurement: Measurement) -> bool:
    """Says whether the measurement is one point of a sweep over message sizes."""
    return measurement.name.endswith("_by_size") and (measurement.message_bytes or 0) > 0


def traffic(measurement: Measurement) -> str:
    """Returns words such as `tp all_gather`, leaving out a collective that the id already names."""
    collective = measurement.collective or ""
    named = collective in measurement.id or measurement.id == "network.pairs"
    return f"{measurement.group or ''} {'' if named else collective}".strip()


def series_of(measurements: Iterable[Measurement]) -> list[Series]:
    """Returns the series in the report's order, grouped by heading. Curves are left out."""
    alike = defaultdict(list)
    for m in measurements:
        if math.isfinite(m.value) and not is_curve(m):
            alike[m.id, m.name, m.unit, m.group, m.collective].append(m)
    by_id: defaultdict[str, defaultdict[str, list[Series]]] = defaultdict(lambda: defaultdict(list))
    for members in alike.values():
        for series in _by_subject(sorted(members, key=attrgetter("value"))):
            by_id[series.id][series.subject or ""].append(series)
    return [
        series
        for by_subject in by_id.values()
        for subject in sorted(by_subject, key=natural_order)
        for series in by_subject[subject]
    ]


def _by_subject(members: list[Measurement]) -> list[Series]:
    subjects = defaultdict(list)
    for member in members:
        subjects[member.subject].append(member)
    if len(subjects) > (_MAX_FOLDERS_APART if members[0].id.startswith("storage.") else _MAX_SUBJECTS_APART):
        return [Series(tuple(members))]
    return [Series(tuple(alike), subject) for subject, alike in subjects.items()]
