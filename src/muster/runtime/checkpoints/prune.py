"""Keep the newest checkpoints. Their layout is unknown, so every doubt is settled by keeping more."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from muster.record.plan import Checkpoints

_TRASH = ".muster-pruned-"
_UNFINISHED = re.compile(
    r"(?<![a-z])(tmp|temp|partial|incomplete|unfinished|in[_-]?progress|writing)(?![a-z])|\.part$",
    re.IGNORECASE,
)
_SHARD = re.compile(r"\d+-of-\d+|(?<![a-z])(?:rank|shard|node|[tpd]p)[_=-]?\d+", re.IGNORECASE)
_STEP = re.compile(r"(?:step|iter|iteration|update)s?[_=-]?(\d+)", re.IGNORECASE)
_CHECKPOINT_FOLDER = re.compile(r"^\d+$|ckpt|checkpoint|iter|step|epoch|model|snapshot", re.IGNORECASE)
_CHECKPOINT_FILE = re.compile(r"ckpt|checkpoint|\.(pth?|bin|safetensors|npz|pkl|h5|keras)$", re.IGNORECASE)
# Megatron's latest_checkpointed_iteration.txt, DeepSpeed's latest, TensorFlow's checkpoint, and the like.
_MARKER = re.compile(r"\.?(latest|last|best)|checkpoint$", re.IGNORECASE)
_MARKER_BYTES = 4096


@dataclass
class Saved:
    """One step's checkpoint: a folder, a file, or a file for each rank."""

    step: tuple[int, ...]
    paths: list[str] = field(default_factory=list)
    files: int = 0
    size: int = 0
    changed: float = 0.0
    unfinished: bool = False  # it holds a temporary file
    truncated: bool = False
    busy: bool = False
    marked: bool = False
    needs: set[str] = field(default_factory=set)  # what it links to or names as the best


def prune(checkpoints: Checkpoints, output: str, settled: bool = False, since: float = 0.0) -> list[str]:
    """Remove old checkpoints and return their paths.

    `settled` says that no task is running. What was written before `since` is of an earlier training.
    """
    if not checkpoints.keep:
        return []
    folder = os.path.realpath(os.path.join(output, checkpoints.dir))
    series = _find(folder, checkpoints.pattern)
    every = [saved for steps in series for saved in steps]
    parents = {os.path.dirname(path) for saved in every for path in saved.paths}
    _mark(every, {folder, *parents})
    if not settled:
        quiet_since = time.time() - min(max(checkpoints.every, 2.0), 120.0)
        writing = _open_for_writing(folder)
        for saved in every:
            saved.busy = saved.changed > quiet_since or _holds(saved, writing)
    old = [saved for steps in series for saved in expendable(steps, checkpoints.keep, since)]
    doomed = set(map(id, old))
    needed = {path for saved in every if id(saved) not in doomed for path in saved.needs}
    removed = [path for saved in old if not _holds(saved, needed) for path in saved.paths if _discard(path)]
    for parent in parents:
        _empty_trash(parent)
    return removed


def expendable(series: list[Saved], keep: int, since: float) -> list[Saved]:
    """An earlier training's higher steps never displace those of one that started again from a lower step."""
    own = set(map(id, _displaced([saved for saved in series if saved.changed >= since], keep)))
    return [saved for saved in _displaced(series, keep) if saved.changed < since or id(saved) in own]


def _displaced(series: list[Saved], keep: int) -> list[Saved]:
    """Of a series in step order, those that are older than its newest `keep` complete checkpoints."""
    complete = [at for at, saved in enumerate(series) if _complete(saved, series[max(at - 3, 0) : at])]
    if len(complete) < keep:
        return []
    return [
        saved for saved in series[: complete[-keep]] if not (saved.marked or saved.busy or saved.unfinished)
    ]


def _complete(saved: Saved, earlier: list[Saved]) -> bool:
    if saved.busy or saved.unfinished or saved.truncated:
        return False
    # A save that was cut short is smaller than those before it. Metadata varies by a few bytes.
    return all(
        saved.files >= other.files and saved.size >= other.size * 0.99 - 64 and (saved.size or not other.size)
        for other in earlier
    )


