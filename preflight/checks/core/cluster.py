"""How a survey reaches the ranks."""

import logging
import threading
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Protocol, TypeVar

from preflight.checks.core.culprits import stands_out
from preflight.checks.core.evidence import Evidence, Gap, NotApplicable, ProbeError, Unmeasured
from preflight.checks.core.here import GroupRank
from preflight.checks.core.probe import Call
from preflight.checks.core.run import Run
from preflight.checks.core.survey import Survey
from preflight.model.config import Config, General

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Setting up an NCCL communicator has been reported to take 150 s at 4,096 ranks.
_SETUP_SECONDS_PER_RANK = 0.05
_DEFAULT_DEADLINE: float = General.model_fields["deadline"].default


class OutOfTime(Unmeasured):
    """The deadline or a signal came first."""


# Not frozen, which would triple the cost of the hundreds of thousands that a large run makes.
@dataclass(kw_only=True, slots=True)
class ProbeRequest:
    """A call as it travels to a rank."""

    probe: str
    arguments: dict[str, Any]
    timeout: float
    on_gpu: bool
    isolated: bool = False
    group_rank: GroupRank | None = None
    # How long NCCL may take to set the group up. `timeout` then starts when it has.
    setup_timeout: float | None = None


class Transport(Protocol):
    """Carries probe requests to ranks. It may be called from several threads."""

    def exchange(self, step: str, requests: Mapping[int, ProbeRequest]) -> Mapping[int, bytes | ProbeError]:
        """Returns every rank's answer as JSON. A probe that fails on one rank is cancelled in its group."""

    def is_alive(self, rank: int) -> bool: ...

    def seconds_left(self) -> float: ...


