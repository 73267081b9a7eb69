"""Splits a run into steps at each optimizer update, and passes each step's facts to a listener."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from preflight.invariants.facts import Call, Resume, Step, Update
from preflight.invariants.rank_states import RankState
from preflight.invariants.record.calls import Calls, CallWatcher
from preflight.invariants.record.checkpoints import CheckpointWatcher
from preflight.invariants.record.forwards import ForwardWatcher, Passes
from preflight.invariants.record.graph import shows_saved_tensors
from preflight.invariants.record.guard import Guard, compiled_code_ran
from preflight.invariants.record.hand_written import HandWrittenDetector
from preflight.invariants.record.inventory import Inventory, gradients_of, parameters_of
from preflight.invariants.record.loaders import LoaderWatcher
from preflight.invariants.record.optimizers import OptimizerRegistry
from preflight.invariants.record.replicas import declared_data_parallel, rank_state
from preflight.invariants.record.schedules import ScheduleWatcher
from preflight.invariants.record.sites import call_site
from preflight.invariants.record.summaries import Summaries, digest, sketches
from preflight.invariants.record.tracker import OptimizerTracker, carried, is_zero
from preflight.invariants.record.updates import (
    FullUpdateRecord,
    Snapshot,
    StepContext,
    UpdateRecord,
    entries_with,
)
from preflight.invariants.sampling import StepSampler

# Ranks compare their state a step or two after they notice that their weights differ.
_RECENT_STEPS = 4


class Listener(Protocol):
    def see(self, step: Step) -> None:
        """Takes a step's facts. On an accelerator they may come one update late, to avoid a wait."""

    def broke(self, error: str) -> None:
        """Hears that recording raised an error and has ended."""

    def before_update(self, number: int) -> None:
        """Runs before each update. It may raise `SystemExit`, and so may `after_update`."""

    def after_update(self, number: int, turn: Literal["opens", "skipped"] | None, closes_step: bool) -> None:
        """Runs after each update. `turn` is None for the second and later optimizers of a step."""


@dataclass(slots=True)
class _PendingStep:
    step: Step
    passes: Passes
    calls: Calls
    update: UpdateRecord | None = None
    full: FullUpdateRecord | None = None
    # The gradients as the previous update left them, and when they were next looked at.
    late: tuple[Summaries, Summaries] | None = None


