"""Turns facts into observations that mean the same for a wider, deeper model with another seed."""

from collections import defaultdict
from collections.abc import Iterator

from preflight.invariants.facts import (
    Forward,
    Layer,
    Parameter,
    Step,
    Update,
    generalised,
    model_of,
    parent_of,
)
from preflight.invariants.rank_states import RankStates
from preflight.invariants.relations import general, migration
from preflight.invariants.relations.observation import (
    AFTER_THE_FIRST,
    EPOCH_PARTS,
    EVALUATION,
    MICRO_STEP,
    STAGES,
    TRAINING,
    Condition,
    Observation,
    Value,
    is_routed,
)

_WARM_UP_STEPS = 3
_TIMES = ("0 times", "once", "several times")
_ARITHMETIC = frozenset({"add", "mul", "div"})


class Observer:
    """Remembers just enough of earlier steps to say what has changed."""

    def __init__(self) -> None:
        self._previous: dict[str, tuple[tuple[float, ...], str | None]] = {}
        self._first_batches: dict[str, str] = {}
        self._resumed = self._after_skip = self._has_scheduler = self._has_loader = False
        # The names of each optimizer's parameters, and the latest update if it could move any.
        self._stepped: dict[str, set[str]] = {}
        self._last_updater: str | None = None
        self._general = general.GeneralObserver()

    def of_step(self, step: Step, *, only_news: bool = False) -> Iterator[Observation]:
        """With `only_news`, it may leave out what templates already observed in the previous full step."""
        when = TRAINING if step.number == 1 else AFTER_THE_FIRST
        for forward in step.forwards:
            if forward.layers is not None:
                yield from _of_pass(forward, when) if forward.with_grad else _of_evaluation(forward, step)
        if not (update := step.update) or update.skipped:
            self._after_skip = True
            return
        # A fused optimizer makes its state even in a step that it skips.
        restored = step.called("load_optimizer") or (update.had_state and not self._after_skip)
        self._resumed |= step.number == 1 and bool(restored)
        subject = f"step {update.optimizer}"
        for name, value, condition in (
            *_of_calls(step, update, when),
            *self._of_changes(step, update),
        ):
            yield Observation(subject, name, value, condition, update.optimizer, update.site)
        self._after_skip = False
        if step.parameters is not None:
            self._stepped[update.optimizer] = {p.name for p in step.parameters if p.stepped}
            yield from _of_parameters(step, update, when)
            yield from self._general.of_step(step, update, resumed=self._resumed, only_news=only_news)
            if self._last_updater in self._stepped:
                yield from _of_models(step.parameters, self._stepped[self._last_updater], update, when)
        self._last_updater = update.optimizer if any(update.rates) else None

    def _of_changes(self, step: Step, update: Update) -> Iterator[tuple[str, Value, Condition]]:
        batch, previous = step.batch(), self._previous.get(update.optimizer)
        self._previous[update.optimizer] = (update.rates, batch)
        new_epoch = bool(step.loaders) and step.loaders[-1].began
        # Micro-batches may straddle the end of an epoch, and so differ without any shuffling.
        if new_epoch and batch and step.loaders[-1].length != 1 and len(step.called("backward")) == 1:
            if (first := self._first_batches.get(update.optimizer)) and previous and batch != previous[1]:
                yield "reshuffles", first != batch, TRAINING
            self._first_batches[update.optimizer] = batch
        self._has_loader |= bool(step.loaders)
        if previous is None:
            return
        if step.loaders and (shuffles := step.loaders[-1].shuffles) is not None:
            yield "shuffles", shuffles, TRAINING
        if self._has_loader:
            yield "draws a batch", bool(step.loaders), TRAINING
        if not update.merged:
            yield "keeps its state", update.had_state, TRAINING
        if batch and previous[1]:
            yield "batch changes", batch != previous[1], TRAINING
        # A resumed run is at another point of its schedule, and a skipped step upsets the count.
        if not self._resumed and not self._after_skip:
            yield from self._of_schedule(step, update, previous[0], new_epoch)

    def _of_schedule(
        self, step: Step, update: Update, previous: tuple[float, ...], new_epoch: bool
    ) -> Iterator[tuple[str, Value, Condition]]:
        when = (EPOCH_PARTS[new_epoch], STAGES[step.number > _WARM_UP_STEPS])
        times = sum(call.value or 0 for call in step.called("scheduler") if call.target == update.optimizer)
        self._has_scheduler |= bool(times or step.idle_schedules)
        if self._has_scheduler and len(self._previous) == 1:
            # Accelerate steps a scheduler once for each rank.
            times = 1 if times == step.world_size else times
            yield "scheduler steps", _TIMES[min(int(times), 2)], when
        moved = [old != new for old, new in zip(previous, update.rates, strict=False) if old or new]
        # A longer run has its milestones further apart.
        if update.rates and not (new_epoch and self._has_scheduler):
            yield "rate changes", any(moved), when
        if any(moved) and len(moved) > 1:
            yield "every group's rate changes", all(moved), when


def _of_calls(step: Step, update: Update, when: Condition) -> Iterator[tuple[str, Value, Condition]]:
    names = tuple([call.name for call in step.calls])
    yield from general.order_of(names, when)
    if "backward" in names:
        yield "clips", "clip" in names, when
        if norms := [call.value for call in step.called("clip") if call.value is not None]:
            yield "clip finds gradients", any(norms), when
    if step.parameters is not None:
        yield from _of_full_step(step, update, when)


