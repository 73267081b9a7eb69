"""Functions that run on a rank, with arguments and results that travel as JSON."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_type_hints

from pydantic import TypeAdapter

from preflight.checks.core.here import Here

P = ParamSpec("P")
T = TypeVar("T")

# A rank runs only what is registered here, whatever name reaches it through the store.
PROBES: dict[str, "Probe[..., Any]"] = {}


@dataclass(frozen=True)
class Call(Generic[T]):
    """A probe with its arguments, ready to be sent."""

    probe: "Probe[..., T]"
    arguments: dict[str, Any]
    timeout: float

    def within(self, seconds: float) -> "Call[T]":
        return Call(self.probe, self.arguments, seconds)


class Probe(Generic[P, T]):
    """A function that runs on a rank. Calling the probe does not run it, but returns a `Call` to send."""

    def __init__(
        self,
        function: Callable[Concatenate[Here, P], T],
        timeout: float,
        hardware: bool,
        isolated: bool,
        prefix: str = "",
    ) -> None:
        self.function = function
        self.name = f"{prefix}{function.__module__}.{function.__qualname__}"
        self.timeout = timeout
        self.hardware = hardware
        self.isolated = isolated
        PROBES[self.name] = self

    @cached_property
    def _adapters(self) -> dict[str, TypeAdapter[Any]]:
        hints = get_type_hints(self.function, include_extras=True)
        return {name: TypeAdapter(hint) for name, hint in hints.items() if hint is not Here}

    @cached_property
    def _parameters(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)[1:]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Call[T]:
        given = dict(zip(self._parameters[: len(args)], args, strict=True), **kwargs)
        adapters = self._adapters
        arguments = {
            name: adapters[name].serializer.to_python(one, mode="json") for name, one in given.items()
        }
        return Call(self, arguments, self.timeout)

    def answer(self, here: Here, arguments: dict[str, Any]) -> Any:
        """Runs the function on arguments from JSON, and returns its result ready for JSON."""
        decoded = {name: self._adapters[name].validate_python(value) for name, value in arguments.items()}
        function: Callable[..., T] = self.function
        return self.encode(function(here, **decoded))

    def encode(self, result: T) -> Any:
        return self._adapters["return"].dump_python(result, mode="json")

    def decode(self, answer: bytes) -> T:
        result: T = self._adapters["return"].validator.validate_json(answer)
        return result


def probe(
    *, timeout: float = 30, hardware: bool = False, isolated: bool = False
) -> Callable[[Callable[Concatenate[Here, P], T]], Probe[P, T]]:
    """Declares a probe. Its annotations say how its arguments and result are encoded.

    Args:
        timeout: seconds after which it counts as hung and its worker is killed.
        hardware: it drives a device or a collective, so a RuntimeError is a fault of the cluster.
        isolated: it gets a new worker, which ends with it. Use it for a probe that changes the
            environment before a library reads it, or that needs this rank's GPU memory released.
    """
    return lambda function: Probe(function, timeout, hardware, isolated)
