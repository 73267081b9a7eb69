"""Defines the base class of invariants, which see each step's facts and keep the problem that they find."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import ClassVar

from preflight.invariants.facts import RunEnd, Step
from preflight.invariants.rank_states import RankStates
from preflight.model.finding import Finding, Status
from preflight.model.topic import Topic, TopicSettings


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A finding before it is joined with those of other invariants and ranks."""

    message: str
    fix: str
    step: int
    status: Status = Status.FAIL
    site: str | None = None
    # It may have come from another rank, through the gradients.
    spreads: bool = False
    # Set where people also do this on purpose: a reference run that did it to these subjects suppresses it.
    suppressible: tuple[str, ...] = ()
    # Empty for the rank that found it.
    ranks: tuple[int, ...] = ()


class Invariant(Topic):
    # The message of a pass, and why there may have been nothing to judge.
    holds: str
    needs: str = "No step showed what it needs"
    # The ids whose problems bring this one about.
    follows: ClassVar[tuple[str, ...]] = ()
    # Its problem has many possible causes, so what differs from a reference is reported with it.
    is_symptom: ClassVar[bool] = False
    # Only full steps record what it judges, so it is not shown the others.
    needs_full_step: ClassVar[bool] = False

    def __init__(self, settings: TopicSettings | None = None) -> None:
        super().__init__(settings)
        self.problem: Problem | None = None
        self.checked = False
        # The subjects that a reference suppresses, and those that came up in this run.
        self.suppressed: frozenset[str] = frozenset()
        self.flagged: set[str] = set()

    def see(self, step: Step) -> None:
        """Checks one of this rank's steps."""

    def compare(self, states: RankStates) -> None:
        """Compares the ranks' states at one step. Only rank 0 calls it."""

    def finish(self, ending: RunEnd) -> None:
        """Checks what only the end of the run can show."""

    def found(self, problem: Problem) -> None:
        """Keeps the first problem, or else the first failure."""
        if problem.suppressible and self.suppressed.issuperset(problem.suppressible):
            return
        self.flagged.update(problem.suppressible)
        if self.problem is None or (self.problem.status, problem.status) == (Status.WARN, Status.FAIL):
            self.problem = problem

    def withdraw(self) -> None:
        """Takes back a warning that later steps have shown to be unfounded."""
        if self.problem and self.problem.status is Status.WARN:
            self.problem = None

    def clean_finding(self) -> Finding:
        return self.passed(self.holds) if self.checked else self.skip(self.needs)


class Streaks:
    """Counts how often in a row something was seen, so that one odd step raises no alarm."""

    def __init__(self, length: int = 2) -> None:
        self._length = length
        self._runs: dict[Hashable, tuple[int, int]] = {}

    def since(self, key: Hashable, seen: object, step: int) -> int | None:
        """Returns the step at which the streak began, or None while the streak is too short."""
        if not seen:
            self._runs.pop(key, None)
            return None
        first, length = self._runs.get(key, (step, 0))
        self._runs[key] = (first, length + 1)
        return first if length + 1 >= self._length else None


def listed(names: Iterable[str], limit: int = 3) -> str:
    """Joins names as `a`, `a and b`, or `a, b, c and 4 more`."""
    unique = list(dict.fromkeys(names))
    shown = unique if len(unique) <= limit + 1 else [*unique[:limit], f"{len(unique) - limit:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
