"""Works out from a shell's reports which commands ran, and with which status each ended.

Bash reports before each simple command, in the shell or subshell that is about to start it. The statuses in a
report are those of the last pipeline that ended there, so the script's outline must say whose they are.
"""

from __future__ import annotations

import os
import re
from collections import OrderedDict

from muster.runtime.shell.outline import Outline
from muster.runtime.shell.programs import program_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Hashable

    from muster.runtime.shell.outline import Command

_REMEMBERED = 4096  # commands; a loop may run for weeks
_LARGEST_SCRIPT = 1 << 20
_SETS_VARIABLES = ("", "for", "read", "local", "declare", "let", "unset", "mapfile")
_SETS_EVERYTHING = ("export", "source", ".", "module", "conda", "set", "shift")


class Report:
    def __init__(self, fields: list[str]) -> None:
        self.id, self.previous, self.process, depth, self.source, line, statuses, *rest = fields
        self.last_job, self.folder, switch, self.target, *text = rest
        self.shell = self.id.partition(":")[0]
        self.depth, self.line, self.statuses = int(depth), int(line), [*map(int, statuses.split())]
        self.text = "\x1f".join(text)
        self.checked = switch != "0"


class Signalled:
    """The script ran `kill` or its like during a call."""

    def __init__(self, text: str, position: int, aimed: bool) -> None:
        """`aimed` says that it named this very job."""
        self.position, self.aimed = position, aimed
        self.outright = bool(re.search(r"-(s |n )?9\b|KILL|scancel|fuser|stop", text))


class Call:
    """A command that a shell started. Its times are pairs: bytes of output so far, and reports so far."""

    def __init__(self, report: Report, started: tuple[int, int]) -> None:
        self.report, self.program = report, program_of(report.text)
        self.started, self.ended = started, started
        self.status: int | None = None
        self.outline: Outline | None = None
        self.place: Command | None = None  # None in a signal's trap, and in text that Muster cannot read
        self.callers: list[Call] = []  # functions, `source` and bash itself, innermost first
        self.pipeline = [self]
        self.setting: Hashable = None
        self.waited_at: list[Command] = []
        self.in_background = False
        self.signalled: Signalled | None = None
        self.origin: Call | None = None  # the last call before its shell was forked
        self.last_in_fork: Call | None = None
        self.fork_before: Call | None = None  # the origin of a compound command that is piped into this one

    @property
    def places(self) -> list[Command]:
        return [call.place for call in (self, *self.callers) if call.place]

    @property
    def then(self) -> str:
        return self.place.then if self.place else ""


