"""Observes whatever the run recorded through templates, so that a new kind of bug needs no new property.

A value that may depend on the size of the model or of the batch is observed under a condition that names that
size. It is then checked only in runs of the same size, and the rest carries over to any size.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import permutations
from operator import attrgetter

from preflight.invariants.facts import (
    MANY_VALUES,
    Labels,
    Layer,
    Parameter,
    Step,
    Update,
    generalised,
    gradient_factor,
)
from preflight.invariants.rank_states import RankStates
from preflight.invariants.relations.observation import TRAINING, Condition, Observation, Value, is_routed
from preflight.model.text import count

# Numbers under these names mean the same in a model of any size.
_SIZE_FREE = frozenset(
    {"p", "dropout", "dropout_p", "eps", "momentum", "dim", "label_smoothing", "negative_slope"}
    | {"exponent", "betas", "nesterov", "dampening"}
)
# These depend on the data, or on the kernels that suit a size.
_NEVER_SIZE_FREE = re.compile(r"_mask$|^attention\.history$|^(transpose|permute)\.")
_NUMERIC = re.compile(r"[-(\d]")
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_ORDERED_CALLS = ("backward", "all_reduce", "unscale", "clip")
# What is observed of a layer or a parameter after the first step follows from these.
_OF_A_LAYER = attrgetter("name", "kind", "options", "arguments", "shape", "calls")
_OF_A_PARAMETER = attrgetter("name", "shape", "stepped", "trainable", "used", "group")
_FIRST_STEPS = 3
_POOLED_STEPS = 4
# In standard deviations.
_UNRELATED, _RELATED = 2, 8
# A property, its value if it has one, and the condition.
Fact = tuple[str, Value | None, Condition]
Found = Iterator[Fact]


def _plain(text: str) -> Value:
    return {"True": True, "False": False}.get(text, text)


def _size_free(key: str, text: str) -> Value | None:
    """Returns what a value says at any size: the value itself, or just that it is a number."""
    if text == MANY_VALUES or _NEVER_SIZE_FREE.search(key):
        return None
    # A mask's diagonal may be the size of a window.
    if key.endswith(".diagonal") and text in ("-1", "0", "1"):
        return text
    is_size = _NUMERIC.match(text) and key.rpartition(".")[2] not in _SIZE_FREE
    return "a number" if is_size else _plain(text)


@lru_cache(maxsize=8192)
def _constant(prefix: str, key: str, text: str, exact: Condition) -> tuple[Fact, Fact]:
    name = f"constant: {prefix}{key}"
    return (name, _plain(text), exact), (name, _size_free(key, text), TRAINING)


@lru_cache(maxsize=16)
def order_of(calls: tuple[str, ...], when: Condition) -> list[tuple[str, Value, Condition]]:
    """Says which of two calls a step made last. A scheduler's step after an update begins the next step."""
    last = {name: index for index, name in enumerate(calls)}
    pairs = [*permutations(_ORDERED_CALLS, 2), ("scheduler", "backward")]
    return [(f"order: {a} before {b}", last[a] < last[b], when) for a, b in pairs if a in last and b in last]


def _about(subject: str, name: str, site: str | None, found: Iterable[Fact]) -> Iterator[Observation]:
    for prop, value, when in found:
        if value is not None and value != MANY_VALUES:
            yield Observation(subject, prop, value, when, name, site)


