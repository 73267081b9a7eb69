"""Defines what ranks tell each other of a step.

Like `facts`, these are the trace format: add fields with defaults, and rename none.
"""

from dataclasses import dataclass, field

from preflight.invariants.facts import GradientPath, LossTerm


@dataclass(slots=True)
class Replica:
    """One rank's copy, or shard, of a parameter."""

    before: str
    after: str
    gradient: str | None = None
    # Ranks with the same group must hold the same values. None where nothing declares that.
    group: str | None = None
    # The gradient as the last backward pass left it, unless it was zero.
    raw_gradient: str | None = None


@dataclass(slots=True)
class RankState:
    """What one rank tells the others of a full step."""

    rank: int
    batch: str | None = None
    random_state: str | None = None
    # How many different batches the wrappers around its models expect; None without a wrapper.
    data_parallel: int | None = None
    # A model that ran without the DistributedDataParallel that wraps it.
    bypassed: str | None = None
    clips: bool = False
    rates: tuple[float, ...] = ()
    parameters: dict[str, Replica] = field(default_factory=dict)
    # Fingerprints of further values by their names: the loss, and each buffer.
    values: dict[str, str] | None = None
    # Whether dropout was active, and whether the model's own code called a collective in the forward pass.
    drops: bool = False
    communicates: bool = False
    # The main term of each backward pass, if all have one.
    loss_terms: tuple[LossTerm, ...] = ()
    gradient_path: GradientPath | None = None
    # The norm of the gradients in the latest steps, by the steps' numbers.
    gradient_norms: tuple[tuple[int, float], ...] = ()


@dataclass(slots=True)
class RankStates:
    """Every rank's state at one step."""

    number: int
    shares: list[RankState]
    # The earlier step at which the ranks noticed that their weights had diverged.
    parted_at: int | None = None