def _find(folder: str, pattern: str) -> list[list[Saved]]:
    """Names that differ only in their numbers form a series, so model_9.pt never displaces optim_8.pt."""
    series: dict[tuple[str, str], dict[tuple[int, ...], Saved]] = defaultdict(dict)
    for path in map(os.path.normpath, glob.glob(os.path.join(glob.escape(folder), pattern))):
        parent, name = os.path.split(path)
        if os.path.realpath(path) != path or not path.startswith(folder + os.sep) or os.path.ismount(path):
            continue
        looks_right = _CHECKPOINT_FOLDER if os.path.isdir(path) else _CHECKPOINT_FILE
        step = _step(name)
        if not step or _UNFINISHED.search(name) or (pattern == "*" and not looks_right.search(name)):
            continue
        saved = series[parent, re.sub(r"\d+", "#", name)].setdefault(step, Saved(step))
        saved.paths.append(path)
        try:
            _measure(saved, path)
        except OSError:  # it changed under us, or is not ours to read
            saved.unfinished = True
    return [[steps[step] for step in sorted(steps)] for steps in series.values()]


def _step(name: str) -> tuple[int, ...]:
    name = _SHARD.sub("", re.sub(r"\.[a-z]\w*$", "", name))
    return tuple(map(int, _STEP.findall(name) or re.findall(r"\d+", name)))


def _measure(saved: Saved, path: str) -> None:
    info = os.lstat(path)
    name = os.path.basename(path)
    saved.changed = max(saved.changed, info.st_mtime)
    saved.unfinished |= bool(_UNFINISHED.search(name))
    if stat.S_ISDIR(info.st_mode):
        for child in os.listdir(path):
            _measure(saved, os.path.join(path, child))
        return
    saved.files += 1
    if stat.S_ISLNK(info.st_mode):
        saved.needs.add(os.path.realpath(path))
    elif stat.S_ISREG(info.st_mode):
        saved.size += info.st_size
        if name.endswith((".pt", ".pth", ".ckpt", ".bin", ".npz")):
            saved.truncated |= _truncated_zip(path, info.st_size)
        elif name == "trainer_state.json":  # Hugging Face's Trainer loads the best one when it ends
            best = re.search(r'"best_model_checkpoint": "(?:[^"]*/)?([^"/]+)"', _head(path))
            if best:
                saved.needs.add(os.path.join(os.path.dirname(os.path.dirname(path)), best[1]))


def _truncated_zip(path: str, size: int) -> bool:
    """torch.save and numpy.savez write a zip file, whose closing record comes last."""
    with open(path, "rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return False
        file.seek(max(size - 1024, 0))
        return b"PK\x05\x06" not in file.read()


def _mark(every: list[Saved], folders: set[str]) -> None:
    """Protect whatever a link or a marker file beside the checkpoints points at."""
    targets: set[str] = set()
    words: set[str] = set()
    for path in (path for folder in folders for path in _children(folder)):
        if os.path.islink(path):
            targets.add(os.path.realpath(path))
        if _MARKER.match(os.path.basename(path)) and os.path.isfile(path):
            text = _head(path)
            if "\0" not in text:  # last.ckpt is a checkpoint, not a marker
                words.update(re.findall(r"[^\s\"',:/{}\ufeff]+", text))
    steps = {(int(word),) for word in words if word.isdecimal()}
    for saved in every:
        names = {os.path.basename(path) for path in saved.paths}
        names |= {name.partition(".")[0] for name in names}
        saved.marked = saved.step in steps or not words.isdisjoint(names) or _holds(saved, targets)


def _holds(saved: Saved, paths: set[str]) -> bool:
    return any((path + os.sep).startswith(own + os.sep) for own in saved.paths for path in paths)


def _open_for_writing(folder: str) -> set[str]:
    """A stalled writer changes no timestamp. Only this host's can be seen, and only where there is /proc."""
    paths = set()
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            path = os.readlink(descriptor)
            if path.startswith(folder) and os.lstat(descriptor).st_mode & stat.S_IWUSR:
                paths.add(path)
    return paths


def _discard(path: str) -> bool:
    """Rename first, so that an interrupted removal never leaves half a checkpoint under its name."""
    try:
        os.rename(path, os.path.join(os.path.dirname(path), _TRASH + os.urandom(6).hex()))
    except OSError:
        return False
    return True


def _empty_trash(folder: str) -> None:
    for path in _children(folder):
        if os.path.basename(path).startswith(_TRASH):
            shutil.rmtree(path, ignore_errors=True)  # never follows a link
            with contextlib.suppress(OSError):
                os.unlink(path)


def _children(folder: str) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        yield from (os.path.join(folder, name) for name in os.listdir(folder))


def _head(path: str) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        data = file.read(_MARKER_BYTES)
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", "replace")
    return ""
