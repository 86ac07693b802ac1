"""Which saves may go. Each needs proof that it has been replaced, and in doubt it stays. Pure."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from muster.record.plan import Checkpoints
from muster.runtime.checkpoints.series import Save, Series, find_series


@dataclass
class Superseded:
    save: Save
    by: list[Save]


def superseded(saves: list[Save], checkpoints: Checkpoints, ranks: int = 1) -> list[Superseded]:
    """`saves` are those of every host, and `ranks` is how many processes may have written them."""
    if not checkpoints.keep:
        return []
    runs: dict[tuple[str, ...], list[Series]] = defaultdict(list)
    for series in find_series(saves, checkpoints.pattern, ranks):
        runs[series.run].append(series)
    steps = [step for run in runs.values() for step in _old_steps(run, checkpoints.keep)]
    held = {_key(save) for save in saves if save.marked or save.busy}
    held |= {_key(save) for run in runs.values() for series in run for save in series.best}
    while True:  # a step stays whole, with whatever it needs in turn
        steps = [step for step in steps if held.isdisjoint(_key(old.save) for old in step)]
        going = {_key(old.save) for step in steps for old in step}
        held = {(save.node, path) for save in saves if _key(save) not in going for path in save.needs}
        if held.isdisjoint(going):
            return [old for step in steps for old in step]


def _old_steps(run: list[Series], keep: int) -> Iterator[list[Superseded]]:
    """A step's parts (the model and the optimizer, each rank's file, each host's folder) go together,
    once `keep` later steps have replaced every one of them.
    """
    steps = sorted({step for series in run for step in series.saves}, reverse=True)
    for at, step in enumerate(steps):
        parts = [series.saves for series in run if step in series.saves]
        whole = (
            later
            for later in itertools.islice(steps, at)
            if all(later in part and _replaces(part[later], part[step]) for part in parts)
        )
        if len(newest := list(itertools.islice(whole, keep))) == keep:
            yield [Superseded(part[step], [part[later] for later in reversed(newest)]) for part in parts]


def _replaces(new: Save, old: Save) -> bool:
    """A save that was cut short, or that leaves the optimizer out, is smaller. Metadata varies a little."""
    is_as_large = new.files >= old.files and new.size >= old.size * 0.99 - 64 and (new.size or not old.size)
    return bool(is_as_large) and new.written >= old.written and not (new.busy or new.damaged)


def _key(save: Save) -> tuple[int, str]:
    return save.node, save.path
