"""Cancelling runs, and removing old ones."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from muster.api import home
from muster.api.home import Selection
from muster.api.watch import Seen, Watch
from muster.backends import connection
from muster.record import codec
from muster.record.errors import MusterError, Unreachable
from muster.record.layout import SubmissionFolder
from muster.record.plan import Plan

_REMINDER = 10.0


def select_to_cancel(names: Sequence[str]) -> list[Selection]:
    """A name means its one live submission, and is refused when it has several."""
    chosen = []
    for name in names:
        candidates = home.candidates(name)
        live = (
            {run.submission.id for run in Watch(candidates).look() if not run.record.done}
            if candidates[1:]
            else ()
        )
        if len(live) > 1:
            raise MusterError(
                f"several live submissions are named {name!r}: {', '.join(sorted(live))}; give an id"
            )
        chosen.append(next((each for each in candidates if each.submission.id in live), candidates[-1]))
    return home.merge(chosen)


def cancel(selections: Sequence[Selection]) -> None:
    """Ask, without waiting for the runs to end."""
    for selection in selections:
        submission = selection.submission
        connection.agent(submission.head, submission.cluster).cancel(submission.folder, selection.indices)


class Cancelling(Watch):
    """Cancels runs and watches them end. One that was launched just after the request is asked again."""

    def __init__(self, selections: Sequence[Selection]) -> None:
        cancel(selections)
        super().__init__(selections)
        self._asked = time.monotonic()

    def look(self) -> list[Seen]:
        runs = super().look()
        if time.monotonic() - self._asked > _REMINDER:
            # Not those with a verdict: that would stop the hooks that the cancel itself set off.
            unended = (run for run in runs if run.record.state in ("queued", "running"))
            live = (Selection(run.submission, [run.index]) for run in unended)
            with contextlib.suppress(Unreachable):
                cancel(home.merge(live))
            self._asked = time.monotonic()
        return runs


@dataclass
class Cleaned:
    id: str
    removed: bool
    note: str | None = None


def clean(names: Sequence[str], older_than: float, dry_run: bool) -> Iterator[Cleaned]:
    """Remove the named submissions, or all that ended more than `older_than` seconds ago."""
    selections = home.select(names) if names else list(map(Selection.whole, home.submissions()))
    for selection in selections:
        if len(selection.indices) < len(selection.submission.points):
            raise MusterError(f"a sweep is removed as a whole: name {selection.submission.id}")
    horizon = time.time() - (0 if names else older_than)
    for selection in (each for each in selections if each.submission.created <= horizon):
        submission = selection.submission
        records = [run.record for run in Watch([selection]).look()]
        if live := next((record for record in records if not record.done), None):
            yield Cleaned(submission.id, False, f"it is {live.state}")
        elif not names and any(upload["state"] != "done" for record in records for upload in record.uploads):
            yield Cleaned(submission.id, False, "an upload is not done; `muster sync` it, or name it here")
        elif names or all((record.ended or 0) <= horizon for record in records):
            yield Cleaned(submission.id, True) if dry_run else _remove(selection)


def _remove(selection: Selection) -> Cleaned:
    submission = selection.submission
    agent = connection.agent(submission.head, submission.cluster)
    folder = SubmissionFolder(submission.folder)
    keep = []
    for index, plain in zip(selection.indices, agent.plans(folder.path, selection.indices), strict=True):
        plan, own = codec.decode(Plan, plain), folder.run(index if submission.sweep else None).output
        keep += [plan.output] if plan.output != own else []
        keep += [f"{own}/{plan.checkpoints.dir}"] if plan.checkpoints else []
    kept = agent.clean(folder.path, keep)
    if kept is None:
        return Cleaned(submission.id, False, "another command has just taken it up")
    note = home.folder_of(submission)
    if os.path.exists(note.record) and not os.path.exists(note.plans):
        shutil.rmtree(note.path)
    return Cleaned(submission.id, True, f"its checkpoints stay in {folder.path}" if kept else None)
