"""Defines what is recorded of a run. Invariants see nothing else, so a trace is judged like a live run.

These are the trace format: add fields with defaults, and rename none.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

Mode = Literal["train", "eval", "mixed"]
EndReason = Literal["finished", "stopped", "crashed"]
# In place of an argument that took many values.
MANY_VALUES = "many values"
FlowSource = Literal["other rows", "later positions", "padding", "earlier documents"]


@lru_cache(maxsize=65536)
def generalised(name: str) -> str:
    """Replaces layer numbers with `*`: `blocks.3.fc1.weight` becomes `blocks.*.fc*.weight`."""
    model, dot, path = name.partition(".")
    return model + dot + re.sub(r"\d+", "*", path)


def model_of(name: str) -> str:
    return name.partition(".")[0]


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


@dataclass(slots=True)
class Labels:
    """The labels of a classification loss."""

    total: int
    # Those that are not ignored or masked.
    counted: int
    classes: int = 0
    # Those that equal `ignore_index`.
    ignored: int = 0
    # How clearly the inputs differ by class, in standard deviations. About 0 for labels that are unrelated.
    association: float | None = None
    # Whether there is one for each input token. The rest is only set if so.
    per_token: bool = False
    # How far ahead of an output's position its label stands in the input.
    # None if the labels are not the input.
    offset: int | None = None
    # How many counted labels lie inside padding. None if the batch has no padding.
    padding: int | None = None
    padding_token: int | None = None
    # Whether most rows begin with tokens that do not count.
    prompt_masked: bool | None = None
    # Whether all rows end with one label, such as an end-of-text token.
    same_last_label: bool | None = None


@dataclass(slots=True)
class LossTerm:
    """A reduction that is part of a loss."""

    operation: str
    # Its factor in the loss. For labels it is the sum of their weights, so that a mean over them has 1.
    weight: float
    # Whether the operation itself takes a mean.
    averaged: bool = False
    labels: Labels | None = None
    # Whether all counted labels have the same weight.
    uniform: bool = True
    # A constant that every element was multiplied by just before it, as in `(losses / 4).mean()`.
    inner_factor: float = 1


@dataclass(slots=True)
class Call:
    """A call that steers training: `zero_grad`, `backward`, `clip`, `scheduler` and so on."""

    name: str
    # The script's file and line, as `train.py:12`.
    site: str | None = None
    # The optimizer that it acts on.
    target: str | None = None
    # The loss of a `backward`, the norm that a `clip` found, or how often a `scheduler` was stepped.
    value: float | None = None
    # Of a `backward`: an activation that feeds a loss which applies its own, as `softmax>cross_entropy`.
    squashed: str | None = None
    # Of a `backward` in a full step: the operations between the models' outputs and the loss.
    operations: tuple[str, ...] | None = None
    # Of a `backward` in a full step: whether it adds to gradients that are already there.
    accumulates: bool | None = None
    # In a full step: the scalar arguments of a `clip`, or of the operations that make up a `backward`'s loss.
    arguments: dict[str, str] | None = None
    # Of a `backward` in a full step: the terms of the loss, and the shapes of a prediction that it
    # broadcasts.
    terms: tuple[LossTerm, ...] = ()
    broadcast: str | None = None
    # The labels that the model was given, where a fused loss does not show them in its terms.
    given_labels: Labels | None = None

    def labels(self) -> list[Labels]:
        return list(filter(None, (self.given_labels, *(term.labels for term in self.terms))))

    def main_term(self) -> LossTerm | None:
        """Returns the loss's only term over labels, or else its only term."""
        terms = [term for term in self.terms if term.labels] or self.terms
        return terms[0] if len(terms) == 1 and terms[0].uniform else None

    def is_a_distance(self) -> bool:
        """Says whether the loss cannot be negative. A critic's can, and may start anywhere around zero."""
        if not (term := self.main_term()) or term.operation != "mean":
            return term is not None
        used = set(self.operations or ()) - {"sub", "mul", "div", "sum", "mean"}
        return bool(used) and used <= {"pow", "abs", "mse_loss", "smooth_l1_loss", "huber_loss"}

    def mean_loss(self) -> float | None:
        """Returns the loss for each label or element, whatever it was scaled by."""
        term = self.main_term()
        if not term or term.weight <= 0 or self.value is None or not (term.labels or term.averaged):
            return None
        return self.value / term.weight


