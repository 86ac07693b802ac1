"""Copying results and logs out of runs, as for a CI job's artifacts."""

from __future__ import annotations

import json
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path

from muster.api import runs
from muster.record.layout import COLLECTED_RECORD, RunFolder
from muster.record.local import LocalRun
from muster.runtime import transfer


def collect(names: Sequence[str], target: Path) -> list[LocalRun]:
    """One run goes into `target` itself, and each of several into a folder named by its id."""
    fetched = runs.fetch(names)
    for run in fetched:
        _collect(run, target if len(fetched) == 1 and not run.record.sweep else target / run.record.id)
    return fetched


def _collect(run: LocalRun, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    copies = {
        target / name: run.output / name
        for name in transfer.walk(str(run.output), transfer.without_checkpoints(run.plan))
    }
    folder = RunFolder(str(run.dir))
    attempts = folder.attempts()
    logs = {}
    for number in attempts:
        attempt = folder.attempt(number)
        place = "logs" if number == attempts[-1] else f"logs/attempt-{number}"
        logs.update({f"{place}/{task}.log": Path(attempt.log(task)) for task in attempt.tasks()})
    copies.update({target / name: source for name, source in logs.items()})
    for copy, source in copies.items():
        if not (copy.exists() and copy.samefile(source)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
    with tarfile.open(target / "logs.tar.gz", "w:gz", compresslevel=1) as archive:
        for name in logs:
            archive.add(target / name, name)
    (target / COLLECTED_RECORD).write_text(json.dumps(run.record.public(), indent=2) + "\n")
