"""Which saves may go. Each needs proof that it has been replaced, and in doubt it stays. Pure."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from muster.record.plan import Checkpoints
from muster.runtime.checkpoints.series import Save, Series, Step, find_series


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
        parts: dict[object, list[Series]] = defaultdict(list)  # each with its copies
        for series in (series for series in run if step in series.saves):
            save = series.saves[step]
            parts[(save.path, save.files, save.size) if save.inherited else _key(save)].append(series)
        whole = (
            later
            for later in itertools.islice(steps, at)
            if all(_replace(_saves(copies, [later]), copies[0].saves[step]) for copies in parts.values())
        )
        if len(newest := sorted(itertools.islice(whole, keep))) == keep:
            yield [
                Superseded(save, _saves(copies, newest))
                for copies in parts.values()
                for save in _saves(copies, [step])
            ]


def _saves(series: list[Series], steps: list[Step]) -> list[Save]:
    return [one.saves[step] for step in steps for one in series if step in one.saves]


def _replace(new: list[Save], old: Save) -> bool:
    """A retry gave every host all the shards of `old`, so the hosts' new saves are weighed together.

    A save that was cut short, or that leaves the optimizer out, is smaller. Metadata varies a little.
    """
    if not new or any(save.busy or save.damaged or save.written < old.written for save in new):
        return False
    files, size = sum(save.files for save in new), sum(save.size for save in new)
    return files >= old.files and size >= old.size * 0.99 - 64 and bool(size or not old.size)


def _key(save: Save) -> tuple[int, str]:
    return save.node, save.path
