"""A run whose files can be read on this machine."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from muster.record.layout import RunFolder
from muster.record.outcome import RunRecord
from muster.record.plan import Plan


@dataclass
class LocalRun:
    record: RunRecord
    plan: Plan
    dir: Path
    output: Path

    def logs(self) -> list[list[Path]]:
        """The tasks' logs in rank order, for each attempt from the oldest."""
        folder = RunFolder(str(self.dir))
        return [
            [Path(attempt.log(task)) for task in attempt.tasks()]
            for attempt in map(folder.attempt, folder.attempts())
        ]