class Tracker:
    def __init__(self, outlines: dict[str, Outline], on_end: Callable[[Call], None]) -> None:
        """`outlines` are by file. The one with no name is the text of the topmost `bash -c`."""
        self._outlines = outlines
        self.running: dict[str, Call] = {}  # work whose status has not been seen
        self.guessed: list[Call] = []
        self.jobs: dict[str, Call] = _Recent()  # by process id: its last call
        self._on_end = on_end
        self._calls: dict[str, Call] = _Recent()
        self._inline: dict[str, str] = _Recent()  # by process id: the text of `bash -c`
        self._places: dict[tuple[Outline, int, str], list[Command]] = _Recent()
        self._versions: dict[str, int] = {}  # when each variable was last set
        self._top = ""
        self._last_on_top: Call | None = None
        self.now = (0, 0)

    def take(self, fields: list[str], position: int) -> None:
        self.now = (position, self.now[1] + 1)
        kind, *fields = fields
        if kind == "command":
            self._start(Call(Report(fields), self.now))
        elif kind == "shell":
            self._top = self._top or fields[0]
            self._inline[fields[0]] = fields[1]
        elif kind == "job" and fields[0] in self.jobs:
            self.end_job(fields[0], int(fields[1]))
        elif kind == "stop" and (last := self._calls.get(fields[0])) and last.outline:
            self.guess(last.outline, last.report.folder, last.report.line)

    def guess(self, outline: Outline, folder: str, after: int = 0) -> None:
        """Where a shell sends no reports, take each later command to have run, with a status unknown."""
        for place in outline.commands:
            # Nothing says who calls a function, and so whether its failure is tested.
            in_function = any(command.block.keyword == "{" for command in place.lineage())
            if place.last >= after and not in_function and program_of(place.text).is_work:
                file = re.search(r"(?:2>|&>|>(?=.* 2>&1)) ?([\w./-]+)", place.text)
                fields = ["", "", "", "0", "", str(place.first), "", "", folder, "", file[1] if file else ""]
                call = Call(Report([*fields, place.text]), self.now)
                call.outline, call.place = outline, place
                call.setting = place if "$" in place.text else None
                self.guessed.append(call)

    def finish(self, position: int) -> None:
        """The shell has exited 0."""
        self.now = (position, self.now[1] + 1)
        last = self._last_on_top
        if last and last.then != "&":
            self._end_pipeline(last, [0])

    def end_job(self, process: str, status: int, wait: Call | None = None) -> None:
        call = self.jobs.pop(process, None)
        if call and status != 127:  # `wait` knows no such child
            for member in (*call.pipeline, *call.callers[:1]):
                member.in_background, member.waited_at = True, wait.places if wait else []
            self._end_pipeline(call, [status])

    def _start(self, call: Call) -> None:
        report = call.report
        before = self.running.get(report.previous) or self._calls.get(report.previous)
        self._locate(call, before)
        if before:
            self._follow(before, call)
        self._calls[report.id] = call
        if call.origin:
            call.origin.last_in_fork = self.jobs[report.shell] = call
        else:
            self._last_on_top = call
        if call.place and call.program.is_work:
            call.setting = self._setting(call)
            self.running[report.id] = call
            if len(self.running) > _REMEMBERED:
                del self.running[[*self.running][_REMEMBERED // 2]]  # the oldest may be the real work
        self._note_variables(call)
        if call.program.kills:
            self._note_kill(report)

    def _follow(self, before: Call, call: Call) -> None:
        """Relate a call to the one before it, and end that one if this report tells how it went."""
        old, new = before.report, call.report
        forked = old.shell != new.shell
        call.origin = before if forked else before.origin
        if new.process != old.process or new.depth > old.depth:
            self.running.pop(old.id, None)
            call.callers = [before, *before.callers]
            if new.text == old.text:  # bash reports a function's call again as it enters
                call.place = None
            return
        call.callers = [
            c for c in before.callers if c.report.process != new.process or c.report.depth < new.depth
        ]
        piped = call.place.neighbour(-1) if call.place else None
        piped = piped if piped and piped.then == "|" else None
        if forked:
            if before.then not in ("|", "&") and not before.program.has_substitution:
                self._end_pipeline(before, new.statuses, forks=False)
        elif piped and before.place in piped.joined("|")[: piped.index + 1] and before.then == "|":
            call.pipeline, call.fork_before = [*before.pipeline, call], before.fork_before
        elif before.then == "&" and new.last_job != old.last_job:
            for member in before.pipeline:
                member.in_background = True
            self.jobs.setdefault(new.last_job, before)
        else:
            call.fork_before = before if piped else None
            self._end_pipeline(before, new.statuses, forks=not piped and new.last_job == old.last_job)

    def _end_pipeline(self, last: Call, statuses: list[int], forks: bool = True) -> None:
        """`forks` says that any subshell which was started after `last` has ended too."""
        inner = last.last_in_fork if forks else None
        if inner and last.status is not None:
            return self._end_pipeline(inner, statuses[-1:])
        members = last.pipeline
        if len(statuses) < len(members):  # only the status of the whole is known
            members = members if statuses[-1] else members[-1:]
            statuses = statuses[-1:] * len(members)
        elif len(statuses) > len(members) and last.then != "|":
            if last.fork_before and last.fork_before.last_in_fork:
                self._end_pipeline(last.fork_before.last_in_fork, statuses[:1])
            statuses = statuses[-len(members) :]
        for member, status in zip(members, statuses):
            self._end(member, status)
        return None

    def _end(self, call: Call, status: int) -> None:
        if call.status is not None:
            return
        call.status, call.ended = status, self.now
        self.running.pop(call.report.id, None)
        inner = call.last_in_fork
        if inner and inner.place and (call in inner.callers or call.program.name in ("", "eval")):
            call.last_in_fork = None
            for member in inner.pipeline:
                member.in_background, member.waited_at = call.in_background, call.waited_at
            if inner.then != "&":
                self._end_pipeline(inner, [status])  # its status is that of the last thing that it ran
        elif call.program.name == "wait":
            self.end_job("".join(call.report.target.split()[-1:]), status, call)
        elif call.place:
            self._on_end(call)

    def _locate(self, call: Call, before: Call | None) -> None:
        report = call.report
        if not (outline := self._outline(report)):
            return
        key = (outline, report.line, report.text)
        if key not in self._places:
            self._places[key] = _candidates(outline, report.line, report.text)
        if places := self._places[key]:
            # Equal commands on one line run in order.
            seen = before.place if before else None
            at = places.index(seen) + 1 if seen in places else 0
            call.outline, call.place = outline, places[at % len(places)]

    def _outline(self, report: Report) -> Outline | None:
        inline = self._inline.get(report.process, "")
        # Bash has various names for the text of -c, as the source of the functions that it defines.
        if report.source in ("", "main", "environment", "bash"):
            if report.process == self._top:
                return self._outlines.get("")
            if inline and inline not in self._outlines:
                self._outlines[inline] = Outline(inline)
            return self._outlines[inline] if inline else None
        if report.source not in self._outlines:
            text = _read(os.path.join(report.folder, report.source))
            self._outlines[report.source] = Outline(text, os.path.basename(report.source))
        return self._outlines[report.source]

    def _setting(self, call: Call) -> Hashable:
        """Equal for two runs of one text only if it expands to the same, in the same environment."""
        report = call.report
        if call.program.has_substitution or re.search(r"\$\{?[@*\d]", report.text):
            return report.id
        names = ("", *re.findall(r"\$\{?(\w+)", report.text))
        return report.folder, *(self._versions.get(name) for name in names)

    def _note_kill(self, report: Report) -> None:
        named = [word for word in report.target.split() if not word.startswith("-")]
        aimed = report.text.startswith("kill ") and bool(named) and all(job in self.jobs for job in named)
        victims = [m for job in named for m in self.jobs[job].pipeline] if aimed else self.running.values()
        for victim in victims:
            if not (victim.signalled and victim.signalled.outright):
                victim.signalled = Signalled(report.text, self.now[0], aimed)

    def _note_variables(self, call: Call) -> None:
        if call.program.name in _SETS_EVERYTHING:
            self._versions[""] = self.now[1]
        if call.program.name in _SETS_VARIABLES:
            self._versions.update(dict.fromkeys(re.findall(r"(?<![$\w])\w+", call.report.text), self.now[1]))


class _Recent(OrderedDict):  # type: ignore[type-arg]
    def __setitem__(self, key: Hashable, value: object) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > _REMEMBERED:
            self.popitem(last=False)


def _candidates(outline: Outline, line: int, text: str) -> list[Command]:
    """The commands on that line that are most like the text, which bash has laid out anew."""
    words = text.split()
    if not words:
        return []
    first = re.split(r"[(`]", words[0])[0]
    here = outline.at(line) or outline.at(line - 1)  # bash counts one too many within some $(...)
    here = [c for c in here if first in c.text or c.words[0] == "eval"]

    def likeness(command: Command) -> tuple[bool, int]:
        return command.text.startswith(first), -len(set(words) ^ set(command.text.split()))

    best = max(map(likeness, here), default=None)
    return [command for command in here if likeness(command) == best]


def _read(path: str) -> str:
    try:
        if not os.path.isfile(path):  # reading a pipe would take its text from the shell
            return ""
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read(_LARGEST_SCRIPT)
    except OSError:
        return ""
