"""Just enough of a shell script's shape to tell what it does when one of its commands fails.

Hosts have only the standard library, so this is a lexer. What it cannot follow counts as no reaction.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

_TOKEN = re.compile(
    r"""(?P<skip> [ \t]+ | \\\n | \#[^\n]* )
      | <<-?[ \t]*['"\\]?(?P<heredoc>[A-Za-z_]\w*)['"]?
      | (?P<word> (?: \$?\(\([^()\n]*\)\) | <<< | [<>]& | &> | \\. | '[^']*' | "(?:\\.|[^"\\])*"
                    | \$\{[^}]*\} | <(?!<) | [^\s;&|()'"\\<] )+ )
      | (?P<operator> \|\| | && | \|& | [;&|()\n] )""",
    re.VERBOSE | re.DOTALL,
)
_OPENERS = {"if", "while", "until", "for", "case", "select", "{", "("}
_CLOSERS = {"fi", "done", "esac", "}", ")"}
_KEYWORDS = {"if", "elif", "then", "else", "while", "until", "do", "!", "{", "time"}


@dataclass(eq=False)
class Command:
    first: int  # its lines
    last: int
    keywords: list[str] = field(default_factory=list)  # such as `if` and `!`
    words: list[str] = field(default_factory=list)
    then: str = ""  # the operator after it

    @property
    def nesting(self) -> int:
        """How many compound commands it opens, less those that it closes."""
        marks = [*self.keywords, *self.words[:1], self.then]
        return sum(mark in _OPENERS for mark in marks) - sum(mark in _CLOSERS for mark in marks)

    @property
    def calls_srun(self) -> bool:
        return any(os.path.basename(word) == "srun" for word in self.words)


@dataclass
class Reaction:
    """What the script does about a status that it tests."""

    ignores: bool  # `|| true`
    retries: bool  # the test decides whether a loop goes round again
    fallback: set[int]  # the lines of the commands that run because it failed


class Outline:
    def __init__(self, text: str) -> None:
        self._commands = _commands(text)

    def likely_lines(self, args: Sequence[int]) -> list[int]:
        """Where a step was started, when the shell could not say."""
        call = _best_match([command for command in self._commands if command.calls_srun], args)
        return [call.first] if call else []

    def reaction(self, line: int, args: Sequence[int]) -> Reaction | None:
        here = [command for command in self._commands if command.first <= line <= command.last]
        call = _best_match([command for command in here if command.calls_srun] or here[:1], args)
        if call is None:
            return None
        at = self._commands.index(call)
        if call.then != "&" and {"if", "elif", "while", "until"} & set(call.keywords):
            return _reaction_of(call, self._statement(at), negated="!" in call.keywords)
        while self._commands[at].then in ("|", "|&") and at + 1 < len(self._commands):
            at += 1
        if self._commands[at].then in ("||", "&&"):
            return _reaction_of(call, self._statement(at))
        return self._later_test(call, at + 1)

    def _later_test(self, call: Command, at: int) -> Reaction | None:
        """The test of `$?`, or of the variable that the next command saves it in."""
        status = re.compile(r"\$\{?(\?|PIPESTATUS)")
        following = " ".join(self._commands[at].words) if at < len(self._commands) else ""
        if not status.search(following):
            return None
        if saved := re.match(r"(?:local )?(\w+)=", following):
            status = re.compile(rf"\b{saved[1]}\b")
            at += 1
        for start in range(at, len(self._commands)):
            command = self._commands[start]
            test = " ".join(command.words)
            if status.search(test) and re.match(r"\[|test |\(\(", test):
                on_success = bool(re.search(r"(-eq|[^!]=) ?\W?0\b", test))
                return _reaction_of(call, self._statement(start), negated=not on_success)
        return None

    def _statement(self, start: int) -> list[Command]:
        """The commands from `start` to the end of the `if`, the loop or the `||` list that begins there."""
        depth = int("elif" in self._commands[start].keywords)
        for end in range(start, len(self._commands)):
            depth += self._commands[end].nesting
            if depth <= 0 and self._commands[end].then not in ("||", "&&", "|", "|&"):
                return self._commands[start : end + 1]
        return self._commands[start : start + 1]


def fingerprint(word: str) -> int:
    return zlib.crc32(os.fsencode(word))


def _reaction_of(call: Command, statement: list[Command], negated: bool = False) -> Reaction:
    """`negated` means that the test which opens the statement is true when the step failed."""
    test, rest = statement[0], statement[1:]
    loops = bool({"while", "until"} & set(test.keywords))
    if loops:
        fallback = rest
    elif {"if", "elif"} & set(test.keywords):
        other = next((at for at, c in enumerate(rest) if {"else", "elif"} & set(c.keywords)), len(rest))
        fallback = rest[:other] if negated else rest[other:]
    else:
        operator = "&&" if negated else "||"
        fallback = next((rest[at:] for at, c in enumerate(statement) if c.then == operator), [])
    on_success = [command for command in rest if command not in fallback]
    # Steps are known by line, so on the call's own line only another call like it can be a fallback.
    work = [c for c in fallback if c.first > call.last or c.calls_srun or c.words[:1] == call.words[:1]]
    return Reaction(
        ignores=[command.words for command in fallback] in ([["true"]], [[":"]]),
        retries=loops or any(c.words[:1] in (["break"], ["return"], ["exit"]) for c in on_success),
        fallback={line for command in work for line in range(command.first, command.last + 1)},
    )


def _best_match(calls: list[Command], args: Sequence[int]) -> Command | None:
    """The call with the most words in common with `args`; the first of equals."""

    def shared(call: Command) -> int:
        return sum(fingerprint(word.strip("'\"")) in args for word in call.words)

    return max(calls, key=shared, default=None)


def _commands(text: str) -> list[Command]:
    commands = [Command(1, 1)]
    heredocs: list[str] = []
    at, line = 0, 1
    while token := _TOKEN.search(text, at):
        command, end = commands[-1], token.end()
        if token["heredoc"]:
            heredocs.append(token["heredoc"])
        elif token["word"]:
            if not command.words and not command.keywords:
                command.first = line
            is_keyword = token["word"] in _KEYWORDS and not command.words
            (command.keywords if is_keyword else command.words).append(token["word"])
            command.last = line + token["word"].count("\n")
        elif token["operator"] and (command.words or token["operator"] in "()"):
            command.then = token["operator"]
            commands.append(Command(line, line))
        while token["operator"] == "\n" and heredocs:
            closing = re.compile(rf"^\t*{heredocs.pop(0)}$", re.MULTILINE).search(text, end)
            end = closing.end() if closing else end
        line += text.count("\n", at, end)
        at = end
    return [command for command in commands if command.words or command.then]
