"""The record of a script's `srun` calls, and the rule for which of them fail the run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from muster.record import codec, files
from muster.runtime.script.outline import Outline


@dataclass
class Step:
    args: list[int]  # fingerprints, because a command line can hold a secret
    lines: list[int]  # where the script called it, then the callers of that function; empty if unknown
    started: float
    ended: float | None = None  # None: still running when the script ended, or killed outright
    exit_code: int = 0
    excused: bool = False  # the script stopped it, or turned the check off
    setting: int = 0  # the fingerprint of its folder and environment
    logs: list[str] = field(default_factory=list)  # patterns for the files that took its output

    def save(self, path: str) -> None:
        files.write_json(path, codec.encode(self))


def load(folder: str) -> list[Step]:
    records = (files.read_json(f"{folder}/{name}") for name in os.listdir(folder) if name[0] != ".")
    return sorted((codec.decode(Step, record) for record in records if record), key=lambda step: step.started)


def hidden_failure(steps: Sequence[Step], outline: Outline) -> Step | None:
    """The first step to fail that the script neither stopped nor recovered from."""
    failed = [step for step in steps if step.exit_code and not step.excused]
    hidden = [step for step in failed if not _was_recovered(step, steps, outline)]
    return min(hidden, key=lambda step: step.ended or 0.0, default=None)


def _was_recovered(step: Step, steps: Sequence[Step], outline: Outline) -> bool:
    lines = step.lines or outline.likely_lines(step.args)
    reactions = [reaction for line in lines if (reaction := outline.reaction(line, step.args))]
    if any(reaction.ignores for reaction in reactions):
        return True
    for later in steps:
        if later.exit_code or later.ended is None or later.started < (step.ended or 0.0):
            continue
        later_lines = later.lines or outline.likely_lines(later.args)
        # An untested step in a loop that comes round again is the next piece of work, not a second try.
        is_repeat = (later.args, later.setting) == (step.args, step.setting)
        if is_repeat and (reactions or later_lines != lines):
            return True
        for reaction in reactions:
            if any(line in reaction.fallback for line in later_lines):
                return True
            if reaction.retries and later_lines == lines:
                return True
    return False
