"""Which of a run's files are uploaded, and under what names."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from muster.record.layout import RunFolder
from muster.record.plan import Checkpoints


def checkpoint_paths(output: Path, checkpoints: Checkpoints | None) -> list[Path]:
    if checkpoints is None:
        return []
    folder = (output / checkpoints.dir).resolve()
    return list(folder.glob(checkpoints.pattern)) if folder == output.resolve() else [folder]


def contents(run_dir: Path, output: Path, left_out: Collection[Path]) -> dict[str, Path]:
    """The output's files, the last attempt's logs in logs/, and earlier ones in logs/attempt-N/."""
    files = dict(_walk(output, "", {path.resolve() for path in left_out})) if output.exists() else {}
    folder = RunFolder(str(run_dir))
    attempts = folder.attempts()
    for number in attempts:
        attempt = folder.attempt(number)
        for task in attempt.tasks():
            name = f"logs/{task}.log"
            if number != attempts[-1] or name in files:
                name = f"logs/attempt-{number}/{task}.log"
            files[name] = Path(attempt.log(task))
    return files


def _walk(folder: Path, prefix: str, left_out: set[Path]) -> Iterator[tuple[str, Path]]:
    """A link to a folder is not followed: it usually leads to a data set, a checkpoint or a loop."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = Path(os.path.realpath(entry))
        if path in left_out or (entry.is_symlink() and not left_out.isdisjoint(path.parents)):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(path, f"{prefix}{entry.name}/", left_out)
        elif os.path.isfile(path):
            yield prefix + entry.name, path


def in_unicode(name: str) -> str:
    """A file's name may be any bytes, and an object's may not."""
    return os.fsencode(name).decode(errors="backslashreplace")
