"""`memory_grows_with`: which points go first, and which an out-of-memory failure rules out. Pure."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from typing import Any

from muster.diagnosis.remedies import GPU_TAKEN
from muster.record.outcome import Verdict
from muster.record.plan import Plan
from muster.record.submission import Submission

_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[+-]?\d+)?")
# Values cannot tell `accum: 64 // mbz` from `mbz: 8192 // seq`, which makes a point fit. Names can.
_BOOKKEEPING = re.compile(
    r"\b(\w*accum\w*|gas?|acc|gbs|global (batch|bs)|num micro\w*|lr|learning rate|warmup|iters?|epochs?"
    r"|steps?|seed|port|name|log|dir|tag)\b"
)
_SAVES_MEMORY = re.compile(
    r"\b([tpcsed]p|\w*parallel\w*|zero|stage|fsdp|shard\w*|offload\w*|recompute\w*|remat\w*|ac|ckpt"
    r"|checkpoint\w*|chunks?|splits?|nodes|gpus?|bits|precision|dtype|[bf][fp]|int|layers)\b"
)
_TAKES_MEMORY = re.compile(r"\b(\w*batch\w*|m?b[sz]z?|seq\w*|len|length|tokens|context|ctx|res|resolution)\b")


def small_first(submission: Submission, indices: list[int]) -> list[int]:
    def sizes(index: int) -> list[float]:
        params = submission.points[index].params
        return [_size(params.get(name)) or 0.0 for name in submission.memory_grows_with]

    return sorted(indices, key=sizes) if submission.memory_grows_with else indices


def bound_to_fail(
    submission: Submission, failed: int, verdict: Verdict, plan_of: Callable[[int], Plan]
) -> list[int]:
    """The points that would run out of GPU memory as this one did."""
    if verdict.cause != "gpu_oom" or verdict.advice == GPU_TAKEN:
        return []
    outline = _outline(plan_of(failed))
    return [index for index in ruled_out(submission, failed) if _outline(plan_of(index)) == outline]


def ruled_out(submission: Submission, failed: int) -> list[int]:
    """The points that differ from the failed one only by larger values, and by what merely follows them."""
    known, growing = submission.points[failed].params, submission.memory_grows_with

    def is_larger(params: dict[str, Any]) -> bool:
        differing = {name for name in params.keys() | known.keys() if params.get(name) != known.get(name)}
        sizes, derived = differing.intersection(growing), differing.difference(growing)
        if not (sizes and derived.issubset(submission.derived)):
            return False
        if not all(_exceeds(params.get(name), known.get(name)) for name in sizes):
            return False
        growth = math.prod(_ratio(float(params[name]), float(known[name])) for name in sizes)
        return all(_follows(name, known.get(name), params.get(name), growth) for name in derived)

    return [index for index, point in enumerate(submission.points) if is_larger(point.params)]


def _follows(name: str, old: Any, new: Any, growth: float) -> bool:
    """Whether a derived param changed in a way that cannot have freed memory. In doubt, the point runs."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return all(_follows(key, old[key], new[key], growth) for key in old if old[key] != new[key])
    old, new = str(old), str(new)
    if _NUMBER.sub("", old) != _NUMBER.sub("", new):  # a switch, or another choice
        return False
    # In a text such as `--tp 2`, each number has a name of its own.
    numbers = zip(_NUMBER.split(old), map(float, _NUMBER.findall(old)), map(float, _NUMBER.findall(new)))
    return all(
        before == after or _number_follows(f"{name} {text}", _ratio(after, before), growth)
        for text, before, after in numbers
    )


def _number_follows(name: str, change: float, growth: float) -> bool:
    words = " ".join(re.findall("[a-z]+", name.lower()))
    if _SAVES_MEMORY.search(words):
        return False
    if _BOOKKEEPING.search(words):
        return True
    if _TAKES_MEMORY.search(words):
        return change > 1
    return math.isfinite(growth) and (math.isclose(change, growth) or math.isclose(change * growth, 1))


def _outline(plan: Plan) -> object:
    """What a point runs and on how much, but for its numbers: an expression in place can be a switch too."""
    texts = [plan.files, *([group.command, group.env] for group in plan.groups)]
    text = json.dumps(texts).replace(plan.label, "")
    places = [(group.procs_per_node, group.replicas) for group in plan.groups]
    return (
        plan.nodes,
        plan.gpus_per_node,
        plan.gpu_type,
        plan.slurm.get("constraint"),
        places,
        _NUMBER.sub("", text),
    )


def _ratio(value: float, other: float) -> float:
    return value / other if other else math.inf


def _exceeds(value: Any, other: Any) -> bool:
    size, other_size = _size(value), _size(other)
    return size is not None and other_size is not None and size > other_size


def _size(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
