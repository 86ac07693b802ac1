"""Which part of a run's output is checkpoints."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator

from muster.record.plan import Checkpoints

ANY = "*"  # the pattern of a job that gave none
# Megatron's latest_checkpointed_iteration.txt, DeepSpeed's latest, TensorFlow's checkpoint.
_POINTER = re.compile(r"(latest|last)([_-](checkpoint|ckpt)[a-z_]*)?(\.txt)?|checkpoint", re.IGNORECASE)
_SAYS_SO = re.compile(r"ckpt|chkpt|checkpoint", re.IGNORECASE)
_SUGGESTS = re.compile(
    r"(?:(?:model|weights|state|snapshot|optim|optimizer|global|last|latest)[_.=-]?)*"
    r"(?:(?:(?:step|iter|iteration|update|epoch|ep)s?[_=-]?)?\d+(?![a-z\d])|(?:last|latest|snapshot)(?![a-z]))",
    re.IGNORECASE,
)
_WEIGHTS = re.compile(
    r"\.(pth?|ckpt|bin|safetensors|distcp|h5|hdf5|keras|msgpack|nemo|pdparams|pth\.tar|data-\d+-of-\d+)$"
    r"|^_(CHECKPOINT_)?METADATA$",
    re.IGNORECASE,
)
_DOCUMENT = re.compile(
    r"\.(jsonl?|csv|tsv|txt|log|out|err|md|ya?ml|html|png|jpe?g|gif|svg|pdf|mp4|wav|parquet|py|sh)$|tfevents",
    re.IGNORECASE,
)
_ABOUT = re.compile(r"eval|result|metric|predict|sample|report|plot|(?<![a-z])logs?(?![a-z])", re.IGNORECASE)


def paths(checkpoints: Checkpoints, output: str) -> list[str]:
    """The files and folders that are checkpoints, relative to the output. None lies inside another.

    Where checkpoints lie among the other output, whatever is in doubt is other output.
    """
    if has_own_folder(checkpoints, output):
        return [os.path.normpath(checkpoints.dir)]
    found = _search(output) if checkpoints.pattern == ANY else matches(output, checkpoints.pattern)
    names = {os.path.relpath(path, output) for path in found}
    return sorted(name for name in names if names.isdisjoint(_parents(name)))


def has_own_folder(checkpoints: Checkpoints, output: str) -> bool:
    return os.path.realpath(os.path.join(output, checkpoints.dir)) != os.path.realpath(output)


def matches(folder: str, pattern: str) -> list[str]:
    inside = os.path.join(os.path.abspath(folder), "")
    found = map(os.path.abspath, glob.glob(os.path.join(glob.escape(folder), pattern)))
    return [path for path in found if path.startswith(inside)]


def is_checkpoint(path: str) -> bool:
    name = os.path.basename(path)
    if not os.path.isdir(path):
        if _SAYS_SO.search(name):
            return not _DOCUMENT.search(name)
        return bool(_SUGGESTS.match(name) and _WEIGHTS.search(name))
    if _SAYS_SO.search(name) and not _ABOUT.search(name):
        return True
    return bool(_SUGGESTS.match(name)) and any(
        _WEIGHTS.search(file) for _, _, files in os.walk(path) for file in files
    )


def children(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder)]
    except OSError:
        return []


def _search(folder: str) -> Iterator[str]:
    entries = [path for path in children(folder) if not os.path.basename(path).startswith(".")]
    found = set(filter(is_checkpoint, entries))
    for path in entries:
        if path in found or (found and _POINTER.fullmatch(os.path.basename(path))):
            yield path
        elif not os.path.islink(path):
            yield from _search(path)


def _parents(name: str) -> Iterator[str]:
    while name := os.path.dirname(name):
        yield name
