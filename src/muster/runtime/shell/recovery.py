"""Whether a shell recovered from a failure. One rule serves srun steps and other commands. Pure."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Hashable, Iterable, Sequence

    from muster.runtime.shell.outline import Block, Command

_TEST = re.compile(r"\[|test |\(\(|case ")
_TESTS_FOR_SUCCESS = re.compile(r"(-eq|[^!]=) ?\W?0\b|-z ")
_ASSIGNMENT = re.compile(r"(?:local )?(\w+)=\S*$")


class Execution:
    """One run of a command. Times are on any clock that all executions share."""

    def __init__(self, places: Sequence[Command], work: Hashable, started: float, ended: float) -> None:
        """`places` are the command and then its callers. Equal `work` means equal arguments and setting."""
        self.places, self.work, self.started, self.ended = places, work, started, ended


class Reaction:
    """What the script does about a status that it tests."""

    def __init__(self) -> None:
        self.ignores = False  # `|| true`
        self.retries = False  # the test decides whether a loop goes round again
        self.fallback: list[Command] = []  # what runs because of the failure


def recovered(failed: Execution, reactions: Sequence[Reaction], successes: Iterable[Execution]) -> bool:
    if any(reaction.ignores for reaction in reactions):
        return True
    retries = any(reaction.retries for reaction in reactions)
    fallback = {command for reaction in reactions for command in reaction.fallback}
    for later in successes:
        if later.started < failed.ended:
            continue
        same_place = later.places == failed.places
        # An untested command in a loop that comes round again is the next piece of work, not a second try.
        if (later.work == failed.work and (reactions or not same_place)) or (same_place and retries):
            return True
        if any(fallback.intersection(place.lineage()) for place in later.places):
            return True
    return False


def reactions_to(places: Iterable[Command]) -> list[Reaction]:
    """To a failure of these commands, or of the compound commands that they are part of."""
    found = (_reaction(command) for place in places for command in place.lineage())
    return [reaction for reaction in found if reaction]


def _reaction(command: Command) -> Reaction | None:
    pipeline = command.joined("|")
    last, negated = pipeline[-1], pipeline[0].negated
    reaction = _branches(last, negated)
    if reaction and len(reaction.fallback) == 1:  # `|| status=$?`
        saved = _ASSIGNMENT.match(reaction.fallback[0].text)
        return (saved and _later_test(reaction.fallback[0], rf"\b{saved[1]}\b")) or reaction
    if reaction or last.then == "&":
        return reaction
    if negated:
        reaction = Reaction()
        reaction.ignores = True
        return reaction
    following = last.neighbour(1)
    if following and (saved := _ASSIGNMENT.match(following.text)) and re.search(r"\?|PIPESTATUS", saved[0]):
        return _later_test(following, rf"\b{saved[1]}\b")
    return _test_of(following, r"\$\{?(\?|PIPESTATUS)") if following else None


def _branches(test: Command, negated: bool) -> Reaction | None:
    """`negated` means that the test is true after the failure."""
    block, chain = test.block, test.joined("|", "&&", "||")
    rest = chain[chain.index(test) :]
    turn = next((at for at, c in enumerate(rest) if c.then == ("&&" if negated else "||")), len(rest))
    reaction, on_success = Reaction(), rest[1 : turn + 1]
    reaction.fallback = rest[turn + 1 :]
    reaction.ignores = len(rest) > 1 and rest[-2].then == "||" and rest[-1].words in (["true"], [":"])
    statement = chain[-1]
    if block.owner and block.keyword in ("if", "elif", "while", "until") and not chain[-1].neighbour(1):
        statement = block.owner
        later = statement.blocks[statement.blocks.index(block) + 1 :]
        if_true, if_false = _commands_in(later[:1]), _commands_in(later[1:])
        reaction.retries = block.keyword in ("while", "until")
        negated ^= block.keyword == "until"
        reaction.fallback += if_true if negated else if_false
        on_success += if_false if negated else if_true
    elif len(rest) == 1:
        return None
    after = statement.block.commands[statement.index + 1 :]
    if _runs(on_success, "return", "exit"):
        reaction.fallback += after
    reaction.retries |= _runs(on_success, "break", "return", "exit")
    reaction.retries |= _runs(reaction.fallback, "continue") and _runs(after, "break")
    return reaction


def _later_test(assignment: Command, variable: str) -> Reaction | None:
    """The next test of the variable that holds the status, which may be the condition of a loop."""
    for command in assignment.lineage():
        for candidate in command.block.commands[command.index + 1 :]:
            if reaction := _test_of(candidate, variable):
                return reaction
        if command.block.keyword == "do" and command.block.owner:
            return _test_of(command.block.owner, variable)
    return None


def _test_of(statement: Command, status: str) -> Reaction | None:
    conditions = statement.blocks[0].commands if statement.blocks and not statement.words else [statement]
    test = next((c for c in conditions if _TEST.match(c.text) and re.search(status, c.text)), None)
    if test is None:
        return None
    if test.words[0] == "case":
        reaction = Reaction()
        reaction.fallback = [statement]
        return reaction
    return _branches(test, negated=not _TESTS_FOR_SUCCESS.search(test.text))


def _commands_in(blocks: Iterable[Block]) -> list[Command]:
    return [command for block in blocks for command in block.commands]


def _runs(commands: Iterable[Command], *programs: str) -> bool:
    return any(
        (command.words and command.words[0] in programs)
        or _runs(_commands_in(block for block in command.blocks if block.keyword == "{"), *programs)
        for command in commands
    )