def _of_full_step(step: Step, update: Update, when: Condition) -> Iterator[tuple[str, Value, Condition]]:
    backwards = step.called("backward")
    if update.changed_state is not None:
        yield "changes its state", update.changed_state, when
    layers = step.layers()
    # Under torch.compile no functions are seen, and then neither are all the layers.
    in_view = any(layer.functions for layer in layers) and not any(f.compiled for f in step.forwards)
    if in_view:
        names = [_subject_of(layer).removeprefix("module ") for layer in layers]
        yield "layers", frozenset(map(migration.renamer(names), names)), when
    if in_view and backwards and backwards[0].operations is not None:
        yield "loss operations", frozenset(backwards[0].operations) - _ARITHMETIC, when
    for call in backwards[1:2] if update.evaluations < 2 else ():
        if call.accumulates is not None:
            yield "accumulates", call.accumulates, MICRO_STEP
        if in_view and call.operations is not None:
            yield "scales the loss", not {"mul", "div"}.isdisjoint(call.operations), MICRO_STEP


def _subject_of(layer: Layer | Forward) -> str:
    return f"module {generalised(layer.name)} ({layer.kind})"


def _of_evaluation(forward: Forward, step: Step) -> Iterator[Observation]:
    # Before the first step, a pass without gradients is likely a trial call.
    if step.number > 1 and not forward.trained_on:
        subject, in_eval_mode = _subject_of(forward), forward.mode != "train"
        if any(layer.modal for layer in forward.layers or ()):
            yield Observation(subject, "eval mode", in_eval_mode, EVALUATION, forward.name, forward.site)


def _of_pass(forward: Forward, when: Condition) -> Iterator[Observation]:
    children = defaultdict(list)
    for layer in forward.layers or ():
        children[parent_of(layer.name)].append(layer.name.rpartition(".")[2])
    for layer in forward.layers or ():
        named = [child for child in children[layer.name] if not any(map(str.isdigit, child))]
        values: dict[str, Value | None] = {
            "train mode": layer.training if layer.modal else None,
            "drops": layer.drops if layer.modal and layer.training else None,
            "under autocast": not layer.full_precision if layer.autocast or layer.full_precision else None,
            "output dtype": layer.dtype,
            "output takes gradients": layer.requires_grad,
            "functions": frozenset(layer.functions) if layer.functions and layer.requires_grad else None,
            "order": ", ".join(named) if len(named) > 1 and layer.dtype else None,
        }
        subject = _subject_of(layer)
        for name, value in values.items():
            if value is not None:
                yield Observation(subject, name, value, when, layer.name, forward.site)
    given, output = forward.input, forward.output
    ends: dict[str, Value | None] = {
        "input dtype": forward.input_dtype,
        "input has both signs": given.least < 0 < given.most if given else None,
        "input magnitude": (max(-given.least, given.most) or None) if given else None,
        "output is probabilities": output.probabilities if output else None,
    }
    for name, end in ends.items():
        if end is not None:
            yield Observation(_subject_of(forward), name, end, when, forward.name, forward.site)


def _of_parameters(step: Step, update: Update, when: Condition) -> Iterator[Observation]:
    routed = is_routed(p.name for p in step.parameters or ())
    for p in step.parameters or ():
        learning = p.stepped and p.trainable
        # With several optimizers, each speaks for its own: a GAN freezes one side while it trains the other.
        ours = p.stepped or not p.held
        values: dict[str, Value | None] = {
            "trainable": p.trainable if ours and p.live else None,
            "in an optimizer": p.held if p.trainable and p.live else None,
            "its optimizer steps": not p.idle if p.held and p.trainable and step.number > 1 else None,
            "runs": p.used or p.reached if learning and not routed else None,
            "gets a gradient": p.reached
            if (learning or p.mastered) and (p.used or p.not_recomputed)
            else None,
            "has a rate": bool(p.rate) if learning and any(update.rates) else None,
            "changed by the update": p.changed_by_update if p.due else None,
            "dtype": p.dtype if p.live else None,
            "tied": p.tied if p.live else None,
        }
        subject = f"parameter {generalised(p.name)}"
        for name, value in values.items():
            if value is not None:
                yield Observation(subject, name, value, when, p.name, update.site)


def _of_models(
    parameters: list[Parameter], moved: set[str], update: Update, when: Condition
) -> Iterator[Observation]:
    """Observes what followed the update that `moved` some parameters, such as a clamp or an average.

    By model, since a slow average may round to no change in some of its parameters.
    """
    changed: defaultdict[str, bool] = defaultdict(bool)
    for p in parameters:
        if p.changed_outside is not None and (p.name in moved or not p.held):
            changed[model_of(p.name)] |= p.changed_outside
    for model, value in changed.items():
        yield Observation(f"model {model}", "changed between updates", value, when, model, update.site)


def of_ranks(states: RankStates) -> Iterator[Observation]:
    yield from general.of_ranks(states)
    shares = states.shares
    if all(state.batch for state in shares):
        yield Observation("ranks", "batch differs by rank", len({s.batch for s in shares}) > 1, TRAINING, "")
    if all(state.random_state for state in shares):
        differs = len({state.random_state for state in shares}) > 1
        yield Observation("ranks", "random state differs by rank", differs, TRAINING, "")
    for name, copy in shares[0].parameters.items():
        # A wrapper's word is checked without a reference, and holds for any number of ranks.
        if copy.group is None and all(name in state.parameters for state in shares):
            same = len({state.parameters[name].after for state in shares}) == 1
            yield Observation(f"parameter {generalised(name)}", "same on all ranks", same, TRAINING, name)
