"""All that a run of the gate gathered, as it is saved in the report."""

from dataclasses import dataclass, field
from typing import Any, Literal

from preflight.model.request import Member, Request


class NotApplicable(Exception):
    """Raised by a survey or a check that does not apply here. The message says why. It gives a `skip`."""


class Unmeasured(Exception):
    """Raised by a survey or a check that applies, but could not be run. It gives an `unverified`."""


@dataclass(frozen=True, kw_only=True)
class ProbeError:
    """A probe that gave no result.

    The probe `raised` an exception in our code, `failed` in a device or a collective, `hung`, or `crashed`
    its worker. It is not at fault if it was `cancelled`, or if its rank was `lost`, which `runner.ranks`
    reports.
    """

    rank: int
    kind: Literal["raised", "failed", "hung", "crashed", "cancelled", "lost"]
    message: str
    stack: str | None = None
    # The `stands_out` rule, applied to the hosts that were sent the same call. None if it is not known.
    stands_out: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Absence:
    """A rank that is missing when the verdict is reached.

    It is at fault if it `never_joined` or fell `silent`. It is not if it was `signalled` to stop, or if
    the run ended with it `unanswered`, too soon to call it dead.
    """

    rank: int
    kind: Literal["never_joined", "silent", "signalled", "unanswered"]
    host: str | None = None
    # The step that it was in, and how long it was waited for.
    seconds: float = 0.0
    step: str | None = None


@dataclass(frozen=True, kw_only=True)
class Interruption:
    """What ended the run early: the deadline, a signal, or the loss of the store."""

    cause: Literal["deadline", "signal", "store"]
    reason: str
    step: str | None = None
    # The ranks that had not finished that step.
    ranks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Gap:
    """Why a survey has no result."""

    kind: Literal["not_applicable", "unmeasured", "broke"]
    reason: str


@dataclass(kw_only=True)
class Evidence:
    request: Request
    world_size: int
    members: dict[int, Member] = field(default_factory=dict)
    absences: list[Absence] = field(default_factory=list)
    on_gpu: bool = False
    # With spare nodes, once they have been chosen.
    train_hosts: tuple[str, ...] | None = None
    interruption: Interruption | None = None
    # The seconds that each stage took, in the order in which they ran.
    durations: dict[str, float] = field(default_factory=dict)
    # All by survey name. A result is `Encoded`, or plain data if it comes from a saved report.
    results: dict[str, Any] = field(default_factory=dict)
    gaps: dict[str, Gap] = field(default_factory=dict)
    # The probes that gave no result. Saved reports have this key, so it keeps its name.
    mishaps: dict[str, list[ProbeError]] = field(default_factory=dict)
