"""The texts that a shell runs, and where in them each call stands."""

from __future__ import annotations

import os
import re
import shlex

from muster.runtime.shell.calls import Call, Report
from muster.runtime.shell.outline import Outline
from muster.runtime.shell.programs import program_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from muster.runtime.shell.calls import Moment
    from muster.runtime.shell.outline import Command

_LARGEST_SCRIPT = 1 << 20
_CACHED = 4096
_INLINE = ("", "main", "environment", "bash")  # what bash calls the text of -c, in and outside its functions
_SHELLS = ("sh", "dash", "bash", "zsh", "ksh")


class Sources:
    def __init__(self, top: Outline, path: str) -> None:
        """`path` is the file that the topmost shell runs; empty for `bash -c`."""
        self._top = top
        self._files = {path: top}
        self._inline: dict[str, tuple[Outline, int]] = {}  # by process, with bash's number for its first line
        self._places: dict[tuple[Outline, int, str], list[Command]] = {}

    def add_process(self, process: str, version: str, text: str) -> None:
        """`text` is its -c. The first is the topmost shell, whose text is known in full."""
        if len(self._inline) > _CACHED:
            self._inline.popitem()
        outline = Outline(text) if self._inline or "" not in self._files else self._top
        self._inline[process] = (outline, 0 if version.startswith(("3.", "4.", "5.0")) else 1)

    def locate(self, call: Call, before: Call | None) -> None:
        report = call.report
        if report.source not in _INLINE:
            outline = self._file(report.source, report.folder)
        elif report.process in self._inline:
            outline, first_line = self._inline[report.process]
            report.line += 1 - first_line
        else:
            return
        key = (outline, report.line, report.text)
        if key not in self._places:
            self._places[key] = _candidates(*key)
        if not (places := self._places[key]):
            return
        seen = before.place if before else None
        at = places.index(seen) + 1 if seen in places else 0  # equal commands on one line run in order
        call.outline, call.place = outline, places[at % len(places)]
        if call.program.name == "eval" and report.target:
            outline.expand(call.place, report.target)
            self._places.clear()

    def script_of(self, call: Call) -> Outline | None:
        """The script of a shell that this command starts, where the command spells it out."""
        try:
            words = shlex.split(call.report.text)
        except ValueError:
            return None
        for at, word in enumerate(words):
            if os.path.basename(word) in _SHELLS:
                rest = words[at + 1 :]
                script = next((word for word in rest if not word.startswith("-")), "")
                inline = any(re.fullmatch(r"-\w*c", option) for option in rest[:2])
                return Outline(script) if inline else self._file(script, call.report.folder)
            if word.endswith(".sh") and (at == 0 or call.program.name == "srun"):
                return self._file(word, call.report.folder)
        return None

    def _file(self, path: str, folder: str) -> Outline:
        if path not in self._files:
            self._files[path] = Outline(_read(os.path.join(folder, path)), os.path.basename(path))
        return self._files[path]


def guessed_calls(outline: Outline, folder: str, started: Moment, after: int = 0) -> list[Call]:
    """Where a shell sends no reports, each command from that line on may have run."""
    calls = []
    for place in outline.commands:
        # Nothing says who calls a function, and so whether its failure is tested.
        in_function = any(command.block.keyword == "{" for command in place.lineage())
        if place.last >= after and not in_function and program_of(place.text).is_work:
            file = re.search(r"(?:2>|&>|>(?=.* 2>&1)) ?([\w./-]+)", place.text)
            call = Call(Report(place.text, folder, file[1] if file else ""), started)
            call.outline, call.place = outline, place
            call.setting = place if "$" in place.text else None
            calls.append(call)
    return calls


def _candidates(outline: Outline, line: int, text: str) -> list[Command]:
    """The commands on that line that are most like the text, which bash has laid out anew."""
    words = text.split()
    if not words:
        return []
    first = re.split(r"[(`]", words[0])[0]
    here = outline.at(line) or outline.at(line - 1)  # bash counts one too many within some $(...)
    here = [command for command in here if first in command.text or command.words[0] == "eval"]

    def likeness(command: Command) -> tuple[bool, bool, int]:
        differences = len(set(words) ^ set(command.text.split()))
        return command.text.startswith(first), command.words[0] == "eval" != first, -differences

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
