"""Checks that the gradient of a step is the mean over all its micro-batches and ranks."""

import math
from collections.abc import Sequence

from preflight.invariants.facts import LossTerm, Step, gradient_factor
from preflight.invariants.invariant import Invariant, Problem, Streaks
from preflight.invariants.rank_states import RankStates
from preflight.model.finding import Status
from preflight.model.topic import TopicSettings

# Tokens whose weights differ by less than this factor make no difference that matters.
_UNEVEN = 1.2
# Label smoothing takes up to this share of the weight away from the labels.
_SMOOTHING = 0.25


def _close(value: float, target: float) -> bool:
    return math.isclose(value, target, rel_tol=0.02)


class GradientScale(Invariant):
    """Accumulated gradients equal those of one large batch.

    If each micro-batch averages over its own tokens, and the averages are averaged, a token in a short
    micro-batch weighs more than one in a long micro-batch. If the loss is not divided by the number of
    micro-batches, is divided twice, or is summed across ranks, the gradients are too large or too small, so
    clipping and the learning rate no longer mean what they did.

    Fix: sum the loss over tokens, and divide once by the number of tokens in the whole step.
    """

    id = "training.gradient_scale"
    needs_full_step = True
    holds = "Micro-batches were weighted evenly"
    needs = "No step was seen to add up the same mean loss over several micro-batches or ranks"
    follows = ("training.zero_grad",)

    def __init__(self, settings: TopicSettings | None = None) -> None:
        super().__init__(settings)
        self._streaks = Streaks()
        self._uneven_steps: list[int] = []
        self._site: str | None = None

    def see(self, step: Step) -> None:
        if not step.update or step.update.skipped or not (terms := step.loss_terms()):
            return
        self._site = step.called("backward")[0].site
        if len(terms) > 1:
            self.checked = True
            self._check_evenness(terms, step.number)
        if step.world_size == 1 and (factor := gradient_factor([step.gradient_path])):
            self._check_total(terms, sum(term.weight for term in terms) * factor, step.number)

    def compare(self, states: RankStates) -> None:
        shares, ranks = states.shares, len(states.shares)
        terms, factor = shares[0].loss_terms, gradient_factor([state.gradient_path for state in shares])
        if not factor or not terms or any(len(state.loss_terms) != len(terms) for state in shares):
            return
        # Ranks that share a batch split the work on it, and rightly add up their parts.
        if len({state.batch for state in shares}) < ranks:
            return
        self.checked = True
        weight = sum(term.weight for state in shares for term in state.loss_terms) / ranks
        # The sum shows in what was done to the gradients, or in a mean that is as large as a sum.
        summed = _close(factor, ranks) and 1 - _SMOOTHING <= weight <= 1.02
        if summed or (terms[0].averaged and len(terms) == 1 and _close(weight * factor, ranks)):
            message = (
                f"The gradients are summed across {ranks} ranks where a mean was meant, so they are {ranks} "
                "times too large"
            )
            self._report(
                "ranks", message, "Divide by the world size, or reduce with ReduceOp.AVG", states.number
            )
        elif terms[0].averaged and _close(weight * factor, 1 / ranks) and len(terms) != ranks:
            message = (
                f"The gradients are divided by the world size twice, so they are {ranks} times too small"
            )
            self._report("ranks", message, "Leave the division to DDP or to the all-reduce", states.number)
        else:
            self._streaks.since("ranks", False, states.number)
            self._check_total(terms, weight * factor, states.number)

    def _check_evenness(self, terms: Sequence[LossTerm], number: int) -> None:
        labelled = [
            (term.weight, term.labels.counted) for term in terms if term.labels and term.labels.counted
        ]
        # A last, smaller batch of samples is no fault.
        if len(labelled) < 2 or not any(x.labels and (x.labels.per_token or x.labels.ignored) for x in terms):
            return
        weights, counts = zip(*labelled, strict=True)
        rows_differ = len({x.labels.total for x in terms if x.labels and not x.labels.per_token}) > 1
        if not _close(min(weights), max(weights)) or max(counts) < _UNEVEN * min(counts) or rows_differ:
            return
        self._uneven_steps = [*self._uneven_steps[:1], number]
        if len(self._uneven_steps) > 1:
            message = (
                f"Gradient accumulation takes a mean of means: micro-batches of {min(counts):,} to "
                f"{max(counts):,} tokens are each averaged and weighted alike, so some tokens count "
                f"{max(counts) / min(counts):.1f} times as much as others"
            )
            fix = 'Use reduction="sum", and divide by the number of tokens in all micro-batches of the step'
            self._warn("uneven", message, fix, self._uneven_steps[0])

    def _check_total(self, terms: Sequence[LossTerm], total: float, number: int) -> None:
        count = len(terms)
        if count < 2:
            return
        means = all(term.averaged or _close(term.weight, 1) for term in terms)
        # Other inner factors, such as the half of a squared error, are part of the loss itself.
        divided_inside = all(_close(term.inner_factor, 1 / count) for term in terms)
        if means and not divided_inside and 1 - _SMOOTHING <= total / count <= 1.02:
            message = (
                f"The losses of {count} accumulated micro-batches are not divided by their number, so the "
                f"gradients are {count} times too large"
            )
            self._report("total", message, f"Divide each loss by {count} before backward()", number)
        elif _close(total, 1 / count):
            message = (
                f"The loss is divided by the number of accumulated micro-batches ({count}) twice, so the "
                f"gradients are {count} times too small"
            )
            fix = "Divide only once. Accelerate, DeepSpeed and Lightning divide the loss themselves"
            self._report("total", message, fix, number)
        else:
            self._streaks.since("total", False, number)

    def _report(self, subject: str, message: str, fix: str, number: int) -> None:
        if first := self._streaks.since(subject, True, number):
            self._warn(subject, message, fix, first)

    def _warn(self, subject: str, message: str, fix: str, step: int) -> None:
        self.found(
            Problem(
                message=message,
                fix=fix,
                status=Status.WARN,
                step=step,
                site=self._site,
                suppressible=(subject,),
            )
        )
