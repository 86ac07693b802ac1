"""The conductor's copy of a run's output or working copy, into which the hosts' changes are merged."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from muster.record.layout import RunFolder
from muster.record.plan import Checkpoints
from muster.runtime import transfer
from muster.runtime.ssh.peer import Peer
from muster.runtime.ssh.replica import CODE, Folder, Stamp
from muster.runtime.working_copy import WorkingCopy

if TYPE_CHECKING:
    from muster.runtime.wire import Message

_INCOMING = f"{transfer.OWN_PREFIX}incoming"


@dataclass
class History:
    """What a conductor must know of a folder's past, whichever conductor saw it."""

    attempt: int = 0  # the newest that began
    before: dict[str, Stamp] = field(default_factory=dict)  # the files as that attempt found them
    written: list[str] = field(default_factory=list)  # or removed, by the attempts before it
    variants: dict[str, str] = field(default_factory=dict)  # each NAME.HOST, and its NAME
    apart: list[str] = field(default_factory=list)  # that attempt's hosts with another disk than this
    owing: list[str] = field(default_factory=list)  # those of them with files that may not have arrived
    silent: dict[str, int] = field(default_factory=dict)  # in which launch each last failed to answer
    behind: list[str] = field(default_factory=list)  # the run went on without their last changes


class MergedFolder(Folder):
    def __init__(
        self, kind: str, path: str, run: RunFolder, checkpoints: Checkpoints | None, history: History | None
    ) -> None:
        super().__init__(kind, path, checkpoints)
        self._run = run
        self.history = history or History(before=self._not_the_runs())

    def _not_the_runs(self) -> dict[str, Stamp]:
        """In an output that the job chose. Checkpoints there are what the run resumes from."""
        stamps = {} if self.path == self._run.output else self.stamps()
        checkpoints = set(self.checkpoints(stamps))
        return {name: stamp for name, stamp in stamps.items() if name not in checkpoints}

    def changed_in_attempt(self) -> set[str]:
        now, before = self.stamps(), self.history.before
        return {name for name in {*now, *before} if now.get(name) != before.get(name)}

    def written(self) -> set[str]:
        """The files that the run has written or removed, here or on a host whose changes have arrived."""
        if self.kind == CODE:
            difference = WorkingCopy(self._run).difference()
            return {*self.history.written, *difference.written, *difference.deleted}
        return {*self.history.written, *self.changed_in_attempt()}

    def begin(self, attempt: int, apart: list[str]) -> None:
        history = self.history
        history.written, history.before = sorted(self.written()), self.stamps()
        history.attempt, history.apart, history.owing = attempt, apart, list(apart)

    def pull(self, peer: Peer, changes: Message, leave: Collection[str], proceed: Callable[[], None]) -> None:
        """A host's file replaces that of an earlier attempt, and goes beside another of the same attempt."""
        changed = {name: stamp for name, stamp in changes["changed"].items() if name not in leave}
        if not changed:
            return
        written, before = self.written(), self.history.before

        def is_contested(name: str) -> bool:
            known = (None, before.get(name), changes["theirs"].get(name))
            return name in written and self.stamp(name) not in known

        gone = [name for name, stamp in changed.items() if not stamp]
        # In an output that the job chose, a file from before the run is each host's own.
        self.remove(n for n in gone if not is_contested(n) and (n in written or self.kind == CODE))
        arrived: dict[str, list[Stamp | None]] = {name: [None, None] for name in gone}
        wanted = {name: self._digest_if_alike(name, stamp) for name, stamp in changed.items() if stamp}
        pieces = peer.fetch(self.kind, wanted)

        def following() -> tuple[Message, bytes]:
            proceed()
            return next(pieces)

        for head, data in pieces:
            proceed()
            name, agrees = head["name"], True
            if head["is"] == "file" and is_contested(name):
                self.assemble((head, data), following, _INCOMING)
                agrees = self._keep_variant(name, peer.host)
            elif head["is"] == "file":
                self.assemble((head, data), following, name)
            arrived[name] = [changed[name], self.stamp(name) if agrees else None]
        self._drop_outdated_variants()
        peer.call(self.kind, "agree", arrived)

    def restore(self, peer: Peer, names: list[str]) -> None:
        """See to it that the next push brings back files that are gone from the host."""
        peer.call(self.kind, "adopt", dict.fromkeys(names))
        if self.kind == CODE:
            self.history.written += names

    def push(
        self, peer: Peer, changes: Message, names: Iterable[str], proceed: Callable[[], None]
    ) -> dict[str, Stamp | None]:
        """Send those that the host lacks, and return their stamps. Its own changes stay."""
        theirs, changed = changes["theirs"], changes["changed"]
        stamps = {name: self.stamp(name) for name in names if name not in changed}
        due = {name: stamp for name, stamp in stamps.items() if not stamp or stamp != theirs.get(name)}
        peer.call(self.kind, "remove", [name for name, stamp in due.items() if not stamp])
        for name in sorted(name for name, stamp in due.items() if stamp):
            peer.put(self, name, proceed)
        peer.call(self.kind, "flush")
        return due

    def _digest_if_alike(self, name: str, stamp: Stamp) -> str | None:
        """Hosts that share a disk with each other offer the same file."""
        own = self.stamp(name)
        return self.digest(name) if own and own[:2] == stamp[:2] else None

    def _keep_variant(self, name: str, host: str) -> bool:
        """Whether the file that has just come in is the same as the one here."""
        if self.digest(_INCOMING) == self.digest(name):
            os.unlink(f"{self.path}/{_INCOMING}")
            return True
        variant = f"{name}.{host.rpartition('@')[2]}"
        self.set_aside([variant], self.history.attempt)
        os.replace(f"{self.path}/{_INCOMING}", f"{self.path}/{variant}")
        self.history.variants[variant] = name
        return False

    def _is_as_before(self, name: str) -> bool:
        return self.stamp(name) == self.history.before.get(name)

    def _drop_outdated_variants(self) -> None:
        history = self.history
        for variant, name in list(history.variants.items()):
            if self._is_as_before(variant) and not self._is_as_before(name):
                self.set_aside([variant], history.attempt)
                del history.variants[variant]
