"""Which saves are steps of one series, judged from all their names together. Pure."""

from __future__ import annotations

import functools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from muster.record.checkpoint_names import Name, Role, best_of, parse

_YEAR, _MONTH, _DAY = r"[23]\d", "(0[1-9]|1[012])", r"(0[1-9]|[12]\d|3[01])"
_SHORT_DATE = re.compile(f"({_YEAR})?{_MONTH}{_DAY}|20{_YEAR}{_MONTH}?")
_ONE_SAVE = 300.0  # seconds within which the ranks' files of one save are taken to be written

Step = tuple[float, ...]  # the epoch, the step and the like, the coarsest first


@dataclass
class Save:
    """A file or a folder that may be a checkpoint, or one rank's part of one."""

    path: str  # relative to the checkpoints' folder
    node: int = 0
    is_folder: bool = False
    files: int = 0
    size: int = 0
    written: float = 0.0  # its newest file's time, by its own host's clock
    numbered_by_step: bool = False  # its framework is known, and puts only counters in names
    inherited: bool = False  # from an earlier attempt, so other hosts may have been given copies
    damaged: bool = False  # a file in it was cut short
    busy: bool = False  # it may still be being written
    marked: bool = False  # something outside any save points at it
    needs: list[str] = field(default_factory=list)  # the saves that it links to, or names as the best


@dataclass
class Series:
    """Saves on one host whose names differ only in their step, and in metrics."""

    run: tuple[str, ...]  # its seed, fold and the like
    saves: dict[Step, Save]
    best: list[Save]


def find_series(saves: Iterable[Save], pattern: str, ranks: int) -> Iterator[Series]:
    """A save whose name holds no step is in none."""
    prefix = re.split(r"[*?[]", os.path.basename(pattern))[0]
    alike: dict[object, list[tuple[Name, Save]]] = defaultdict(list)
    for save in saves:
        folder, base = os.path.split(save.path)
        name = parse(base, prefix)
        alike[folder, name.texts, tuple(number.role for number in name.numbers)].append((name, save))
    for group in alike.values():
        if counters := _counters(group, ranks):
            yield from _split(group, counters)


def _counters(group: list[tuple[Name, Save]], ranks: int) -> list[int]:
    """Which of the numbers in these names give the step, the coarsest first."""

    def places(*roles: Role) -> list[int]:
        return [at for role in roles for at, number in enumerate(group[0][0].numbers) if number.role is role]

    def periodic(*roles: Role) -> list[int]:
        return [at for at in places(*roles) if _is_periodic({int(n.numbers[at].value) for n, _ in group})]

    if places(Role.STEP):
        return places(Role.EPOCH, Role.STEP, Role.AMOUNT)
    if places(Role.EPOCH):
        return places(Role.EPOCH) + periodic(Role.BATCH) + places(Role.AMOUNT)
    unlabelled = places(Role.CHECKPOINT, Role.BARE)
    if all(save.numbered_by_step for _, save in group):
        return unlabelled
    if any(all(_SHORT_DATE.fullmatch(name.numbers[at].digits) for name, _ in group) for at in unlabelled):
        return []
    if len(regular := periodic(Role.CHECKPOINT, Role.BARE)) == 1:
        return regular
    if len(unlabelled) == 1 and places(Role.CHECKPOINT) and not _may_be_ranks(group, unlabelled[0], ranks):
        return unlabelled
    return []


def _is_periodic(values: set[int]) -> bool:
    """Whether they read like a save every so many steps, as ranks, sizes and seeds seldom do."""
    ordered = sorted(values)
    gaps = [later - earlier for earlier, later in zip(ordered, ordered[1:])]
    regular = ordered[:-1] if len(ordered) > 2 else ordered  # the last save comes when training ends
    for offset in (0, 1, -1) if gaps else ():
        interval = functools.reduce(math.gcd, (value + offset for value in regular))
        is_power_of_two = not interval & (interval - 1)
        if interval % 10 == 0 or (gaps.count(interval) > 1 and not is_power_of_two):
            return True
    return False


def _may_be_ranks(group: list[tuple[Name, Save]], at: int, ranks: int) -> bool:
    """Whether the numbers of `checkpoint_N` may be ranks or shards."""
    values = [name.numbers[at].value for name, _ in group]
    like_shards = any(name.numbers[at].digits.startswith("0") and not save.is_folder for name, save in group)
    if max(values) >= ranks and not like_shards:
        return False
    times = [written for _, written in sorted(zip(values, (save.written for _, save in group)))]
    return times != sorted(times) or times[-1] - times[0] < _ONE_SAVE


def _split(group: list[tuple[Name, Save]], counters: list[int]) -> Iterator[Series]:
    """Every number but the step and the metrics tells one series from another."""
    roles = [number.role for number in group[0][0].numbers]
    metrics = [
        at
        for at, role in enumerate(roles)
        if role is Role.METRIC or (role is Role.DECIMAL and at > max(counters))
    ]
    others = [at for at in range(len(roles)) if at not in counters and at not in metrics]
    apart: dict[object, list[tuple[Name, Save]]] = defaultdict(list)
    for name, save in group:
        apart[save.node, tuple(name.numbers[at].digits for at in others)].append((name, save))
    for members in apart.values():
        by_step: dict[Step, list[Save]] = defaultdict(list)
        for name, save in members:
            by_step[tuple(name.numbers[at].value for at in counters)].append(save)
        if len(by_step) < len(members):  # one step twice: several trainings, which nothing tells apart
            continue
        path = parse(members[0][1].path)
        yield Series(
            run=tuple(number.digits for number in path.numbers if number.role is Role.RUN),
            saves={step: save for step, [save] in by_step.items()},
            best=[save for at in metrics for save in _best(members, at)],
        )


def _best(members: list[tuple[Name, Save]], at: int) -> list[Save]:
    """All that tie, since the name's figure is rounded. NeMo writes 0 until it has validated."""
    values = [name.numbers[at].value for name, _ in members]
    if not any(values):
        return []
    metric = members[0][0].numbers[at]
    best = best_of(metric, values) | best_of(metric, list(filter(None, values)))
    return [save for value, (_, save) in zip(values, members) if value in best]
