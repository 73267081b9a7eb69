"""Shows one rank's facts to the invariants, and to the miner when learning."""

from dataclasses import dataclass, field, replace

from preflight.invariants.facts import RunEnd, Step
from preflight.invariants.invariant import Invariant, Problem
from preflight.invariants.rank_states import RankStates
from preflight.invariants.registry import INVARIANTS
from preflight.invariants.relations import storing
from preflight.invariants.relations.checking import Checker
from preflight.invariants.relations.mining import Miner, Reference
from preflight.invariants.relations.observation import Observation
from preflight.invariants.relations.observing import Observer, of_ranks
from preflight.invariants.relations.topics import Magnitudes
from preflight.model.config import Config
from preflight.model.finding import Finding, Status


@dataclass
class RankResult:
    """What one rank has found."""

    rank: int
    host: str
    steps: int
    problems: dict[str, Problem] = field(default_factory=dict)
    # For each id, what to say if no rank has a problem with it.
    clear: list[Finding] = field(default_factory=list)
    ending: RunEnd = field(default_factory=lambda: RunEnd("stopped"))
    # When learning: this rank's invariants, as they are stored.
    learned: str | None = None


class Judge:
    def __init__(self, config: Config, reference: Reference | None = None, *, learning: bool = False) -> None:
        self._invariants = {topic.id: config.make(topic) for topic in INVARIANTS if config.enables(topic.id)}
        for id, subjects in reference.accepted.items() if reference else ():
            if id in self._invariants:
                self._invariants[id].suppressed = frozenset(subjects)
        self._watching = [each for each in self._invariants.values() if type(each).see is not Invariant.see]
        self._watching_all = [each for each in self._watching if not each.needs_full_step]
        self._checker = Checker(reference) if reference else None
        self._miner = Miner() if learning else None
        self._observer = Observer()
        self._finished = False
        self.steps = 0

    def see(self, step: Step) -> None:
        if step.update and not step.update.skipped:
            self.steps = step.number
        for invariant in self._watching_all if step.is_light() else self._watching:
            invariant.see(step)
        if self._checker or self._miner:
            only_news = self._checker is not None and self._checker.all_held
            self._relate(list(self._observer.of_step(step, only_news=only_news)), step.number)

    def compare(self, states: RankStates) -> None:
        for invariant in self._invariants.values():
            invariant.compare(states)
        if self._checker or self._miner:
            self._relate(list(of_ranks(states)), states.number)

    def _relate(self, observations: list[Observation], number: int) -> None:
        if self._checker:
            self._checker.check(observations, number)
        if self._miner:
            self._miner.add(observations, number)

    def problems(self) -> dict[str, Problem]:
        """Returns the problems by id.

        Where a built-in invariant and the reference both found one, the first gives the message and the
        second the status.
        """
        found = {id: each.problem for id, each in self._invariants.items() if each.problem}
        for id, learned in self._checker.problems() if self._checker else ():
            # A magnitude is off in the first step. Its cause may take a second step to confirm.
            too_early = id == Magnitudes.id and learned.step >= self.steps and not self._finished
            if id not in self._invariants or too_early:
                continue
            known = found.setdefault(id, learned)
            if (known.status, learned.status) == (Status.WARN, Status.FAIL):
                found[id] = replace(known, status=Status.FAIL) if known.suppressible else learned
        return found

    def finish(self, ending: RunEnd, rank: int, host: str) -> RankResult:
        self._finished = True
        for invariant in self._invariants.values():
            invariant.finish(ending)
            invariant.checked |= bool(self._checker and invariant.id in self._checker.checked)
        if self._checker and self.steps and not self._checker.subjects:
            gap = "None of the learned invariants is about this script's models or optimizers"
            ending = replace(ending, gaps=(*ending.gaps, gap))
        clear = [invariant.clean_finding() for invariant in self._invariants.values()]
        result = RankResult(rank, host, self.steps, self.problems(), clear, ending)
        if self._miner:
            accepted = {id: sorted(each.flagged) for id, each in self._invariants.items() if each.flagged}
            result.learned = storing.dumps(Reference(self._miner.relations(), accepted, steps=self.steps))
        return result
