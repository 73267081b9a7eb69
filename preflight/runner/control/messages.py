"""The messages that ranks exchange. They travel as JSON, never as a pickle."""

from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from preflight.checks.core import ProbeError
from preflight.checks.core.cluster import ProbeRequest
from preflight.model.report import Verdict
from preflight.model.request import Member

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The verdict that all ranks share."""

    verdict: Verdict
    exit_code: int
    # For torchrun's failure summary.
    brief: str
    # The rank that decided. Any other than 0 means that rank 0 was lost.
    author: int = 0
    # The whole report is in the store too.
    has_report: bool = False
    # No rank was lost, so training could start.
    everyone_present: bool = False
    # Set for a no-go that another attempt on the same hosts would only repeat.
    hosts_digest: str | None = None


@dataclass(frozen=True, kw_only=True)
class JoinRequest:
    member: Member
    local_size: int | None = None
    address: str = ""
    # What is wrong with its options or config.
    problem: str | None = None
    # When it wrote this: its clock's time, the seconds since it was ready, and those until its deadline.
    clock: float = 0.0
    waited: float = 0.0
    seconds_left: float = 0.0
    restarts: int = 0
    outcome_before_restart: Outcome | None = None


@dataclass(frozen=True, kw_only=True)
class Message:
    """Goes from rank 0 to one rank. One with none of the optional fields only asks for a reply."""

    step: int
    request: ProbeRequest | None = None
    cancel: bool = False
    outcome: Outcome | None = None


@dataclass(kw_only=True, slots=True)
class Reply:
    answer: Any = None
    error: ProbeError | None = None


_BEFORE_ANSWER, _AFTER_ANSWER = b'{"answer":', b',"error":null}'


def read_reply(data: bytes) -> bytes | ProbeError:
    """Returns an encoded reply's error, or its answer, still as JSON: only the probe knows its type."""
    if data.endswith(_AFTER_ANSWER):
        return data[len(_BEFORE_ANSWER) : -len(_AFTER_ANSWER)]
    error = decode(Reply, data).error
    assert error
    return error


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def encode(message: object) -> str:
    kind: type = type(message)
    return _adapter(kind).dump_json(message).decode()


def decode(kind: type[T], data: str | bytes) -> T:
    message: T = _adapter(kind).validator.validate_json(data)  # type: ignore[arg-type]
    return message