@dataclass(slots=True)
class Values:
    """The range of a floating-point tensor."""

    least: float
    most: float
    # Whether it sums to one along its last or second dimension.
    probabilities: bool = False


@dataclass(slots=True)
class Layer:
    """One module in a traced forward pass."""

    name: str
    kind: str
    training: bool
    # Of its first output tensor.
    dtype: str | None = None
    requires_grad: bool | None = None
    # Whether it has floating-point inputs, and none of them takes a gradient.
    constant_input: bool = False
    # Whether it acts differently in eval mode.
    modal: bool = False
    # The torch functions that its own code called, in order of first use. None where they were not seen.
    functions: list[str] | None = None
    drops: bool = False
    # Its matrix products and convolutions that take a gradient, by whether autocast applied to them.
    autocast: list[str] = field(default_factory=list)
    full_precision: list[str] = field(default_factory=list)
    # Its scalar attributes, and the scalar arguments of its calls, such as `dropout.p`.
    options: dict[str, str] | None = None
    arguments: dict[str, str] | None = None
    # How often its own code called each torch function, with or without gradients.
    calls: dict[str, int] | None = None
    # Of its first output tensor: the shape, and the median of the absolute values that are not zero.
    shape: tuple[int, ...] | None = None
    magnitude: float | None = None
    # The first position that it merges with another by rounding, and the dtype that does that.
    collapsed_positions: tuple[int, str] | None = None


@dataclass(slots=True)
class Flow:
    """What `--deep` saw when it changed a part of the batch."""

    source: FlowSource
    # How far the other outputs moved, as a share of their size, and the first layer in which they did.
    moved: float = 0
    layer: str | None = None
    # Whether the batch itself shows that they must not move.
    forbidden: bool = False


@dataclass(slots=True)
class Forward:
    """A call of a module from outside any other."""

    name: str
    kind: str
    mode: Mode
    with_grad: bool
    site: str | None = None
    # Without gradients, one stands for all of the step's calls like it.
    repeated: bool = False
    # The optimizers that hold any of its parameters.
    optimizers: tuple[str, ...] = ()
    # A fingerprint of the inputs that take no gradient.
    batch: str | None = None
    # It belongs to no model, as a loss does. Its labels may rightly stay the same.
    weightless: bool = False
    # Whether an input is less than half of a tensor that it was sliced from.
    sliced: bool = False
    # The layer in which dropout was active, when a call like this one was last traced.
    dropout: str | None = None
    # Whether that layer is a part of the module that was put in train mode by itself.
    dropout_chosen: bool = False
    compiled: bool = False
    # Of a pass with dropout and without gradients: the share of its rows that the step went on to train on.
    trained_on: float | None = None
    flows: tuple[Flow, ...] = ()
    # The rest is only set when the call was traced.
    layers: list[Layer] | None = None
    input_dtype: str | None = None
    input_shape: tuple[int, ...] | None = None
    input: Values | None = None
    output: Values | None = None


@dataclass(slots=True)
class Parameter:
    """One parameter in a full step."""

    name: str
    trainable: bool
    dtype: str
    shape: tuple[int, ...] = ()
    tied: bool = False
    # Whether the optimizer of this step holds it, and whether any does.
    stepped: bool = False
    held: bool = False
    # None of those that hold it has ever been stepped.
    idle: bool = False
    # Whether it belongs to a model that has been run, and whether its module ran with gradients on.
    live: bool = False
    used: bool = False
    # Whether the loss depends on it, and whether a `detach` lies downstream of it.
    reached: bool = False
    cut: bool = False
    rate: float | None = None
    # Whether the rate and the gradient are large enough for the update to show.
    due: bool = False
    changed_by_update: bool = False
    # Between the previous update and this one.
    changed_outside: bool | None = None
    # Whether an optimizer holds a master copy of it, as under ZeRO or mixed precision.
    mastered: bool = False
    # It ran under reentrant checkpointing, and the backward pass never came back to it.
    not_recomputed: bool = False
    # The index of its group in `Update.groups`.
    group: int | None = None
    # The median of its absolute values, and the norm of its gradient.
    magnitude: float | None = None
    gradient_norm: float | None = None
    all_zero: bool = False


