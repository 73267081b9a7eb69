"""Rank 0. It gathers the ranks, runs the surveys, judges the evidence and commits the verdict."""

import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

from preflight.checks.core import Cluster
from preflight.checks.core.evidence import Absence, Evidence, Gap, Interruption
from preflight.checks.host.history import start_reading
from preflight.config.catalog import gate_checks
from preflight.model.hostlist import name_hosts, name_ranks
from preflight.model.report import ExitCode, Report
from preflight.model.shared_names import tell_apart
from preflight.model.text import count
from preflight.reports.outputs import publish, unwritable, write_required
from preflight.runner import timeouts
from preflight.runner.control import exit_barrier
from preflight.runner.control.agent import Agent
from preflight.runner.control.dispatcher import Dispatcher, poll_pause
from preflight.runner.control.messages import JoinRequest, Outcome, encode
from preflight.runner.control.missing_ranks import hosts_of_missing_ranks
from preflight.runner.control.protocol import Channel, open_rendezvous
from preflight.runner.control.rendezvous import JoinTracker
from preflight.runner.control.store import Address, reach, serve
from preflight.runner.control.watchdog import TICK, Signals, StoreWatchdog
from preflight.runner.follow_up import follow_up
from preflight.runner.launch import restarts
from preflight.runner.launch.variables import LaunchInfo
from preflight.runner.plan import GatePlan
from preflight.runner.progress import Progress
from preflight.runner.result import GateResult, bad_input, no_verdict, outcome_of, with_times
from preflight.runner.stages import run_stages, surveys_of
from preflight.runner.worker.supervisor import Supervisor
from preflight.system.host_identity import host_name
from preflight.system.limits import describe, limits_note, with_limits
from preflight.system.store import StoreError
from preflight.system.timeouts import in_background, within
from preflight.verdict.assess import assess

# Judging and writing take time too, which comes out of the deadline.
_RANKS_JUDGED_PER_SECOND = 1500
# A run that reaches a long deadline is often on hosts so busy that the grace after it would not suffice.
_SHARE_OF_DEADLINE_KEPT = 0.01
# Above this, a report for every rank would cost the store the square of the job's size.
_MAX_RANKS_SHARING_MEASUREMENTS = 256