class Recorder:
    def __init__(self, listener: Listener, sampler: StepSampler, *, deep: bool = False) -> None:
        self._listener, self._sampler = listener, sampler
        self.guard = Guard(listener.broke)
        self._inventory = Inventory()
        self._optimizers = OptimizerRegistry(self._inventory)
        self._forwards = ForwardWatcher(self._inventory, self.guard, self._between_updates, deep=deep)
        self._calls = CallWatcher(
            self.guard, self._forwards, self._optimizers.trackers, self._between_updates, self._after_backward
        )
        self._checkpoints = CheckpointWatcher(self._inventory, self.guard)
        self._resume: Resume | None = None
        # None once one of torch's optimizers has stepped.
        self._by_hand: HandWrittenDetector | None = HandWrittenDetector(self._inventory)
        self._closing = False
        self._loaders = LoaderWatcher(self.guard)
        self._schedules = ScheduleWatcher(
            self._inventory, self.guard, self._optimizers.trackers, self._calls.add
        )
        self._pending: deque[_PendingStep] = deque()
        # The outermost optimizer whose step is running.
        self._stepping: OptimizerTracker | None = None
        self._depth = self._evaluations = 0
        self._site: str | None = None
        self._update: UpdateRecord | None = None
        self._full: FullUpdateRecord | None = None
        self._snapshot: Snapshot | None = None
        self._last_snapshot: Snapshot | None = None
        self._gradient_norms: deque[tuple[int, float]] = deque(maxlen=_RECENT_STEPS)
        self._left_by_update: Summaries | None = None
        self._late: tuple[Summaries, Summaries] | None = None
        self._latest: _PendingStep | None = None
        self._used: set[int] = set()
        # The number of the latest step whose facts are in, and a sketch of the weights after it.
        self.weights: tuple[int, bytes] = (0, b"")

    def install(self) -> None:
        guard = self.guard
        self._forwards.install()
        self._calls.install()
        self._loaders.install()
        self._checkpoints.install()
        # A compiled optimizer's step breaks its graph anyway.
        before, after = map(guard.graph_breaking_hook, (self._before_step, self._after_step))
        guard.undo.enter_context(register_optimizer_step_pre_hook(before))
        guard.undo.enter_context(register_optimizer_step_post_hook(after))
        guard.patch(torch.amp.GradScaler, "step", self._before_scaler, self._after_scaler)
        guard.patch_imports()

    def close(self, with_rest: bool) -> None:
        """Removes the hooks. With `with_rest`, it also passes on what followed the last update."""
        self.guard.hook(self._emit_remainder if with_rest else self.flush)()
        self.guard.close()

    def _emit_remainder(self) -> None:
        self._closing = True
        self._between_updates()
        self._schedules.poll()
        self._end_step(Step(self._optimizers.number + 1))
        self.flush()

    def gaps(self) -> Iterator[str]:
        """Yields a message for each thing that could not be observed."""
        missed = "calls, autocast, functional dropout and detaching were not observed"
        if hidden := ", ".join(sorted(self._forwards.hidden)):
            yield f"torch.compile or TorchScript hid the layers inside {hidden}: their dtypes, {missed}"
        elif compiled_code_ran():
            yield f"Code compiled by torch.compile ran, so the layers' {missed}"
        if self._forwards.replayer.obstacle:
            yield f"--deep could not check where information flows: {self._forwards.replayer.obstacle}"
        if not shows_saved_tensors():
            yield f"torch {torch.__version__} is too old to show a loss's terms and labels to the checks"
        if self.guard.saw_cuda_graph:
            yield "A CUDA graph was captured: the passes and steps that it replays were not observed"

    def _after_backward(self, leaves: list[torch.Tensor]) -> None:
        """Prepares for an update that is written by hand, which no hook will announce."""
        if replay := self._forwards.replayer.kept:
            # A classifier has one label for each row.
            labelled = {
                x.total for call in self._calls.current.calls for x in call.labels() if not x.per_token
            }
            replay.batch_sizes = self._loaders.batch_sizes() | labelled
        if not self._by_hand or (self._stepping and not self._by_hand.optimizer):
            return
        if optimizer := self._by_hand.after_backward(leaves):
            self._stepping, self._site = self._optimizers.tracker_of(optimizer), call_site()
            self._read_before_update(optimizer)

    def _between_updates(self) -> None:
        """Runs before a forward pass, a backward pass or `zero_grad`."""
        by_hand, update = self._by_hand and self._by_hand.optimizer, self._update
        if by_hand and update and sketches(update.tracker.parameters()).data() != update.before.data():
            self._after_step(by_hand, (), {})
        if self._left_by_update and self._latest and self._latest.update:
            gradients = gradients_of(self._latest.update.tracker.parameters())
            self._late, self._left_by_update = (self._left_by_update, sketches(gradients)), None

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._by_hand:
            if self._by_hand.optimizer:
                self._optimizers.forget(self._by_hand.optimizer)
            self._by_hand = None
        if self._stepping and _is_nested():
            self._depth += 1
            return None
        self._stepping, self._depth, self._evaluations = None, 0, 0
        tracker = self._optimizers.tracker_of(optimizer)
        self._listener.before_update(self._optimizers.next_number(tracker))
        self._stepping, self._site = tracker, call_site()
        self._update = self._full = None
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched(optimizer, kwargs["closure"])}
        if len(args) == 2 and callable(args[1]) and not isinstance(args[1], torch.nn.Module):
            return (args[0], self._watched(optimizer, args[1])), kwargs
        self._read_before_update(optimizer)
        return None

    def _watched(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a closure, since the gradients of the update exist only once it has run."""
        evaluated = self.guard.hook(self._evaluated)

        def watched(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            evaluated(optimizer)
            return loss

        return watched

    def _evaluated(self, optimizer: Optimizer) -> None:
        self._evaluations += 1
        if self._update is None:
            self._read_before_update(optimizer)

    def _read_before_update(self, optimizer: Optimizer) -> UpdateRecord:
        passes, tracker = self._forwards.current, self._stepping or self._optimizers.tracker_of(optimizer)
        self._schedules.poll_unless_watched()
        if isinstance(getattr(optimizer, "grad_scale", None), torch.Tensor):
            # A loss scaler has left this to a fused optimizer.
            self._calls.add(Call("unscale", self._site))
        self._update = UpdateRecord(
            tracker, optimizer, self._site, full=passes.full, in_backward=self._forwards.paused > 0
        )
        self._resume = self._resume or self._checkpoints.finish(optimizer, self._forwards.live_models)
        self._update.shared = self._optimizers.shared_with_others(tracker)
        # A generator runs before the critic's update, and has its backward pass and update after it.
        same_step = self._optimizers.next_number(tracker) == self._optimizers.number
        self._used = self._used | passes.used if same_step and passes.backwards else passes.used
        if passes.full:
            seen = StepContext(
                cut=passes.cut,
                used=self._used,
                reached=self._calls.current.reached,
                ever_stepped=self._optimizers.ever_stepped(),
                not_recomputed=passes.recomputation.never_recomputed(),
                live_models=self._forwards.live_models,
                previous=self._snapshot,
                first=self._optimizers.next_number(tracker) <= 1,
            )
            self._full = FullUpdateRecord(self._update, optimizer, self._inventory, seen)
            self._optimizers.note_masters(tracker, self._full.mastered)
            self._calls.current.gradient.before_use()
        return self._update

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._depth or not self._stepping:
            self._depth = max(0, self._depth - 1)
            return
        update = self._update or self._read_before_update(optimizer)
        full, self._stepping, self._update, self._full = self._full, None, None, None
        # A scaler's first steps overflow, and must not use up the warm-up. Asking waits for the device.
        if self._sampler.is_due(self._optimizers.next_number(update.tracker)) and update.overflowed():
            return
        update.facts.evaluations = self._evaluations
        update.complete(optimizer)
        if full:
            full.complete()
        opens, closes = self._optimizers.count(update.tracker)
        number = self._optimizers.number
        names = tuple(dict.fromkeys(c.name for c in self._calls.current.calls if c.name != "all_reduce"))
        self._sampler.notice(
            (update.tracker.label, update.with_gradient, names), self._forwards.current.novel
        )
        next_is_full = self._sampler.is_full(number, closes)
        self._latest = self._end_step(Step(number, resume=self._resume), update, full, next_is_full)
        self._resume = None
        self._snapshot = self._left_by_update = None
        if next_is_full:
            self._snapshot = full.after if full else Snapshot(entries_with(self._inventory, update.tracker))
            self._left_by_update = sketches(gradients_of(parameters_of(optimizer)))
        self.flush(keep=0 if update.after.ready() else 1)
        if not self._closing:
            self._listener.after_update(number, "opens" if opens else None, closes)

    def _before_scaler(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, object]:
        optimizer = args[1] if len(args) > 1 else kwargs["optimizer"]
        return optimizer if args[0].is_enabled() else None, self._latest

    def _after_scaler(self, token: tuple[Any, object], result: object) -> None:
        """Records a skipped step if no optimizer updated inside the scaler's step."""
        optimizer, latest = token
        if optimizer is not None and self._latest is latest:
            tracker = self._optimizers.tracker_of(_innermost(optimizer))
            # An overflow that is never cleared makes the scaler skip every step from then on.
            kept = tuple(
                tracker.names[index] for index in carried(tracker.uncleared, tracker.gradient_samples)
            )
            tracker.updated(gradients_of(tracker.parameters()))
            skipped = Update(tracker.label, call_site(), skipped=True, carried=kept)
            self._end_step(
                Step(self._optimizers.number + 1, skipped), next_is_full=self._forwards.current.full
            )
            self.flush()
            self._listener.after_update(self._optimizers.number, "skipped", False)

    def _end_step(
        self,
        step: Step,
        update: UpdateRecord | None = None,
        full: FullUpdateRecord | None = None,
        next_is_full: bool = False,
    ) -> _PendingStep:
        pending = _PendingStep(step, self._forwards.current, self._calls.current, update, full, self._late)
        step.loaders = self._loaders.drain()
        step.mid_epoch = bool(step.loaders) or self._loaders.mid_epoch()
        step.idle_schedules = self._schedules.idle()
        for recorded in pending.passes.passes:
            recorded.facts.optimizers = self._optimizers.holders(recorded.facts.name, recorded.module())
        self._forwards.begin_step(next_is_full, first=self._optimizers.number <= 1)
        self._calls.current, self._late = Calls(), None
        self._pending.append(pending)
        return pending

    def flush(self, keep: int = 0) -> None:
        while len(self._pending) > keep:
            pending = self._pending.popleft()
            step = pending.step
            step.calls = pending.calls.finish()
            step.forwards = [recorded.finish() for recorded in pending.passes.passes]
            if pending.update:
                self._finish_update(pending, pending.update)
            if pending.full:
                self._finish_full_step(pending, pending.full)
            losses = [call.value for call in step.called("backward") if call.value is not None]
            self._sampler.notice_loss(max(losses, default=0), in_full_step=bool(pending.full))
            self._listener.see(step)

    def _finish_update(self, pending: _PendingStep, record: UpdateRecord) -> None:
        number = pending.step.number
        update = pending.step.update = record.finish()
        update.rescaled_late = bool(pending.late and _rescaled(*pending.late))
        if update.replaced and self._last_snapshot:
            update.merged = self._last_snapshot.frozen_weights_changed(self._inventory.entries())
        if number > self.weights[0]:
            self.weights = (number, record.after.data())
            if update.gradient_norm is not None:
                self._gradient_norms.append((number, update.gradient_norm))

    def _finish_full_step(self, pending: _PendingStep, full: FullUpdateRecord) -> None:
        step, check = pending.step, pending.passes.recomputation
        step.parameters, step.buffers = full.finish(), full.buffers()
        step.gradient_path, step.collectives = (
            pending.calls.gradient.finish(),
            tuple(pending.passes.collectives),
        )
        if check.mismatch:
            module, what = check.mismatch
            step.recomputed = (self._inventory.name_of(module) or type(module).__name__, what)
        elif check.compared:
            step.recomputed = ("", "")
        check.release()
        self._last_snapshot = full.after

    def rank_state(self, rank: int) -> RankState:
        """Returns this rank's state after the update that has just ended."""
        self.flush()
        pending = self._latest
        assert pending and pending.update
        passes = pending.passes.passes
        called = {id(each.module()) for each in passes if each.facts.with_grad} | pending.passes.used
        step, raw = pending.step, pending.calls.raw_gradients
        entries = entries_with(self._inventory, pending.update.tracker)
        gradients = dict(zip(raw[0], raw[1].rows(), strict=True)) if raw else {}
        state = rank_state(rank, entries, pending.update, called, gradients)
        state.data_parallel = state.data_parallel or declared_data_parallel(self._inventory.models())
        state.batch = (batch := step.batch()) and digest(batch.encode())
        state.clips = bool(step.called("clip"))
        losses = [call.value for call in step.called("backward") if call.value]
        state.values = {buffer.name: buffer.sample for buffer in step.buffers}
        state.values |= {"the loss": digest(repr(losses).encode())} if losses else {}
        state.drops = any(forward.dropout for forward in step.forwards if forward.with_grad)
        state.communicates = any(name.endswith("forward pass") for name in step.collectives or ())
        state.loss_terms, state.gradient_path = step.loss_terms(), step.gradient_path
        state.gradient_norms = tuple(self._gradient_norms)
        return state


def _rescaled(left: Summaries, found: Summaries) -> bool:
    return left.data() != found.data() and any(
        old != new and old and not is_zero(new) for old, new in zip(left.rows(), found.rows(), strict=False)
    )


def _innermost(optimizer: Any) -> Optimizer:
    """Unwraps the optimizers of Accelerate and Lightning, whose own steps call no hooks."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    found: Optimizer = optimizer
    return found


def _is_nested() -> bool:
    """Says whether one optimizer's step is running inside another's. A step that raised never ends."""
    frame: FrameType | None = sys._getframe()
    steps = 0
    while frame:
        steps += frame.f_code.co_name == "wrapper" and frame.f_globals["__name__"] == Optimizer.__module__
        frame = frame.f_back
    return steps > 1
