"""A run's own copy of its snapshot: whole while the run lasts, and then only what the run changed.

A plan names its `workdir` in the snapshot, and the run starts at the same place in its copy. Filling and
trimming can both be cut short at any point and done again, and need neither locks nor hard links.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING

from muster.record import files
from muster.record.layout import Root, RunFolder
from muster.record.plan import Group, Plan
from muster.record.store import Store
from muster.record.submission import Submission

if TYPE_CHECKING:
    import tarfile

WHOLE, PARTIAL, TRIMMED = "whole", "partial", "trimmed"
_BYTECODE = "__pycache__"
_CACHE_TAG = "CACHEDIR.TAG"  # uv, pytest, cargo and others put it in folders that they can make again


def is_needed(plan: Plan, submission: Submission) -> bool:
    """A `workdir` outside the snapshot gives the run no way into it."""
    return bool(plan.code and f"{plan.workdir}/".startswith(f"{_snapshot(plan, submission)}/"))


def prepare(store: Store, index: int) -> None:
    """Make the run's copy whole on this machine, if it needs one."""
    plan = store.plan(index)
    if plan.code and is_needed(plan, store.submission):
        WorkingCopy(store.run(index)).fill(store.folder.root.archive(plan.code))


def relocated(plan: Plan, submission: Submission, run: str) -> Plan:
    """The plan as it is carried out, given the hosts' name for the run's folder.

    Containers see all of the working copy, also when the `workdir` is only a part of it.
    """
    if not is_needed(plan, submission):
        return plan
    copy = RunFolder(run).working_copy

    def mounted(group: Group) -> Group:
        if not group.container or group.container.exec or ":" in copy:
            return group
        mounts = [f"{copy}:{copy}", *group.container.mounts]
        return dataclasses.replace(group, container=dataclasses.replace(group.container, mounts=mounts))

    return dataclasses.replace(
        plan,
        workdir=copy + plan.workdir[len(_snapshot(plan, submission)) :],
        run=plan.run and mounted(plan.run),
        services=list(map(mounted, plan.services)),
        hooks=list(map(mounted, plan.hooks)),
    )


def _snapshot(plan: Plan, submission: Submission) -> str:
    return os.path.normpath(Root(submission.cluster.root or "").code(plan.code or ""))


@dataclasses.dataclass
class Difference:
    """Between a folder and a snapshot, as relative paths. Caches count for nothing."""

    same: list[str]
    written: list[str]
    deleted: list[str]


class WorkingCopy:
    def __init__(self, run: RunFolder) -> None:
        self.run, self.path = run, run.working_copy
        record = files.read_json(run.working_copy_state) or {}
        self.state: str | None = record.get("state")  # None until it is first filled
        self.archive: str = record.get("archive", "")
        self.deleted: list[str] = record.get("deleted", [])  # by the run; known unless the copy is whole

    def make_folder(self) -> None:
        files.make_folder(self.run.path)
        os.makedirs(self.run.work, 0o700, exist_ok=True)
        files.make_folder(self.path)

    def fill(self, archive: str) -> None:
        """Add the snapshot's files to those that the run has changed, except those that it has deleted."""
        from muster.runtime.transfer import extract

        if self.state == WHOLE:
            return
        self.make_folder()
        self.archive, deleted = archive, set(self.deleted)
        self._record(PARTIAL)
        for members, member in _members(archive):
            if member.name not in deleted and not os.path.lexists(path := f"{self.path}/{member.name}"):
                extract(members, member, path)
        self._record(WHOLE)

    def trim(self) -> None:
        """Remove what the run did not change."""
        import shutil

        from muster.runtime.transfer import remove

        if self.state in (None, TRIMMED):
            return
        difference = self.difference()
        self.deleted = difference.deleted
        self._record(PARTIAL)
        for parent, folders, _ in os.walk(self.path):
            if _BYTECODE in folders:
                folders.remove(_BYTECODE)
                shutil.rmtree(f"{parent}/{_BYTECODE}", ignore_errors=True)
        linked = self._link_targets(difference.written)
        for name in (name for name in difference.same if name not in linked):
            with contextlib.suppress(PermissionError):  # the run has made its folder read-only
                remove(self.path, name)
        self._record(TRIMMED)

    def written(self) -> list[str]:
        return self.difference().written

    def difference(self) -> Difference:
        if self.state in (None, TRIMMED) or not os.path.exists(self.archive):
            return Difference([], list(contents(self.path)), self.deleted)
        found = compare(self.path, self.archive)
        return found if self.state == WHOLE else dataclasses.replace(found, deleted=self.deleted)

    def _link_targets(self, written: list[str]) -> set[str]:
        """The files that links of the run lead to, as after `ln -s $PWD/config.yaml $MUSTER_OUTPUT`."""
        from muster.runtime.transfer import entries

        links = [
            f"{self.run.output}/{name}"
            for name, info in entries(self.run.output)
            if stat.S_ISLNK(info.st_mode)
        ]
        links += filter(os.path.islink, (f"{self.path}/{name}" for name in written))
        return {os.path.relpath(os.path.realpath(link), os.path.realpath(self.path)) for link in links}

    def _record(self, state: str) -> None:
        record = {"state": state, "archive": self.archive, "deleted": self.deleted}
        files.write_json(self.run.working_copy_state, record)
        self.state = state


def contents(folder: str) -> dict[str, os.stat_result]:
    """Its files and links, without caches."""
    from muster.runtime.transfer import entries

    found = dict(entries(folder, [_BYTECODE, f"*/{_BYTECODE}"]))
    caches = tuple(name[: -len(_CACHE_TAG)] for name in found if name.endswith(f"/{_CACHE_TAG}"))
    return {name: info for name, info in found.items() if not name.startswith(caches)}


def compare(folder: str, archive: str) -> Difference:
    """By content: an edit may keep a file's size and time."""
    found, difference = contents(folder), Difference([], [], [])
    for members, member in _members(archive):
        path = f"{folder}/{member.name}"
        if info := found.pop(member.name, None):
            is_same = _is_same(members, member, path, info)
            (difference.same if is_same else difference.written).append(member.name)
        elif (
            not os.path.isfile(path) or os.path.realpath(path) != f"{os.path.realpath(folder)}/{member.name}"
        ):
            difference.deleted.append(member.name)  # rather than a cache that came with the snapshot
    difference.written = sorted([*difference.written, *found])
    return difference


def _is_same(members: tarfile.TarFile, member: tarfile.TarInfo, path: str, info: os.stat_result) -> bool:
    if member.issym() or stat.S_ISLNK(info.st_mode):
        return stat.S_ISLNK(info.st_mode) and os.readlink(path) == member.linkname
    if info.st_size != member.size or (info.st_mode ^ member.mode) & stat.S_IXUSR:
        return False
    original = members.extractfile(member)
    with contextlib.suppress(FileNotFoundError, PermissionError), open(path, "rb") as file:
        return bool(original and original.read() == file.read())
    return False


def _members(archive: str) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    import tarfile

    try:
        with tarfile.open(archive) as members:
            for member in members:
                yield members, member
    except (tarfile.TarError, EOFError) as error:
        raise OSError(errno.EBADMSG, f"the snapshot is damaged ({error})", archive) from None
