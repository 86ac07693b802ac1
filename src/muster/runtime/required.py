"""Whether a run that exited 0 left the results that it was meant to."""

from __future__ import annotations

import json
import mmap
import os
import re

from muster.record.patterns import FilePattern
from muster.record.plan import Results
from muster.record.serving import requests

_NONE_COMPLETED = re.compile(rb'"completed"\s*:\s*"?0')


def missing_results(results: Results, output: str) -> str | None:
    """One line of evidence when results are missing, else None."""
    for pattern in results.require:
        names = FilePattern(pattern).find(output)
        if not names:
            return f"results.require: no file matches {pattern} in {output}"
        if not any(_size(os.path.join(output, name)) for name in names):
            return f"results.require: {pattern} matches only empty files, such as {names[0]}"
    for pattern in [*results.require, *results.files]:
        for name in FilePattern(pattern).find(output):
            if name.endswith((".json", ".jsonl")) and _has_empty_benchmark(os.path.join(output, name)):
                return f"{name}: the benchmark completed no requests"
    return None


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def _has_empty_benchmark(path: str) -> bool:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            # A result with every token's latency is hundreds of megabytes: parse only the suspects.
            if not _NONE_COMPLETED.search(data):
                return False
            text = data[:].decode("utf-8-sig", "replace")
    except (OSError, ValueError):
        return False
    return any(
        isinstance(result, dict) and any(each.fault() for each in requests(result))
        for result in _results(text)
    )


def _results(text: str) -> list[object]:
    """An object, an array of them, or one on each line."""
    whole = _parsed(text)
    if whole is None:
        return [_parsed(line) for line in text.split("\n")]
    return whole if isinstance(whole, list) else [whole]


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