class GeneralObserver:
    def __init__(self) -> None:
        self._weights: int | None = None
        self._same_model: Condition = ()
        self._same_batch: Condition = ()
        self._same_ranks: Condition = ()
        # Whether this is the first step of a run that started afresh, where magnitudes can be compared.
        self._at_start = False
        self._routed = False
        self._associations: list[float] = []
        self._buffers: dict[str, str] = {}
        self._rates: dict[str, tuple[float, ...]] = {}
        # By optimizer, how the layers and parameters were set up in its latest full step.
        self._set_ups: dict[str, object] = {}

    def of_step(self, step: Step, update: Update, *, resumed: bool, only_news: bool) -> Iterator[Observation]:
        if step.parameters is None:
            return
        self._set_conditions(step, resumed)
        previous, self._set_ups[update.optimizer] = (
            self._set_ups.get(update.optimizer),
            self._set_up(step, update),
        )
        known = only_news and previous == self._set_ups[update.optimizer]
        for forward in step.forwards:
            for layer in forward.layers or () if forward.with_grad and not known else ():
                yield from self._of_layer(layer, forward.site)
            flows = ((f"constant: the output's dependence on {x.source}", x.moved) for x in forward.flows)
            found = ((name, "present" if moved else "absent", TRAINING) for name, moved in flows)
            yield from _about(f"module {generalised(forward.name)}", forward.name, forward.site, found)
        yield from () if known else self._of_parameters(step, update)
        yield from self._of_buffers(step, update)
        subject, backwards = f"step {update.optimizer}", step.called("backward")
        yield from _about(subject, update.optimizer, update.site, self._of_update(step, update, resumed))
        yield from _about(subject, update.optimizer, update.site, self._of_calls(step))
        yield from _about(subject, update.optimizer, update.site, self._of_batch(step))
        if backwards:
            name = f"The loss of {update.optimizer}"
            yield from _about(f"loss {update.optimizer}", name, backwards[0].site, self._of_loss(step))

    def _set_up(self, step: Step, update: Update) -> object:
        """Returns all that `_of_layer` and `_of_parameters` read, except the first step's magnitudes."""
        parameters = [
            (_OF_A_PARAMETER(p), p.gradient_norm is None, (p.gradient_norm or 0) > 0, _share(p, update))
            for p in step.parameters or ()
        ]
        layers = list(map(_OF_A_LAYER, step.layers()))
        return self._same_batch, layers, parameters, list(map(_options, update.groups))

    def _set_conditions(self, step: Step, resumed: bool) -> None:
        parameters = step.parameters or ()
        if self._weights is None:
            self._weights = sum(math.prod(parameter.shape) for parameter in parameters)
        shape = next((f.input_shape for f in step.forwards if f.with_grad and f.input_shape), ())
        self._same_ranks = (f"on {count(step.world_size, 'rank')}",)
        self._same_model = (f"{self._same_ranks[0]} with {self._weights} weights",)
        self._same_batch = (
            f"{self._same_model[0]} and inputs of {'x'.join(map(str, shape)) or 'any shape'}",
        )
        self._at_start = step.number == 1 and not resumed
        self._routed = is_routed(parameter.name for parameter in parameters)

    def _magnitude(self, what: str, value: float | None, slack: int, when: Condition) -> Found:
        if value and value > 0 and self._at_start:
            yield f"within {slack}x: {what}", value, when

    def _settings(self, values: Mapping[str, str] | None, exact: Condition, prefix: str = "") -> Found:
        for key, text in (values or {}).items():
            yield from _constant(prefix, key, text, exact)

    def _of_layer(self, layer: Layer, site: str | None) -> Iterator[Observation]:
        found = [
            *self._settings(layer.options, self._same_model),
            *self._settings(layer.arguments, self._same_batch),
            *self._magnitude("the magnitude of its output", layer.magnitude, 5, self._same_model),
            *self._magnitude("the magnitude of its output", layer.magnitude, 100, TRAINING),
        ]
        if layer.shape is not None and not self._routed:
            found.append(("constant: the shape of its output", str(layer.shape), self._same_batch))
        if layer.calls and not self._routed:
            each = (name + (f" {n} times" if n > 1 else "") for name, n in layer.calls.items())
            found.append(("calls: torch functions", frozenset(each), self._same_batch))
        yield from _by_size("module", layer.name, f" ({layer.kind})", site, found)

    def _of_parameters(self, step: Step, update: Update) -> Iterator[Observation]:
        for p in step.parameters or ():
            found: list[Fact] = []
            if (p.live or p.stepped) and math.prod(p.shape) >= 32:
                found += self._magnitude(
                    "the magnitude of its initial values", p.magnitude, 3, self._same_model
                )
                found += self._magnitude("the magnitude of its initial values", p.magnitude, 30, TRAINING)
            if p.stepped and p.trainable and p.used and not self._routed and p.gradient_norm is not None:
                found.append(("always: gets a gradient other than zero", p.gradient_norm > 0, TRAINING))
            if p.group is not None and p.group < len(update.groups):
                options = _options(update.groups[p.group])
                found += self._settings(options, self._same_model, "the optimizer's ")
                if "weight_decay" in options:
                    decays = "off" if options["weight_decay"] in ("0", "None") else "on"
                    found.append(("constant: weight decay", decays, TRAINING))
                found.append(
                    ("constant: its share of the largest learning rate", _share(p, update), self._same_model)
                )
            yield from _by_size("parameter", p.name, f" ({len(p.shape)}-D)", update.site, found)

    def _of_buffers(self, step: Step, update: Update) -> Iterator[Observation]:
        for buffer in step.buffers:
            found: list[Fact] = [("constant: dtype", buffer.dtype, TRAINING)]
            key = f"{update.optimizer} {buffer.name}"
            if key in self._buffers and not self._routed:
                found.append(
                    ("always: changes as the model trains", self._buffers[key] != buffer.sample, TRAINING)
                )
            elif key not in self._buffers and "running_" not in buffer.name:
                found += self._magnitude("the magnitude of its values", buffer.magnitude, 5, self._same_model)
            self._buffers[key] = buffer.sample
            yield from _by_size("buffer", buffer.name, "", update.site, found)

    def _of_update(self, step: Step, update: Update, resumed: bool) -> Found:
        previous, self._rates[update.optimizer] = self._rates.get(update.optimizer), update.rates
        task = _through_head(step)
        yield from self._magnitude(
            f"the norm of the gradients{task}", update.gradient_norm, 10, self._same_batch
        )
        if step.number > _FIRST_STEPS or resumed:
            return
        # During a warm-up the rate says little, but torch's schedulers keep the peak.
        peaks = [
            float(group["initial_lr"])
            for group in update.groups
            if _NUMERIC.match(group.get("initial_lr", ""))
        ]
        if peak := max(peaks or (update.rates if previous == update.rates else ()), default=None):
            yield "within 8x: the learning rate", peak, self._same_model
            yield "within 100x: the learning rate", peak, TRAINING
        if update.size:
            what = f"the update{task} as a multiple of the learning rate"
            yield f"within 10x: {what}", update.size, self._same_batch
        if previous and update.rates:
            yield "always: warms its learning rate up", max(update.rates) > max(previous), self._same_model

    def _of_calls(self, step: Step) -> Found:
        for call in step.called("clip")[:1]:
            yield from self._settings(call.arguments, self._same_model, "the gradient clipping's ")
            later = (each.name for each in step.calls[step.calls.index(call) :])
            yield "always: waits for its last micro-batch before it clips", "backward" not in later, TRAINING
        backwards = step.called("backward")
        if len(backwards) > 1 and backwards[1].accumulates is not None:
            what = f"clears the gradients of the first of its {len(backwards)} backward passes"
            yield f"always: {what}", not backwards[1].accumulates, self._same_model
        if step.collectives is not None and step.world_size > 1:
            # Scalars are reduced for the log, at whatever interval the script was given.
            large = frozenset(
                name for name in step.collectives if "of a scalar" not in name or "pass" in name
            )
            yield "calls: collectives", large, self._same_ranks

    def _of_batch(self, step: Step) -> Found:
        loader = step.loaders[-1] if step.loaders else None
        if loader and loader.batch_size and loader.first_shape and (loader.length or 2) > 1:
            whole = loader.batch_size in loader.first_shape[:2]
            yield "equal: the rows of a batch and its loader's batch_size", whole, TRAINING
        first = next((f for f in step.forwards if f.with_grad and f.input_shape), None)
        # Tokens and features come in sequences of any length. An image has one size.
        if first and first.input_shape and len(first.input_shape) > 3:
            yield "constant: the shape of an input sample", str(first.input_shape[1:]), self._same_model

    def _of_loss(self, step: Step) -> Found:
        call, first_value = step.called("backward")[0], f"its first value{_through_head(step)}"
        yield from self._settings(call.arguments, self._same_batch)
        for labels in call.labels()[:1]:
            yield from self._of_labels(labels)
            yield from self._of_association(labels)
            if labels.counted >= 16:
                yield from self._magnitude(first_value, call.mean_loss(), 5, self._same_model)
        if call.is_a_distance():
            yield from self._magnitude(first_value, call.mean_loss(), 100, TRAINING)
        if total := _total_weight(step):
            when = TRAINING if step.world_size == 1 else self._same_ranks
            yield "within 1.4x: the total weight of a step's micro-batches", total, when
        if len(call.terms) > 1 and all(term.weight for term in call.terms):
            shares = [f"{x.operation} {x.weight / call.terms[0].weight:.2g}" for x in call.terms]
            yield "constant: the weighting of its terms", " + ".join(shares), self._same_batch

    def _of_association(self, labels: Labels) -> Found:
        """Pools the first steps. Between the two thresholds nothing is said, so chance cannot cross both."""
        if labels.association is not None and len(self._associations) < _POOLED_STEPS:
            self._associations.append(labels.association)
            score = sum(self._associations) / math.sqrt(_POOLED_STEPS)
            if len(self._associations) == _POOLED_STEPS and not _UNRELATED <= score <= _RELATED:
                yield "depends on: the inputs", score > _RELATED, self._same_batch

    def _of_labels(self, labels: Labels) -> Found:
        if not labels.per_token:
            return
        offset = "none: they are not the input's tokens" if labels.offset is None else str(labels.offset)
        yield "constant: the labels' offset from the inputs", offset, TRAINING
        if labels.padding is not None:
            yield "constant: padding", "counted" if labels.padding else "ignored", TRAINING
        if labels.prompt_masked is not None:
            prompt = "masked" if labels.prompt_masked else "counted"
            yield "constant: the prompt at the start of each row's labels", prompt, TRAINING
        yield "always: counts an end-of-text token as each row's last label", labels.same_last_label, TRAINING