class Leader:
    def __init__(
        self, plan: GatePlan, launch: LaunchInfo, agent: Agent, supervisor: Supervisor, signals: Signals
    ) -> None:
        self._plan, self._endpoint, self._world_size = plan, launch.endpoint, launch.rank_info.world_size
        self._agent, self._supervisor, self._signals = agent, supervisor, signals
        self._evidence = Evidence(request=plan.request, world_size=self._world_size)
        self._progress = Progress(plan.began)
        self._store = StoreWatchdog(agent, plan.heartbeat_timeout(self._world_size))
        self._tracker: JoinTracker | None = None
        self._channel: Channel | None = None
        self._dispatcher: Dispatcher | None = None
        self._memo: dict[object, Any] | None = None
        # A verdict that needs no report: bad usage, or a no-go from before a restart.
        self._early_outcome: Outcome | None = None
        self._finished = threading.Event()

    def run(self) -> GateResult:
        in_background(self._warn_of_unwritable_reports)
        start_reading(self._plan.config)
        in_background(self._run_checks)
        interruption = None
        while interruption is None and not self._finished.wait(TICK):
            self._progress.refresh(self._waiting_for())
            interruption = self._interruption()
        if interruption:
            self._interrupt(interruption)
        self._progress.clear()
        self._agent.stop_work()
        closing = in_background(self._supervisor.close)
        try:
            return self._conclude()
        finally:
            closing.join()

    def _warn_of_unwritable_reports(self) -> None:
        for message in unwritable(self._plan.outputs):
            self._progress.note(message)

    def _run_checks(self) -> None:
        try:
            join_requests = self._gather_ranks()
            self._early_outcome = _bad_input_of(join_requests) or self._after_restart(join_requests)
            if self._early_outcome is None and self._dispatcher:
                self._evidence.durations["start-up"] = round(time.monotonic() - self._plan.began, 3)
                cluster = Cluster(self._evidence, self._plan.config, self._dispatcher)
                run_stages(cluster, gate_checks(self._plan.config), self._progress.starting)
                if self._evidence.interruption is None:
                    self._memo = cluster.memo
                    self._dispatcher.roll_call(self._plan.config.general.deadline)
        except StoreError as error:
            lost = _store_lost(f"The store failed: {error}")
            self._evidence.interruption = self._evidence.interruption or lost
        except Exception as error:
            note = limits_note(cause := describe(error))
            reason = f"{cause}. {note}" if note else f"the gate broke\n{traceback.format_exc()}"
            self._early_outcome = no_verdict(reason, self._plan)
        finally:
            self._finished.set()

    def _open_store(self) -> Address:
        endpoint = self._endpoint
        if endpoint.identity is not None:
            self._server = serve(endpoint)
            endpoint = replace(endpoint, hosts=("127.0.0.1",), port=self._server.port)
        self._agent.start(endpoint)
        return reach(endpoint)[0]

    def _gather_ranks(self) -> dict[int, JoinRequest]:
        plan, evidence, token = self._plan, self._evidence, uuid4().hex[:12]
        self._progress.starting("gathering the ranks")
        address = self._open_store()
        channel = self._channel = Channel(address, token)
        channel.open(host_name())
        tracker = self._tracker = JoinTracker(open_rendezvous(address), channel, token, self._world_size)
        began = time.monotonic()
        while tracker.missing and evidence.interruption is None:
            if (waited := time.monotonic() - began) > plan.join_timeout and 0 not in tracker.missing:
                break
            time.sleep(poll_pause(min(waited, 0.4), self._world_size))
            tracker.poll()
        evidence.members = tell_apart(tracker.members())
        if tracker.missing:
            self._record_missing_ranks(tracker, address)
        self._plan = replace(plan, earliest_deadline=tracker.earliest_deadline(plan.deadline))
        deadline = self._plan.earliest_deadline - max(
            self._world_size / _RANKS_JUDGED_PER_SECOND,
            _SHARE_OF_DEADLINE_KEPT * plan.config.general.deadline,
        )
        dispatcher = self._dispatcher = Dispatcher(channel, evidence, deadline)
        if evidence.interruption or time.monotonic() > deadline:
            dispatcher.stop("Not measured: the run ended before it began")
            evidence.interruption = evidence.interruption or self._out_of_time()
        in_background(lambda: self._watch(dispatcher))
        hosts = {member.host for member in evidence.members.values()}
        self._progress.note(f"checking {count(len(evidence.members), 'rank')} on {name_hosts(hosts, 50)}")
        return tracker.join_requests

    def _record_missing_ranks(self, tracker: JoinTracker, address: Address) -> None:
        hosts = hosts_of_missing_ranks(tracker.join_requests, self._world_size, address.port)
        self._evidence.absences += [
            Absence(
                rank=rank,
                kind="unanswered" if self._evidence.interruption else "never_joined",
                host=hosts.get(rank),
                seconds=self._plan.join_timeout,
            )
            for rank in sorted(tracker.missing)
        ]
        in_background(lambda: self._admit_latecomers(tracker))

    def _admit_latecomers(self, tracker: JoinTracker) -> None:
        with suppress(StoreError):
            while self._agent.outcome is None:
                tracker.admit()
                time.sleep(self._plan.heartbeat_interval(self._world_size))

    def _watch(self, dispatcher: Dispatcher) -> None:
        with suppress(StoreError):
            size = self._world_size
            dispatcher.watch_heartbeats(
                self._plan.heartbeat_interval(size), self._plan.heartbeat_timeout(size)
            )

    def _after_restart(self, join_requests: dict[int, JoinRequest]) -> Outcome | None:
        plan, attempts = self._plan, max((one.restarts for one in join_requests.values()), default=0)
        if not attempts:
            return None
        if earlier := restarts.earlier_no_go(join_requests.values()):
            self._progress.note("restarted on the same hosts after a no-go, which stands")
            return replace(earlier, has_report=False)
        self._plan = replace(plan, outputs=restarts.keeping_earlier_reports(plan.outputs, attempts))
        # After a no-go, the quick profile might leave out the very check that failed.
        if plan.config_after_restart and not any(
            one.outcome_before_restart for one in join_requests.values()
        ):
            self._progress.note("restarted after a go, so running the quick profile")
            self._plan = replace(self._plan, config=plan.config_after_restart())
        return None

    def _waiting_for(self) -> str:
        if self._dispatcher is None:
            return name_ranks(missing) if self._tracker and (missing := self._tracker.missing) else ""
        step = self._dispatcher.oldest_step()
        if step is None or time.monotonic() - step.began < 1:
            return ""
        return name_hosts({self._evidence.members[rank].host for rank in step.awaited}, 40)

    def _interruption(self) -> Interruption | None:
        if self._signals.name:
            return Interruption(cause="signal", reason=f"The run was stopped by {self._signals.name}")
        if self._agent.outcome:
            return Interruption(cause="signal", reason="The other ranks gave up waiting for rank 0")
        if lost := self._store.tick(must_be_up=True):
            return _store_lost(lost)
        deadline = (
            self._dispatcher.deadline if self._dispatcher else self._plan.deadline + timeouts.JOIN_GRACE
        )
        return self._out_of_time() if time.monotonic() > deadline else None

    def _out_of_time(self) -> Interruption:
        return Interruption(
            cause="deadline", reason=f"The deadline of {self._plan.config.general.deadline:g} s came"
        )

    def _interrupt(self, interruption: Interruption) -> None:
        dispatcher = self._dispatcher
        if step := dispatcher and dispatcher.oldest_step():
            interruption = replace(interruption, step=step.name, ranks=tuple(sorted(step.awaited)))
        self._evidence.interruption = interruption
        if dispatcher:
            dispatcher.stop(_not_measured(interruption))
            if interruption.cause != "store":
                within(
                    timeouts.LAST_ROLL_CALL + timeouts.ROLL_CALL_MARGIN,
                    lambda: dispatcher.roll_call(timeouts.LAST_ROLL_CALL),
                    (StoreError,),
                )
        self._finished.wait(timeouts.SURVEYS_UNWIND)

    def _conclude(self) -> GateResult:
        plan, interruption = self._plan, self._evidence.interruption
        report, outcome = self._judge()
        committed = (
            None
            if interruption and interruption.cause == "store"
            else exit_barrier.commit(self._channel, outcome, plan)
        )
        if committed is None:
            if not (interruption and interruption.cause == "store"):
                self._evidence.interruption = _store_lost("The store took no verdict")
                report, outcome = self._judge()
            self._publish(report, outcome)
            return GateResult(outcome, report)
        if committed != outcome:
            # Another rank gave up on this one first, and has written the reports.
            return GateResult(committed)
        in_background(lambda: self._announce(outcome, report))
        self._publish(report, outcome)
        return GateResult(outcome, report, self._release())

    def _judge(self) -> tuple[Report | None, Outcome]:
        if problem := self._plan.problem:
            return None, self._early_outcome or bad_input(problem)
        if self._early_outcome:
            return None, self._early_outcome
        # Before the verdict is committed, since there is no go without these files.
        report = write_required(self._report(), self._plan.outputs, self._write_timeout())
        return report, self._outcome_of(report)

    def _publish(self, report: Report | None, outcome: Outcome) -> None:
        if report:
            publish(report, self._plan.outputs.those(required=False), self._write_timeout())
            follow_up(report, self._evidence, self._plan)
        else:
            self._progress.note(outcome.brief)

    def _write_timeout(self) -> float:
        return self._plan.capped(timeouts.WRITE_REPORTS, timeouts.RELEASE_RESERVE)

    def _release(self) -> bool:
        if not (self._channel and self._dispatcher):
            return False
        others = [rank for rank in self._evidence.members if rank and self._dispatcher.is_alive(rank)]
        return exit_barrier.release(
            self._channel, others, self._plan.heartbeat_timeout(self._world_size), self._plan
        )

    def _report(self) -> Report:
        # A survey that was abandoned may still be writing.
        live, config = self._evidence, self._plan.config
        evidence = replace(
            live,
            absences=list(live.absences),
            results=live.results.copy(),
            gaps=live.gaps.copy(),
            durations=live.durations.copy(),
            mishaps=live.mishaps.copy(),
        )
        checks = gate_checks(config)
        if evidence.interruption:
            for survey in surveys_of(checks, config):
                if survey.name not in evidence.results:
                    evidence.gaps.setdefault(
                        survey.name, Gap("unmeasured", _not_measured(evidence.interruption))
                    )
        return with_times(assess(evidence, config, checks, self._plan.baseline, memo=self._memo), self._plan)

    def _outcome_of(self, report: Report) -> Outcome:
        evidence = self._evidence
        whole = len(evidence.members) == self._world_size and not evidence.absences
        lasting = whole and not evidence.interruption and report.exit_code == ExitCode.NO_GO
        return replace(
            outcome_of(report),
            everyone_present=whole
            and not (evidence.interruption and evidence.interruption.cause != "deadline"),
            has_report=self._plan.share_report,
            hosts_digest=restarts.digest_of(m.host for m in evidence.members.values()) if lasting else None,
        )

    def _announce(self, outcome: Outcome, report: Report | None) -> None:
        channel, dispatcher = self._channel, self._dispatcher
        if not (channel and dispatcher):
            return
        with suppress(StoreError):
            if report and outcome.has_report:
                small = self._world_size <= _MAX_RANKS_SHARING_MEASUREMENTS
                shared = replace(report, evidence=None, measurements=report.measurements if small else ())
                channel.share_report(encode(shared))
            dispatcher.announce(outcome)


def _store_lost(reason: str) -> Interruption:
    return Interruption(cause="store", reason=with_limits(reason))


def _not_measured(interruption: Interruption) -> str:
    return f"Not measured: {interruption.reason[0].lower()}{interruption.reason[1:]} first"


def _bad_input_of(join_requests: dict[int, JoinRequest]) -> Outcome | None:
    with_problems = [one for one in join_requests.values() if one.problem]
    if not with_problems:
        return None
    problem = with_problems[0].problem or ""
    hosts = {one.member.host for one in with_problems if one.problem == problem}
    everywhere = hosts == {one.member.host for one in join_requests.values()}
    return bad_input(problem if everywhere else f"on {name_hosts(hosts)}: {problem}")
