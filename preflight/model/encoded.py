"""A value together with its JSON, so that a large run neither builds nor walks a tree of plain data."""

import json
from typing import Any, Generic, TypeVar

from pydantic_core import SchemaSerializer, core_schema

T = TypeVar("T")


class Encoded(Generic[T]):
    def __init__(self, value: T, data: bytes) -> None:
        self.value, self.data = value, data

    def plain(self) -> Any:
        """Returns the value as a saved report has it."""
        return json.loads(self.data)

    # pydantic looks for this where a field's type is `Any`.
    __pydantic_serializer__ = SchemaSerializer(
        core_schema.any_schema(serialization=core_schema.plain_serializer_function_ser_schema(plain))
    )
