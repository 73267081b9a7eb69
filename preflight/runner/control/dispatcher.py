"""Sends rank 0's probe requests, collects the replies, and notices ranks that have gone."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count

from preflight.checks.core import ProbeError
from preflight.checks.core.cluster import OutOfTime, ProbeRequest
from preflight.checks.core.evidence import Absence, Evidence
from preflight.runner.control.messages import Message, Outcome, encode, read_reply
from preflight.runner.control.protocol import JOIN_STEP, SIGNALLED, Channel
from preflight.system.store import StoreError


@dataclass
class OpenStep:
    name: str
    awaited: set[int]
    began: float


def poll_pause(waited: float, ranks: int) -> float:
    """Returns the pause between polls: short at first, for quick steps, and longer in large jobs."""
    return min(0.1, max(0.002, waited / 20)) + ranks / 100_000


class Dispatcher:
    """The `Transport` of a real run."""

    def __init__(self, channel: Channel, evidence: Evidence, deadline: float) -> None:
        self._channel = channel
        self._evidence = evidence
        self.deadline = deadline
        self._numbers = count(JOIN_STEP + 1)
        self._messages_sent: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._absent: set[int] = set()
        self._open: dict[int, OpenStep] = {}
        self._stopped: str | None = None

    def is_alive(self, rank: int) -> bool:
        return rank not in self._absent

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def stop(self, reason: str) -> None:
        """Makes the current exchanges and all later ones raise `OutOfTime`."""
        self._stopped = reason

    def oldest_step(self) -> OpenStep | None:
        return min(self._open.copy().values(), key=lambda step: step.began, default=None)

    def exchange(self, step: str, requests: Mapping[int, ProbeRequest]) -> dict[int, bytes | ProbeError]:
        self._raise_if_stopped()
        number, state = next(self._numbers), OpenStep(step, set(requests), time.monotonic())
        self._open[number] = state
        try:
            return self._exchange(number, state, requests)
        except StoreError:
            raise OutOfTime("Not measured: the store was lost") from None
        finally:
            del self._open[number]

    def _exchange(
        self, number: int, step: OpenStep, requests: Mapping[int, ProbeRequest]
    ) -> dict[int, bytes | ProbeError]:
        distinct = {id(request): request for request in requests.values()}
        messages = {key: Message(step=number, request=request) for key, request in distinct.items()}
        self._send({rank: messages[id(request)] for rank, request in requests.items()})
        answers: dict[int, bytes | ProbeError] = {}
        broken_groups: set[str] = set()
        while True:
            new = self._collect(number, step.awaited)
            answers |= new
            step.awaited = step.awaited - new.keys()
            if not step.awaited:
                return answers
            group_ranks = (
                requests[rank].group_rank for rank, answer in new.items() if isinstance(answer, ProbeError)
            )
            if broken := {group_rank.group for group_rank in group_ranks if group_rank} - broken_groups:
                broken_groups |= broken
                peers = [
                    r
                    for r in step.awaited
                    if (group_rank := requests[r].group_rank) and group_rank.group in broken
                ]
                self._send(dict.fromkeys(peers, Message(step=number, cancel=True)))
            self._raise_if_stopped()
            time.sleep(poll_pause(time.monotonic() - step.began, len(requests)))

    def _collect(self, number: int, awaited: set[int]) -> dict[int, bytes | ProbeError]:
        replies = {rank: read_reply(data) for rank, data in self._channel.replies(number, awaited).items()}
        lost = {
            rank: ProbeError(rank=rank, kind="lost", message="the rank was lost")
            for rank in awaited & self._absent
        }
        return lost | replies

    def _raise_if_stopped(self) -> None:
        if self._stopped:
            raise OutOfTime(self._stopped)

    def _send(self, messages: Mapping[int, Message]) -> None:
        # Encode before numbering: a rank would wait for ever for a number whose message could not be encoded.
        texts = {key: encode(one) for key, one in {id(one): one for one in messages.values()}.items()}
        with self._lock:
            numbered = {(rank, self._messages_sent[rank]): texts[id(one)] for rank, one in messages.items()}
            self._messages_sent.update(messages.keys())
        self._channel.send(numbered)

    def roll_call(self, seconds: float) -> None:
        """Asks every rank to answer. Those that have not within `seconds` are recorded as `unanswered`."""
        number, began = next(self._numbers), time.monotonic()
        awaited = self._evidence.members.keys() - self._absent
        self._send(dict.fromkeys(awaited, Message(step=number)))
        while awaited := awaited - self._collect(number, awaited).keys():
            if (waited := time.monotonic() - began) > seconds:
                self._mark_absent(
                    Absence(rank=r, kind="unanswered", host=self._host(r)) for r in sorted(awaited)
                )
                return
            time.sleep(poll_pause(waited, len(awaited)))

    def announce(self, outcome: Outcome) -> None:
        """Sends the verdict to every rank, also to those that joined too late to take part."""
        self._send(dict.fromkeys(range(self._evidence.world_size), Message(step=JOIN_STEP, outcome=outcome)))

    def watch_heartbeats(self, interval: float, timeout: float) -> None:
        """Runs until there is a verdict. Silence is counted in polls, so a stalled store blames nobody."""
        last: dict[int, str] = {}
        silence: dict[int, float] = {}
        while True:
            beats, outcome = self._channel.heartbeats(list(self._evidence.members.keys() - self._absent))
            if outcome:
                return
            silence = {r: silence[r] + interval if beat == last.get(r) else 0.0 for r, beat in beats.items()}
            last = beats
            self._mark_absent(
                Absence(
                    rank=rank,
                    kind="signalled" if beats[rank] == SIGNALLED else "silent",
                    host=self._host(rank),
                    seconds=quiet,
                    step=self._step_of(rank),
                )
                for rank, quiet in silence.items()
                if quiet >= timeout or beats[rank] == SIGNALLED
            )
            time.sleep(interval)

    def _mark_absent(self, absences: Iterable[Absence]) -> None:
        with self._lock:
            new = [absence for absence in absences if absence.rank not in self._absent]
            self._evidence.absences += new
            # Replaced, not changed, since other threads iterate over it.
            self._absent = self._absent | {absence.rank for absence in new}

    def _host(self, rank: int) -> str:
        return self._evidence.members[rank].host

    def _step_of(self, rank: int) -> str | None:
        return next((step.name for step in self._open.copy().values() if rank in step.awaited), None)
