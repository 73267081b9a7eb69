"""Renders the report as JSON, with one finding or measurement per line for grep and diff."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import PydanticSerializationError, to_json

from preflight.model.encoded import Encoded
from preflight.model.finding import Measurement
from preflight.model.report import Report

_ONE_PER_LINE = ("findings", "measurements", "jobs", "estimates")
_NEXT_LINE = ",\n    "
# These steer the policy, and mean nothing once it has run.
_UNSAVED = ("by_user_level", "symptom_of")


def render(report: Report) -> str:
    # Joined only once, since at thousands of ranks each copy is tens of megabytes.
    parts: list[str] = []
    for key, value in _members(report).items():
        parts.append(f'{"," if parts else "{"}\n  "{key}": ')
        parts += _pieces(key, value)
    return "".join([*parts, "\n}\n"])


def _pieces(key: str, value: Any) -> list[str]:
    if key == "evidence":
        return _evidence(value, by_member=True)
    if key not in _ONE_PER_LINE or not value:
        return [_encode(value)]
    lines = _quickly(lambda: _measurement_lines(value)) if key == "measurements" else None
    return ["[\n    ", lines or _NEXT_LINE.join(map(_encode, value)), "\n  ]"]


def _evidence(value: Any, *, by_member: bool) -> list[str]:
    """Passes the surveys' results on as they were encoded."""
    if isinstance(value, Encoded):
        return [_quickly(lambda: value.data) or _encode(value.plain())]
    if not (by_member and value and isinstance(value, dict)):
        return [_quickly(lambda: to_json(value)) or _encode(value)]
    pieces: list[str] = []
    for key, member in value.items():
        pieces += ["," if pieces else "{", f"{_encode(key)}:", *_evidence(member, by_member=key == "results")]
    return [*pieces, "}"]


def _measurement_lines(measurements: Sequence[Measurement]) -> bytes:
    encode = TypeAdapter(Measurement).serializer.to_json
    return _NEXT_LINE.encode().join([encode(measurement, warnings=False) for measurement in measurements])


@cache
def _keys(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind) if field.name not in _UNSAVED)


def _members(value: Any) -> dict[str, Any]:
    if not is_dataclass(value):
        raise TypeError(f"a report cannot hold a {type(value).__name__}")
    kind: type = type(value)
    return {key: getattr(value, key) for key in _keys(kind)}


_STRICT = json.JSONEncoder(default=_members, allow_nan=False)


def _encode(value: object) -> str:
    try:
        return _STRICT.encode(value)
    except ValueError:
        return _STRICT.encode(_finite(value))


def _quickly(encode: Callable[[], bytes]) -> str | None:
    """Returns pydantic's JSON, which is made several times as fast, unless it needs escaping or replacing."""
    try:
        data = encode()
    except PydanticSerializationError:
        return None
    plain = data.isascii() and b"\x7f" not in data and b"NaN" not in data and b"Infinity" not in data
    return data.decode() if plain else None


def _finite(value: object) -> object:
    """Replaces NaN and infinity, which JSON does not have, with null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return _finite(_members(value)) if is_dataclass(value) else value