@dataclass(slots=True)
class Buffer:
    """One buffer in a full step."""

    name: str
    dtype: str
    # A fingerprint of some of its values, and the median of their absolute values.
    sample: str
    magnitude: float | None = None


@dataclass(slots=True)
class GradientPath:
    """Some elements of one parameter's gradient in a full step."""

    # The sum of what this rank's backward passes computed, and what was there before clipping or the update.
    computed: tuple[float, ...]
    applied: tuple[float, ...]


def gradient_factor(paths: Sequence[GradientPath | None]) -> float | None:
    """Returns what the mean of the ranks' gradients was multiplied by. None if that is not what happened."""
    known = [path for path in paths if path]
    if not known or len(known) < len(paths) or len({len(path.computed) for path in known}) > 1:
        return None
    mean = [sum(values) / len(known) for values in zip(*(path.computed for path in known), strict=True)]
    applied = known[0].applied
    if not 0 < (square := sum(x * x for x in mean)) < math.inf or len(applied) != len(mean):
        return None
    factor = sum(x * y for x, y in zip(mean, applied, strict=True)) / square
    # bfloat16 rounds by 0.4% at each addition.
    fits = math.dist([factor * x for x in mean], applied) < 0.05 * math.hypot(*applied)
    return factor if fits else None


@dataclass(slots=True)
class Resume:
    """What the checkpoints that were loaded before the first step held, and what the run took of it."""

    file: str | None = None
    site: str | None = None
    # Whether weights that are trained came from them.
    took_weights: bool = False
    # Each saved weight that reached no model, with a parameter of its shape that was not loaded.
    dropped: tuple[tuple[str, str], ...] = ()
    # The step count of a saved optimizer state that fits this optimizer; 0 if it does not count steps.
    saved_steps: int | None = None
    took_optimizer: bool = False
    # How far the saved scheduler had come, and where the run's own stands.
    saved_schedule: int | None = None
    schedule: int | None = None
    # Whether the script read a counter of steps or epochs, and the keys about progress that it never read.
    took_counter: bool = False
    unread: tuple[str, ...] = ()


@dataclass(slots=True)
class Update:
    """An optimizer's step."""

    optimizer: str
    site: str | None = None
    rates: tuple[float, ...] = ()
    # A loss scaler found an overflow, and left the weights alone.
    skipped: bool = False
    # How often the optimizer called its closure.
    evaluations: int = 0
    has_gradients: bool = True
    had_state: bool = False
    # Parameters whose gradients were not cleared since the last update.
    carried: tuple[str, ...] = ()
    non_finite_gradients: tuple[str, ...] = ()
    non_finite_weights: tuple[str, ...] = ()
    # Parameters that lost what they had learned since the last update, and what they hold instead.
    replaced: dict[str, str] = field(default_factory=dict)
    # The rest is only set in full steps.
    changed_state: bool | None = None
    # The gradients were changed after the previous update had used them.
    rescaled_late: bool = False
    # By dtype, the share of weights with a gradient that the update left as they were.
    unmoved: dict[str, float] = field(default_factory=dict)
    # The optimizer may keep what rounding loses, as Kahan summation does.
    compensates: bool = False
    # The scalar options of each parameter group.
    groups: tuple[dict[str, str], ...] = ()
    # The median change of a weight that has a gradient, as a multiple of its learning rate.
    size: float | None = None
    # Set in full steps, and in every step of a small model.
    gradient_norm: float | None = None
    # Frozen weights changed together with those that were `replaced`, as when adapters are merged.
    merged: bool = False
    # A checksum of torch's random state on the CPU. Not set in an optimizer's first update.
    random_state: int | None = None


