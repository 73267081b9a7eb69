"""Records and judges one rank of a live run, and stops it together with the other ranks."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

from torch.distributed import DistError

from preflight.invariants import peers, verdict
from preflight.invariants.codec import decode, encode
from preflight.invariants.facts import EndReason, RunEnd, Step
from preflight.invariants.invariant import Problem
from preflight.invariants.judge import RankResult
from preflight.invariants.plan import VerifyPlan, log
from preflight.invariants.rank_states import RankState, RankStates
from preflight.invariants.record.recorder import Recorder
from preflight.invariants.sampling import StepSampler
from preflight.invariants.trace import TraceWriter
from preflight.model.report import Report
from preflight.system.host_identity import host_name

# A rank that crashed must not keep its traceback from the user.
_CRASH_TIMEOUT = 1.0
# A warning is logged once it has lasted this many steps, since a long run may never reach its report.
_LOG_WARNING_AFTER = 20
_NOT_COMPARED = "The ranks were not compared at every step: they fell out of step, or share no store"


class StopTraining(SystemExit):
    """Ends the script from inside an optimizer's step. `except Exception` does not catch it."""


class Session:
    def __init__(self, plan: VerifyPlan, on_stop: Callable[[int], None] = lambda code: None) -> None:
        self._on_stop = on_stop
        self._plan, self._judge = plan, plan.judge()
        self._sampler = StepSampler(plan.full_steps(), plan.every)
        self._recorder = Recorder(self, self._sampler, deep=plan.deep)
        self._process = os.getpid()
        self._position: tuple[int, int] | None = None
        self._peers: peers.Peers | None = None
        self._trace: TraceWriter | None = None
        self._gaps: list[str] = []
        self._problems: dict[str, Problem] = {}
        self._failed = False
        self._logged: set[str] = set()
        # Counts updates that opened a step or were skipped. It is the same on every rank and always advances.
        self._tick = 0
        self._agreed: dict[str, Any] = {"tick": 0, "number": 0, "again": 0, "replicated": False}
        self._parted_at: int | None = None
        self.report: Report | None = None

    def start(self) -> None:
        self._recorder.install()

    def _locate(self, join: bool) -> tuple[int, int]:
        """Returns the rank and world size. Call it after the first step, once the process group exists."""
        if self._position is None:
            self._position = rank, size = peers.rank_and_size()
            if self._plan.trace:
                with self._tracing():
                    self._trace = TraceWriter(self._plan.trace, rank, size, host_name())
            if size > 1 and join:
                self._peers = peers.join(rank, size)
                self._gaps += [] if self._peers else [_NOT_COMPARED]
        return self._position

    def _write(self, record: Step | RankStates | RunEnd) -> None:
        if self._trace:
            with self._tracing():
                self._trace.write(record)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """Stops writing the trace on an error such as a full disk. Checking goes on."""
        try:
            yield
        except OSError as error:
            self._trace = None
            log(f"cannot write {self._plan.trace}: {error.strerror}")

    def see(self, step: Step) -> None:
        step.world_size = self._locate(join=step.update is not None)[1]
        self._write(step)
        self._judge.see(step)

    def broke(self, error: str) -> None:
        log(f"observing broke, and the script goes on unchecked: {error.splitlines()[-1]}")

    def before_update(self, number: int) -> None:
        if self._plan.steps and number > self._plan.steps:
            self._stop()

    def after_update(self, number: int, turn: Literal["opens", "skipped"] | None, closes_step: bool) -> None:
        self._locate(join=True)
        self._review(number)
        if self._peers and self._peers.connected:
            try:
                stop = bool(turn) and self._synchronize(self._peers, number, compare=turn == "opens")
            except DistError:
                # The store has gone with the rank that served it.
                self._peers, stop = None, self._failed
        else:
            stop = self._failed
        if stop or (closes_step and number == self._plan.steps):
            self._stop()

    def _review(self, number: int) -> None:
        if (problems := self._judge.problems()) != self._problems:
            self._problems = problems
            self._failed = not self._plan.learn_to and verdict.stops(problems, self._plan.config)
        for id in problems.keys() - self._logged if self._position and not self._position[0] else ():
            if number > problems[id].step + _LOG_WARNING_AFTER and not self._plan.learn_to:
                self._logged.add(id)
                log(f"{id} at step {problems[id].step}: {problems[id].message}")

    def _synchronize(self, group: peers.Peers, number: int, compare: bool) -> bool:
        """Exchanges state with the other ranks when that is due, and says whether all ranks stop here."""
        self._tick += 1
        agreed = self._agreed
        due = compare and number > agreed["number"] and (self._sampler.is_due(number) or agreed["again"])
        called = group.last_request()
        if not due and not agreed["tick"] < called < self._tick:
            drifted = compare and agreed["replicated"] and not group.same_weights(*self._recorder.weights)
            if drifted:
                self._parted_at = self._parted_at or self._recorder.weights[0]
            if (self._failed or drifted) and called <= agreed["tick"]:
                group.request_exchange(max(self._tick, agreed["tick"] + 1))
            return False
        share = self._recorder.rank_state(self._locate(join=True)[0]) if compare else None
        self._review(number)
        note = {"tick": self._tick, "number": number, "failed": self._failed, "share": encode(share)}
        note["parted_at"], self._parted_at = self._parted_at, None
        if (answer := group.exchange(note, self._decide)) is None:
            self._gaps.append(_NOT_COMPARED)
            return self._failed
        self._agreed = answer
        return bool(answer["stop"])

    def _decide(self, notes: list[dict[str, Any]]) -> dict[str, Any]:
        numbers = {note["number"] for note in notes}
        shares = [decode(RankState, data) for note in notes if (data := json.loads(note["share"]))]
        in_step = len(numbers) == 1 and len(shares) == len(notes)
        if in_step:
            parted_at = min(filter(None, (note["parted_at"] for note in notes)), default=None)
            self._write(states := RankStates(max(numbers), shares, parted_at))
            self._judge.compare(states)
            self._review(max(numbers))
        weights = {tuple(copy.after for copy in share.parameters.values()) for share in shares}
        return {
            "tick": max(note["tick"] for note in notes),
            "number": max(numbers),
            "again": not in_step,
            "replicated": in_step and len(weights) == 1,
            "stop": self._failed or any(note["failed"] for note in notes),
        }

    def _stop(self) -> None:
        code = self.finish("stopped").exit_code
        self._on_stop(code)
        raise StopTraining(code)

    def finish(self, how: EndReason) -> Report:
        """Removes the hooks and returns the report, which rank 0 has published."""
        if self.report is None:
            self._recorder.close(with_rest=how != "stopped")
            rank, size = self._locate(join=False)
            ending = RunEnd(how, (*self._recorder.gaps(), *self._gaps), self._recorder.guard.error)
            self._write(ending)
            result = self._judge.finish(ending, rank, host_name())
            if os.getpid() != self._process:
                # A child that the script forked, and that ran on to the script's end.
                return replace(self._plan.report([result], size), exit_code=0)
            self.report = self._conclude(result, size)
        return self.report

    def _conclude(self, result: RankResult, size: int) -> Report:
        def deliver(results: list[str]) -> str:
            self.report = self._plan.deliver([decode(RankResult, json.loads(each)) for each in results], size)
            return encode(self.report)

        if self._peers:
            timeout = _CRASH_TIMEOUT if result.ending.how == "crashed" else peers.EXIT_TIMEOUT
            try:
                if conclusion := self._peers.finish(encode(result), deliver, timeout):
                    return decode(Report, json.loads(conclusion))
            except DistError:
                # The store has gone with the rank that served it.
                if self.report:
                    return self.report
        if result.rank == 0:
            return self._plan.deliver([result], size)
        report = self._plan.report([result], size)
        for finding in report.problems:
            log(f"rank {result.rank}: {finding.id} at step {finding.step}: {finding.message}")
        return report
