"""Uploads to a folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from muster.results.upload.destination import Store


class Folder:
    files_per_batch = 0

    def __init__(self, store: Store) -> None:
        self._root = Path(store.name)

    def send(self, files: Mapping[str, Path], title: str) -> None:
        for name, source in files.items():
            target = self._root / name
            if not (target.is_file() and _version(target) == _version(source)):
                _copy_whole(source, target)


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _copy_whole(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".upload-{os.urandom(4).hex()}")
    try:
        shutil.copy2(source, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