@dataclass(slots=True)
class Schedule:
    """A learning-rate scheduler that has not been stepped yet."""

    kind: str
    optimizer: str
    # The number of steps that it was built for, if it says.
    length: int | None = None


@dataclass(slots=True)
class Loader:
    """A DataLoader that gave batches during the step."""

    dataset: str
    # In the order in which loaders were first used.
    number: int = 0
    site: str | None = None
    length: int | None = None
    # Whether a pass over it began, and how many have run to their end.
    began: bool = False
    passes: int = 0
    # None for a sampler that is not one of torch's.
    shuffles: bool | None = None
    workers: int = 0
    # What its workers have in common that should differ, once that is known; "" for nothing.
    shared_randomness: str | None = None
    batch_size: int | None = None
    # How many batches the current pass has given, and the sizes of the first tensor of the pass's first
    # batch.
    position: int = 0
    first_shape: tuple[int, ...] | None = None
    # The epoch that a `DistributedSampler` had when the current pass began.
    sampler_epoch: int | None = None


@dataclass(slots=True)
class Step:
    """Everything since the previous update, up to and including this one.

    Optimizers that take turns have a `Step` each, with one number. What follows the last has no `update`.
    """

    number: int
    update: Update | None = None
    world_size: int = 1
    calls: list[Call] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)
    loaders: list[Loader] = field(default_factory=list)
    # Whether a loop over a loader is under way.
    mid_epoch: bool = False
    idle_schedules: list[Schedule] = field(default_factory=list)
    # Only set in full steps.
    parameters: list[Parameter] | None = None
    buffers: tuple[Buffer, ...] = ()
    gradient_path: GradientPath | None = None
    # The collectives that Python code called, each once, such as `all_reduce(sum) in the forward pass`.
    collectives: tuple[str, ...] | None = None
    # A layer that activation checkpointing recomputed differently, and in what; ("", "") if all were
    # the same.
    recomputed: tuple[str, str] | None = None
    # Only set in the first step.
    resume: Resume | None = None

    def batch(self) -> str | None:
        """Returns a fingerprint of everything that the step trained on."""
        fed = [forward for forward in self.forwards if forward.with_grad and forward.batch]
        return None if all(f.weightless for f in fed) else "".join(f.batch or "" for f in fed)

    def is_light(self) -> bool:
        """Says whether it has only what every step records: no parameters, traced pass or terms of a loss."""
        traced = [forward for forward in self.forwards if forward.layers is not None or forward.flows]
        return self.parameters is None and not traced and self.update is not None and not self.update.skipped

    def called(self, name: str) -> list[Call]:
        return [call for call in self.calls if call.name == name]

    def loss_terms(self) -> tuple[LossTerm, ...]:
        """Returns the main term of each micro-batch. Empty unless one line computed them all alike."""
        backwards = self.called("backward")
        terms = [term for call in backwards if (term := call.main_term())]
        alike = len({call.site for call in backwards}) == len({term.operation for term in terms}) == 1
        closure = self.update and self.update.evaluations > 1
        discarded = any(call.accumulates is False for call in backwards[1:])
        return tuple(terms) if alike and len(terms) == len(backwards) and not (closure or discarded) else ()

    def head(self) -> str | None:
        """Names the last layer that ran, which tells apart tasks that take turns."""
        return next((generalised(layer.name) for layer in reversed(self.layers())), None)

    def layers(self) -> list[Layer]:
        """Returns the layers of the traced forward passes that took gradients."""
        return [layer for f in self.forwards if f.with_grad for layer in f.layers or ()]


@dataclass(slots=True)
class RunEnd:
    """How the run ended."""

    how: EndReason
    # What could not be observed, and why.
    gaps: tuple[str, ...] = ()
    error: str | None = None
