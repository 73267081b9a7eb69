"""Procedures that gather data from the cluster. Each runs at most once, however many checks need it."""

from collections.abc import Callable
from enum import IntEnum
from functools import cached_property
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from preflight.model.encoded import Encoded

T = TypeVar("T")


class Stage(IntEnum):
    """When a survey runs. Surveys of the first stage run at the same time, so they must time nothing."""

    INSPECT = 1
    BENCHMARK = 2
    # By now `Cluster.training_ranks` leaves out the spare hosts.
    COLLECTIVE = 3
    AFTERWARDS = 4


class Survey(Generic[T]):
    """Made by the decorators `survey`, `host_survey` and `rank_survey`. `gather` takes the `Cluster`."""

    def __init__(
        self, name: str, stage: Stage, gather: Callable[[Any], T], result_type: Callable[[], Any]
    ) -> None:
        # Saved reports file the result under this name, so the name must stay, and the result's type may
        # only gain optional fields.
        self.name = name
        self.stage = stage
        self.gather = gather
        self._result_type = result_type

    @cached_property
    def adapter(self) -> TypeAdapter[T]:
        return TypeAdapter(self._result_type())

    def encode(self, result: T) -> Encoded[T]:
        return Encoded(result, self.adapter.dump_json(result))

    def decode(self, stored: Any) -> T:
        """Returns the result from what `encode` gave, or from a saved report's plain data."""
        result: T = stored.value if isinstance(stored, Encoded) else self.adapter.validate_python(stored)
        return result
