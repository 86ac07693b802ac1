"""Which of a run's files are uploaded or collected, and under what names."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from muster.record import copies, outputs
from muster.record.layout import RunFolder
from muster.record.ledger import OwnFiles
from muster.record.masking import Mask
from muster.record.outputs import Listing

FOREIGN = "not written by this run"


@dataclass
class Item:
    path: Path
    mode: int
    noted_as: str = (
        ""  # its name among the places of secrets; empty for one that was masked as it was written
    )
    text: str | None = None  # in place of the file's

    def is_covered_by(self, mask: Mask) -> bool:
        return not self.noted_as or mask.covers(self.path, self.noted_as)

    def masked(self, mask: Mask, scratch: Path) -> Item:
        """Itself, or where it holds a secret, a copy at `scratch`."""
        if self.text is None and not mask.spans(self.path, self.noted_as):
            return self
        self.copy(scratch, mask)
        return Item(scratch, scratch.stat().st_mode & 0o777)

    def copy(self, target: Path, mask: Mask) -> None:
        if self.text is None:
            copies.copy(self.path, target, self.mode, mask.spans(self.path, self.noted_as))
        else:
            with copies.replacing(target, self.mode) as file:
                file.write(mask.data(self.text.encode(errors="replace")))


@dataclass
class Contents:
    """The job's own files keep their names. Whatever Muster adds takes a name that is free."""

    files: dict[str, Item] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # name -> why
    own: list[str] = field(default_factory=list)  # the output's files that a report may read
    logs: list[list[str]] = field(default_factory=list)  # for each attempt, from the oldest
    _folders: set[str] = field(default_factory=set)

    def add(self, name: str, item: Item) -> None:
        self.files[name] = item
        self._folders.update(_parents(name))

    def add_folder(self, name: str, folder: Path, listing: Listing, noted_as: str) -> None:
        name = self.free(numbered(name))
        for file in listing.files:
            self.add(f"{name}/{file.name}", Item(folder / file.name, file.mode, f"{noted_as}/{file.name}"))
        self.left_out.update({f"{name}/{inner}": why for inner, why in listing.left_out.items()})

    def free(self, names: Iterable[str]) -> str:
        return next(
            name
            for name in names
            if name not in self._folders and self.files.keys().isdisjoint([name, *_parents(name)])
        )


def contents(own: OwnFiles, *, checkpoints: bool = False, skip: Mapping[str, str] | None = None) -> Contents:
    """The output's files, the last attempt's logs in logs/, and earlier ones in logs/attempt-N/."""
    found, allowed = Contents(), outputs.run_reach(str(own.run))
    folder = RunFolder(str(own.run))
    if attempts := folder.attempts():  # else the output holds nothing of this run
        _add_output(found, own, checkpoints, skip, allowed if own.output.is_relative_to(own.run) else 0o777)
    for number in attempts:
        attempt, names = folder.attempt(number), []
        for task in attempt.tasks():
            places = [*(["logs"] if number == attempts[-1] else []), f"logs/attempt-{number}"]
            spare = (f"{name}/attempt-{number}" for name in numbered("muster-logs"))
            names.append(found.free(f"{place}/{task}.log" for place in itertools.chain(places, spare)))
            found.add(names[-1], Item(Path(attempt.log(task)), os.stat(attempt.log(task)).st_mode & allowed))
        found.logs.append(names)
    return found


def _add_output(
    found: Contents, own: OwnFiles, checkpoints: bool, skip: Mapping[str, str] | None, allowed: int
) -> None:
    """A result goes as the run left it, whatever has become of it since."""
    listing = outputs.listing(str(own.output), None if checkpoints else own.plan.checkpoints, skip)
    found.left_out.update(listing.left_out)
    results = own.results()
    for file in listing.files:
        if own.is_foreign(file.name) and own.is_result(file.name):
            found.left_out[file.name] = FOREIGN
            continue
        text = results[file.name].text if file.name in results else None
        found.add(file.name, Item(own.output / file.name, file.mode & allowed, f"output/{file.name}", text))
        found.own += [] if own.is_foreign(file.name) or file.name in own.plan.files else [file.name]
    for name, result in results.items():
        if result.mode is not None and listing.left_out.keys().isdisjoint([name, *_parents(name)]):
            found.own += [] if name in found.files else [name]
            now = found.files[name].mode if name in found.files else allowed
            found.add(name, Item(result.path, result.mode & now))


def numbered(name: str) -> Iterator[str]:
    """`logs.tar.gz`, `logs.1.tar.gz`, ..."""
    yield name
    stem, dot, suffixes = name.partition(".")
    yield from (f"{stem}.{number}{dot}{suffixes}" for number in itertools.count(1))


def _parents(name: str) -> Iterator[str]:
    while name := os.path.dirname(name):
        yield name
