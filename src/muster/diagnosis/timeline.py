"""Follows a log from its start, and keeps the failures that were not overcome."""

from __future__ import annotations

from collections.abc import Iterable

from muster.diagnosis.clue import Clue
from muster.diagnosis.signature import Mark, Weight

_NEARBY_LINES = 6  # how closely word of a recovery follows its error
_TRACEBACK_LINES = 200
_FAR_LINES = 1000  # a step this long after the last stands for many: the sieve thins out repeats
_KEPT = 5000  # clues from each end of a flood


class Timeline:
    def __init__(self, clues: Iterable[Clue]) -> None:
        self.failures: list[Clue] = []
        self.places: list[Clue] = []
        self.finished = False  # the work was complete before the failures began
        self._steps = 0
        self._last_step_line = 0
        self._restarted_at: int | None = None  # how many failures came before the latest restart
        self._announced = False  # that restart was said in so many words
        self._preface: Clue | None = None  # a mark that bears on the next exception
        for clue in clues:
            if isinstance(clue.meaning, Mark):
                self._mark(clue)
            else:
                self._failure(clue)
            for kept in (self.failures, self.places):
                if len(kept) > 3 * _KEPT:
                    del kept[_KEPT:-_KEPT]
        for clue in self.failures:
            clue.age += self._steps

    def _failure(self, clue: Clue) -> None:
        preface = self._preface
        if clue.exception and preface and not clue.origin.differs_from(preface.origin):
            self._preface = None
            if clue.line - preface.line < _TRACEBACK_LINES:
                if preface.meaning is Mark.IGNORED:
                    return
                clue.chained = True
        # An attempt that fails anew replaces the last, unless it fails only for want of a dead peer.
        anew = clue.weight >= Weight.ERROR and clue.meaning not in ("rendezvous", "network")
        if anew and self._announced and any(old.fatal for old in self.failures[: self._restarted_at]):
            self._forget_last_attempt()
        clue.age = -self._steps
        self.failures.append(clue)

    def _mark(self, clue: Clue) -> None:
        mark = clue.meaning
        if mark is Mark.PROGRESS:
            self._steps += 10 if clue.line - self._last_step_line > _FAR_LINES and self._steps else 1
            self._last_step_line = clue.line
            self.finished = False
            self._preface = None
            if self._announced:
                self._forget_last_attempt()
            elif self._restarted_at is not None:
                # Either a new attempt, or another host's log joined on: what follows will tell.
                for old in self.failures[: self._restarted_at]:
                    old.superseded = True
                self._restarted_at = None
        elif mark is Mark.FINISH:
            self._finish()
        elif mark in (Mark.RESTART, Mark.START) and self.failures:
            self._restarted_at = len(self.failures)
            self._announced = self._announced or mark is Mark.RESTART
        elif mark is Mark.RECOVERY:
            self._recover(clue)
        elif mark is Mark.IGNORED or (mark is Mark.CHAIN and self._preface is None):
            self._preface = clue
        elif mark is Mark.PLACE:
            self.places.append(clue)

    def _finish(self) -> None:
        """A script prints its last words after a crash too, so a death needs work after it to be undone."""
        if self._restarted_at is not None:
            self._forget_last_attempt()
        if not any(clue.fatal and clue.age == -self._steps for clue in self.failures):
            self.failures.clear()
            self.finished = True

    def _recover(self, recovery: Clue) -> None:
        line = recovery.line
        while self.failures and line - (last := self.failures[-1]).line <= _NEARBY_LINES:
            if last.fatal or last.origin.differs_from(recovery.origin):
                break
            line = self.failures.pop().line
        if self.failures and self.failures[-1].fatal and "retry" in recovery.text.lower():
            self._restarted_at = len(self.failures)

    def _forget_last_attempt(self) -> None:
        del self.failures[: self._restarted_at]
        self._restarted_at, self._announced = None, False
