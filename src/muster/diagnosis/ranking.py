"""Tells the root cause from its echoes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from muster.diagnosis.clue import Clue
from muster.diagnosis.signature import Weight
from muster.diagnosis.statuses import SIGKILLED

_SURVIVED_STEPS = 2  # one more step may have been on its way already
_BUFFERED_STEPS = 8  # or a few, in another rank's buffer
_STOPS = frozenset({"time_limit", "preempted", "node_failure", "cancelled"})
_SURVIVABLE = frozenset(
    {"environment", "disk", "network", "rendezvous", "numerics", "gpu_oom", "shared_memory"}
)
# Unlike a RuntimeError, these are hardly ever another failure in disguise.
_PLAIN_BUGS = frozenset(
    {
        "AssertionError",
        "AttributeError",
        "FileNotFoundError",
        "IndexError",
        "KeyError",
        "NameError",
        "NotImplementedError",
        "SyntaxError",
        "TypeError",
        "UnboundLocalError",
        "ValueError",
        "ZeroDivisionError",
    }
)


def root_cause(failures: Sequence[Clue], *, finished: bool = False, died: bool = False) -> Clue | None:
    """The clue that best explains a log, or None if it shows no failure.

    `finished`: the work was complete before these. `died`: the program is known to have failed.
    """
    recent = [clue for clue in failures if clue.age < _SURVIVED_STEPS or clue.weight is Weight.SITE]
    if not (died or any(_shows_failure(clue, finished) for clue in recent)):
        recent = []
    best = _heaviest(recent)
    if best is None or is_echo(best):
        # Other ranks can work on after one has died, so look further back.
        older = [clue for clue in failures if clue.age >= _SURVIVED_STEPS and _still_counts(clue, best, died)]
        return _heaviest([*older, *recent])
    return best


def is_echo(clue: Clue) -> bool:
    """Whether this is what a process says when the trouble lies with another."""
    return clue.weight <= Weight.HINT or (clue.weight is Weight.WAIT and clue.meaning not in _STOPS)


def _shows_failure(clue: Clue, finished: bool) -> bool:
    if clue.fatal:
        return True
    if finished:  # peers leave and servers are stopped
        return clue.weight >= Weight.ERROR and clue.meaning not in ("network", "rendezvous")
    return clue.weight is not Weight.HINT and (clue.age == 0 or clue.exception is not None)


def _still_counts(old: Clue, recent: Clue | None, died: bool) -> bool:
    if old.superseded and (recent is None or recent.weight is Weight.WAIT):
        return False
    if old.fatal:
        return True
    if old.exception is None or old.logged:
        return False
    if recent is None:
        return not died and old.meaning != "user_error"
    return old.age <= _BUFFERED_STEPS and (recent.status is None or recent.origin.local is not None)


def _heaviest(clues: Sequence[Clue]) -> Clue | None:
    clues = _without_survived(_without_complaints(_without_aftermath(clues)))
    best = max(clues, key=lambda clue: clue.weight, default=None)
    if best and best.meaning == "unknown":  # an exit status says a little more
        return next((clue for clue in clues if clue.status), best)
    return best


def _without_aftermath(clues: Sequence[Clue]) -> list[Clue]:
    """Drop what a process suffers because it was being stopped, or had given up on a collective."""
    kept: list[Clue] = []
    stopped = exited = False
    timed_out: set[int | None] = set()
    for clue in clues:
        if clue.meaning == "cancelled" and exited:  # the launcher is clearing up after a failure
            clue = replace(clue, weight=Weight.SYMPTOM)
        is_report = clue.meaning in _STOPS or clue.weight >= Weight.HARDWARE
        is_report = is_report or (clue.fatal and clue.weight is Weight.ROOT and not clue.exception)
        if stopped and not is_report:
            continue
        gave_up = clue.origin.rank in timed_out and (clue.origin.rank is not None or not clue.exception)
        if not is_report and (gave_up or (timed_out and clue.status)) and clue.meaning != "network":
            continue
        if clue.status == SIGKILLED and any(old.meaning == "cancelled" for old in kept[-20:]):
            continue
        kept.append(clue)
        stopped = stopped or (clue.meaning in _STOPS and clue.weight >= Weight.STOP and clue.age == 0)
        exited = exited or (clue.status is not None and clue.meaning != "cancelled")
        if clue.meaning == "collective_timeout" and clue.weight is Weight.WAIT:
            timed_out.add(clue.origin.rank)
    return kept


def _without_complaints(clues: Sequence[Clue]) -> list[Clue]:
    """Start-up is full of missing commands and libraries that stop nothing. A real one is the next to die."""
    kept: list[Clue] = []
    ended_otherwise = False
    for clue in reversed(clues):
        if clue.meaning != "environment":
            if clue.weight >= Weight.STOP or clue.status:
                ended_otherwise = clue.weight >= Weight.STOP and clue.meaning not in ("rendezvous", "crash")
        elif ended_otherwise and not (clue.exception or clue.fatal or clue.weight is Weight.SITE):
            continue
        kept.append(clue)
    return kept[::-1]


def _without_survived(clues: Sequence[Clue]) -> list[Clue]:
    """A process that dies of a plain bug has lived through whatever it complained of before."""
    for at, bug in enumerate(clues):
        if bug.meaning == "user_error" and bug.exception in _PLAIN_BUGS and not (bug.chained or bug.logged):
            return [*(clue for clue in clues[:at] if not _was_survived(clue, bug)), *clues[at:]]
    return list(clues)


def _was_survived(clue: Clue, bug: Clue) -> bool:
    if clue.fatal or clue.meaning not in _SURVIVABLE or clue.origin.differs_from(bug.origin):
        return False
    return clue.weight is not Weight.SITE and (
        clue.exception is None or clue.origin == bug.origin or bug.fatal
    )
