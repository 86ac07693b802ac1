"""Removing a finished submission, but never its checkpoints."""

from __future__ import annotations

import contextlib
import os
import shutil

from muster.record import files
from muster.record.layout import SubmissionFolder
from muster.record.store import Store
from muster.runtime.status import Reader


def retire(store: Store) -> bool:
    """Take the next launch's number, as `rerun` would have to, and keep it if no run is live."""
    path = store.folder.launch(store.launch_count(1) + 1)
    # A full disk keeps `rerun` out as well, and is a good reason to clean.
    with contextlib.suppress(OSError):
        if not files.write_json(path, {"removed": True}, exclusive=True):
            return False
    if all(standing.record.done for standing in Reader().read([(store, None)])):
        return True
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    return False


def remove_submission(folder: str, keep: list[str]) -> bool:
    """Remove all below the folder but the paths in `keep`, and say whether any of those was there."""
    if os.path.basename(os.path.dirname(folder)) != "runs":
        return False
    kept = [path for path in map(os.path.normpath, keep) if os.path.lexists(path)]
    inside = [path for path in kept if f"{path}/".startswith(f"{folder}/")]
    with contextlib.suppress(FileNotFoundError):
        os.unlink(SubmissionFolder(folder).record)  # first, so that no reader meets half a submission
    _remove(folder, inside)
    return bool(inside)


def _remove(path: str, keep: list[str]) -> None:
    if path in keep:
        return
    if os.path.islink(path) or not os.path.isdir(path):
        if not any(kept.startswith(f"{path}/") for kept in keep):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
    elif below := [kept for kept in keep if kept.startswith(f"{path}/")]:
        for name in os.listdir(path):
            _remove(f"{path}/{name}", below)
    else:
        shutil.rmtree(path)
