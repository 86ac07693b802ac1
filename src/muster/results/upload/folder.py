"""Uploads to a folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from muster.record import copies
from muster.record.stamps import stamp
from muster.results.contents import Item
from muster.results.upload.destination import Store


class Folder:
    files_per_batch = 0

    def __init__(self, store: Store) -> None:
        self._root = Path(store.name)

    def send(self, files: Mapping[str, Item], title: str) -> dict[str, str]:
        copies.make_folders(self._root, {name: item.mode for name, item in files.items()})
        for name, item in files.items():
            there = stamp(self._root, name)
            if not (there and there.matches(stamp(item.path.parent, item.path.name))):
                copies.copy(item.path, self._root / name, item.mode)
        return {}