class Cluster(Run):
    """A run that is still going. Here `cluster[survey]` runs the survey first, unless it has run."""

    def __init__(self, evidence: Evidence, config: Config, transport: Transport) -> None:
        super().__init__(evidence, config)
        self._transport = transport
        self._locks: dict[str, threading.Lock] = {}
        self._surveys: dict[str, Survey[Any]] = {}
        self._thread = threading.local()
        self._group_numbers = count()

    def is_alive(self, rank: int) -> bool:
        return self._transport.is_alive(rank)

    @property
    def live_ranks(self) -> list[int]:
        return list(filter(self._transport.is_alive, sorted(self.members)))

    @property
    def live_hosts(self) -> dict[str, list[int]]:
        """The ranks that still answer, on each host that has any."""
        alive = self._transport.is_alive
        return {host: live for host, ranks in self.hosts.items() if (live := [r for r in ranks if alive(r)])}

    @property
    def seconds_left(self) -> float:
        return self._transport.seconds_left()

    def on_ranks(self, call: Call[T], ranks: Iterable[int] | None = None) -> dict[int, T]:
        return self.each(dict.fromkeys(self.live_ranks if ranks is None else ranks, call))

    def on_hosts(self, call: Call[T], hosts: Iterable[str] | None = None) -> dict[str, T]:
        return self.each_host(dict.fromkeys(self.hosts if hosts is None else hosts, call))

    def each_host(self, calls: Mapping[str, Call[T]]) -> dict[str, T]:
        """Runs the calls as `each` does, on the first live rank of each host."""
        alive = self._transport.is_alive
        first = {host: next(filter(alive, self.hosts[host]), self.hosts[host][0]) for host in calls}
        results = self.each({first[host]: call for host, call in calls.items()})
        return {host: results[rank] for host, rank in first.items() if rank in results}

    def each(self, calls: Mapping[int, Call[T]]) -> dict[int, T]:
        """Runs the calls at once. Ranks that give no result are left out, and their errors are reported."""
        outcomes = self.attempt(calls)
        results = {rank: outcome for rank, outcome in outcomes.items() if not isinstance(outcome, ProbeError)}
        if len(results) < len(outcomes):
            errors = [outcome for outcome in outcomes.values() if isinstance(outcome, ProbeError)]
            faulty = set(self.hosts_of(error.rank for error in errors if error.kind != "lost"))
            few = stands_out(len(faulty), among=len(faulty.union(self.hosts_of(results))))
            self.report(replace(error, stands_out=few) for error in errors)
        return results

    def attempt(self, calls: Mapping[int, Call[T]]) -> dict[int, T | ProbeError]:
        """Runs the calls at once, and returns their errors among the results instead of reporting them."""
        requests, previous, request = {}, None, None
        for rank, call in calls.items():
            # Ranks that run the same call share one request, which is then encoded only once.
            if request is None or call is not previous:
                request, previous = self._request(call), call
            requests[rank] = request
        return self._send(calls, requests)

    def in_groups(self, call: Call[T], groups: Sequence[Sequence[int]]) -> list[list[T] | ProbeError]:
        """Runs the call on disjoint groups at once. Returns each group's results, or why it failed."""
        setup_timeouts = {size: self._setup_timeout(call, size) for size in set(map(len, groups))}
        requests = {}
        for group in groups:
            name, size = f"group/{next(self._group_numbers)}", len(group)
            for index, rank in enumerate(group):
                requests[rank] = self._request(call, GroupRank(name, index, size), setup_timeouts[size])
        outcomes = self._send(dict.fromkeys(requests, call), requests)
        return [_group_outcome([outcomes[rank] for rank in group]) for group in groups]

    def report(self, errors: Iterable[ProbeError]) -> None:
        """Records errors, to be reported under the checks that need the current survey."""
        if found := list(errors):
            self.evidence.mishaps.setdefault(self._step, []).extend(found)

    @property
    def _step(self) -> str:
        return getattr(self._thread, "step", "")

    def _send(
        self, calls: Mapping[int, Call[T]], requests: Mapping[int, ProbeRequest]
    ) -> dict[int, T | ProbeError]:
        if not calls:
            return {}
        began = time.monotonic()
        answers = self._transport.exchange(self._step, requests)
        name = next(iter(calls.values())).probe.function.__name__
        logger.debug("%s: %s on %d ranks took %.2f s", self._step, name, len(calls), time.monotonic() - began)
        return {
            rank: answer if isinstance(answer := answers[rank], ProbeError) else call.probe.decode(answer)
            for rank, call in calls.items()
        }

    def _request(
        self, call: Call[Any], group_rank: GroupRank | None = None, setup_timeout: float | None = None
    ) -> ProbeRequest:
        return ProbeRequest(
            probe=call.probe.name,
            arguments=call.arguments,
            timeout=call.timeout,
            on_gpu=self.evidence.on_gpu,
            isolated=call.probe.isolated,
            group_rank=group_rank,
            setup_timeout=setup_timeout,
        )

    def _setup_timeout(self, call: Call[Any], ranks: int) -> float | None:
        """Returns more time for a larger group, and more again when the user has raised the deadline."""
        if not self.evidence.on_gpu:
            return None
        raised_by = max(1, self.config.general.deadline / _DEFAULT_DEADLINE)
        return (call.timeout + ranks * _SETUP_SECONDS_PER_RANK) * raised_by

    def __getitem__(self, survey: Survey[T]) -> T:
        self.take(survey)
        return super().__getitem__(survey)

    def take(self, survey: Survey[Any]) -> None:
        """Runs the survey unless it has run, and stores its result or the reason why it has none."""
        evidence = self.evidence
        if self._surveys.setdefault(survey.name, survey) is not survey:
            raise ValueError(f"two surveys are named '{survey.name}'")
        with self._locks.setdefault(survey.name, threading.Lock()):
            if survey.name in evidence.results or survey.name in evidence.gaps:
                return
            outer, self._thread.step = self._step, survey.name
            try:
                self._decoded[survey.name] = result = survey.gather(self)
                evidence.results[survey.name] = survey.encode(result)
            except NotApplicable as reason:
                evidence.gaps[survey.name] = Gap("not_applicable", str(reason))
            except Unmeasured as reason:
                evidence.gaps[survey.name] = Gap("unmeasured", str(reason))
            except Exception:
                evidence.gaps[survey.name] = Gap("broke", traceback.format_exc())
            finally:
                self._thread.step = outer


def _group_outcome(outcomes: list[T | ProbeError]) -> list[T] | ProbeError:
    results = [outcome for outcome in outcomes if not isinstance(outcome, ProbeError)]
    if len(results) == len(outcomes):
        return results
    # A lost or crashed rank makes its peers fail, and any error gets them cancelled.
    causes_first = ("lost", "crashed", "raised", "failed", "hung", "cancelled")
    errors = (outcome for outcome in outcomes if isinstance(outcome, ProbeError))
    return min(errors, key=lambda error: causes_first.index(error.kind))
