"""Dataclasses to plain JSON values and back."""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
import sys
from collections.abc import Callable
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
    in_order, nested = _layout(kind)  # type: ignore[arg-type]
    if nested:
        plain = dict(plain)
        for name, inner in nested.items():
            value = plain.get(name)
            if isinstance(value, list):
                plain[name] = [decode(inner, item) for item in value]
            elif value is not None:
                plain[name] = decode(inner, value)
    try:
        values = in_order(plain)  # keywords that came from JSON are slow to match
    except KeyError:
        known = kind.__dataclass_fields__  # type: ignore[attr-defined]
        return kind(**{name: plain[name] for name in known if name in plain})
    return kind(*values)


@functools.cache
def _layout(kind: Any) -> tuple[Callable[[dict[str, Any]], tuple[Any, ...]], dict[str, Any]]:
    first, *others = (field.name for field in dataclasses.fields(kind))
    in_order = operator.itemgetter(first, *others) if others else lambda plain: (plain[first],)
    return in_order, _nested_fields(kind)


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
