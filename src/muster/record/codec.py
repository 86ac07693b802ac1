"""Dataclasses to plain JSON values and back."""

from __future__ import annotations

import dataclasses
import functools
import re
import sys
from typing import Any, TypeVar

T = TypeVar("T")


def encode(record: Any) -> dict[str, Any]:
    plain = dict(vars(record))
    for name in _nested_fields(type(record)):  # type: ignore[arg-type]
        value = plain[name]
        if value is not None:
            plain[name] = [encode(item) for item in value] if isinstance(value, list) else encode(value)
    return plain


def decode(kind: type[T], plain: dict[str, Any]) -> T:
    """Fields that a record lacks take their defaults, so adding a field needs no new format."""
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    values = (
        dict(plain) if plain.keys() <= known.keys() else {name: plain[name] for name in plain.keys() & known}
    )
    for name, inner in _nested_fields(kind).items():  # type: ignore[arg-type]
        value = values.get(name)
        if isinstance(value, list):
            values[name] = [decode(inner, item) for item in value]
        elif value is not None:
            values[name] = decode(inner, value)
    return kind(**values)


@functools.cache
def _nested_fields(kind: Any) -> dict[str, Any]:
    # Annotations are matched as text because Python 3.9 cannot evaluate `Probe | None`.
    scope = vars(sys.modules[kind.__module__])
    return {
        field.name: scope[word]
        for field in dataclasses.fields(kind)
        for word in re.findall(r"\w+", str(field.type))
        if dataclasses.is_dataclass(scope.get(word))
    }
