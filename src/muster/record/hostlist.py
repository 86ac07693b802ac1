"""Slurm's hostlists, `a,n[01-03,7]`, with their order and zero padding kept."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable

from muster.record.errors import MusterError

MAX_HOSTS = 65_536

_ENTRY = re.compile(r"(?:[\w.@%:-]|\[[^\[\]]*\])+", re.ASCII)
_RANGE = re.compile(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", re.ASCII)


def expand(text: str) -> list[str]:
    if stray := _ENTRY.sub("", text).replace(",", " ").split():
        raise MusterError(f"bad hostlist {text!r}: unexpected {stray[0][0]!r}")
    hosts: list[str] = []
    for entry in _ENTRY.findall(text):
        if entry.startswith("-"):
            raise MusterError(f"bad hostlist {text!r}: a host cannot start with '-'")
        pieces = re.split(r"\[(.*?)\]", entry, flags=re.DOTALL)
        choices = [_numbers(piece, text) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        _check_size(len(hosts) + math.prod(map(len, choices)), text)
        hosts += map("".join, itertools.product(*choices))
    if not hosts:
        raise MusterError("the hostlist is empty")
    return hosts


def compress(hosts: Iterable[str]) -> str:
    """The inverse of `expand`: neighbours that differ only in a final number share brackets."""
    entries = []
    parts = ((host.rstrip("0123456789"), host) for host in hosts)
    for (stem, numbered), run in itertools.groupby(parts, lambda part: (part[0], part[0] != part[1])):
        names = [host for _, host in run]
        if numbered and len(names) > 1:
            entries.append(f"{stem}[{ranges(name[len(stem) :] for name in names)}]")
        else:
            entries += names
    return ",".join(entries)


def ranges(numbers: Iterable[object]) -> str:
    """`1-3,7` for 1, 2, 3, 7."""
    spans: list[list[str]] = []
    for number in map(str, numbers):
        if spans and number == str(int(spans[-1][1]) + 1).zfill(len(spans[-1][0])):
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in spans)


def _numbers(spans: str, text: str) -> list[str]:
    numbers: list[str] = []
    for span in spans.split(","):
        match = _RANGE.fullmatch(span)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise MusterError(f"bad hostlist {text!r}: {span!r} is not a number or a rising range")
        first, last = int(match[1]), int(match[2] or match[1])
        _check_size(len(numbers) + last - first + 1, text)
        numbers += (str(number).zfill(len(match[1])) for number in range(first, last + 1))
    return numbers


def _check_size(count: int, text: str) -> None:
    if count > MAX_HOSTS:
        raise MusterError(f"hostlist {text[:60]!r} names more than {MAX_HOSTS:,} hosts")
