"""Validated frozen dataclasses and their field types, used by config sections and stored records."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast, dataclass_transform

import pydantic.dataclasses
from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from isoflop.counts import parse_count, parse_duration
from isoflop.errors import UserError

T = TypeVar("T")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def record(cls: type[T]) -> type[T]:
    """A frozen dataclass that refuses unknown keys, NaN and infinity. A validator raises ValueError."""
    rules = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)
    return cast(type[T], pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=rules))


@functools.cache
def _adapter(cls: type) -> TypeAdapter[Any]:
    return TypeAdapter(cls)


def from_plain(cls: type[T], plain: Any) -> T:
    return cast(T, _adapter(cast(type, cls)).validate_python(plain))


def to_plain(value: Any, defaults: bool = True) -> Any:
    """A record as JSON-ready dicts and lists, with or without the fields that are at their default."""
    return _adapter(value.__class__).dump_python(value, mode="json", exclude_defaults=not defaults)


def _parsed_by(parse: Callable[..., float], *arguments: str) -> Callable[[Any], float]:
    def validate(value: Any) -> float:
        try:
            return parse(value, *arguments, "it")
        except UserError as error:
            raise ValueError(str(error)) from None

    return validate


Amount = Annotated[float, BeforeValidator(_parsed_by(parse_count))]
"""A positive, finite number, which may be typed 7e9 or 7B."""
Count = Annotated[int, BeforeValidator(_parsed_by(parse_count))]
"""A positive integer, which may be typed 7e9 or 7B."""
Hours = Annotated[float, BeforeValidator(_parsed_by(parse_duration, "hours"))]
"""A duration in hours, which may be typed with any unit: 30m is 0.5."""
Minutes = Annotated[float, BeforeValidator(_parsed_by(parse_duration, "minutes"))]
WholeMinutes = Annotated[int, BeforeValidator(_parsed_by(parse_duration, "minutes"))]
WholeSeconds = Annotated[int, BeforeValidator(_parsed_by(parse_duration, "seconds"))]
Share = Annotated[float, Field(gt=0, lt=1)]
NonNegative = Annotated[float, Field(ge=0)]
OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
"""Marks a tuple field that also accepts a single value."""
