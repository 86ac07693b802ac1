"""`memory_grows_with`: which points go first, and which an out-of-memory failure rules out. Pure."""

from __future__ import annotations

from typing import Any

from muster.record.submission import Submission


def small_first(submission: Submission, indices: list[int]) -> list[int]:
    def sizes(index: int) -> list[float]:
        params = submission.points[index].params
        return [_size(params.get(name)) or 0.0 for name in submission.memory_grows_with]

    return sorted(indices, key=sizes) if submission.memory_grows_with else indices


def ruled_out(submission: Submission, failed: int) -> list[int]:
    """The points that differ from the failed one only by larger values."""
    known = submission.points[failed].params

    def is_larger(params: dict[str, Any]) -> bool:
        names = (params.keys() | known.keys()) - set(submission.derived).difference(
            submission.memory_grows_with
        )
        differing = [name for name in names if params.get(name) != known.get(name)]
        return bool(differing) and all(
            name in submission.memory_grows_with and _exceeds(params.get(name), known.get(name))
            for name in differing
        )

    return [index for index, point in enumerate(submission.points) if is_larger(point.params)]


def _exceeds(value: Any, other: Any) -> bool:
    size, other_size = _size(value), _size(other)
    return size is not None and other_size is not None and size > other_size


def _size(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