def _by_size(kind: str, name: str, suffix: str, site: str | None, found: list[Fact]) -> Iterator[Observation]:
    """At one size each layer is a subject of its own. At any size, layer numbers are left out."""
    own, shared = f"{kind} {name}{suffix}", f"{kind} {generalised(name)}{suffix}"
    for subject, at_any_size in ((own, False), (shared, True)):
        yield from _about(subject, name, site, [x for x in found if (x[2] == TRAINING) is at_any_size])


def _through_head(step: Step) -> str:
    """Qualifies a magnitude, since the seed may decide which task comes first."""
    return f" through {head}" if (head := step.head()) else ""


def _options(group: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in group.items() if key not in _RATES}


def _share(parameter: Parameter, update: Update) -> str | None:
    return f"{parameter.rate / max(update.rates):.2g}" if parameter.rate and len(update.rates) > 1 else None


def _total_weight(step: Step) -> float | None:
    """Returns what the step's mean loss was multiplied by on its way to the update, where that is known."""
    terms = step.loss_terms()
    if step.number > _FIRST_STEPS or not terms or not all(term.labels or term.averaged for term in terms):
        return None
    total = sum(term.weight for term in terms)
    if step.world_size == 1:
        factor = gradient_factor([step.gradient_path])
        # Any other factor comes from clipping by hand.
        if not factor or abs(factor * round(1 / factor) - 1) > 0.01:
            return None
        total *= factor
    # A summed loss grows with the batch, a loss scale is arbitrary, and a rank's share of the tokens varies.
    exact = all(term.averaged for term in terms) or step.world_size == 1
    return total if exact and 0 < total <= (64 * len(terms) if terms[0].averaged else 1.5) else None


def of_ranks(states: RankStates) -> Iterator[Observation]:
    values: defaultdict[str, list[str]] = defaultdict(list)
    for state in states.shares:
        for name, value in (state.values or {}).items():
            values[name].append(value)
    when = (f"on {count(len(states.shares), 'rank')}",)
    for name, found in values.items():
        if len(found) == len(states.shares):
            yield Observation(
                "ranks", f"same on all ranks: {generalised(name)}", len(set(found)) == 1, when, ""
            )
