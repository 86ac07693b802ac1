"""A line's shape is its text without case, numbers or hexadecimal letters. A long log has few shapes."""

from __future__ import annotations

import re
from collections.abc import Iterator

_LOWER = bytes(range(256)).lower()
_VARYING = b"0123456789abcdefABCDEF.+-#\0" + bytes(range(128, 256))
_TOKEN = r"\\.|\[(?:\\.|[^\]])+\]|\{[\d,]+\}|\(\?(?:P<\w+>|-?\w*:|<?[=!])|."
_SELECTIVE = 5  # letters in an anchor, at which few lines have it by chance


def shape(text: bytes) -> bytes:
    return text.translate(_LOWER, _VARYING)


def uncoloured_shape(coloured: bytes) -> bytes:
    """Far cheaper than taking the colours out of the whole log."""
    return re.sub(rb"\x1b\[[;?]*[hjklm]?", b"", coloured) if b"\x1b" in coloured else coloured


def anchors(pattern: str) -> set[bytes]:
    """Shapes of which every match of the regular expression contains at least one."""
    return {anchor for branch in _branches(re.findall(_TOKEN, pattern)) for anchor in _anchors(branch)}


def _anchors(tokens: list[str]) -> set[bytes]:
    runs, depth, opened = [""], 0, 0
    choice = None  # the first group that must match
    for at, token in enumerate(tokens):
        if token[0] == "(":
            opened = opened if depth else at
            depth += 1
        elif token == ")":
            depth -= 1
            runs.append("")
            optional = "".join(tokens[at + 1 : at + 2]).startswith(("?", "*", "+", "{"))
            if not (depth or choice or optional or tokens[opened][-1] in "=!"):
                choice = (opened, at)
        elif depth:
            continue
        elif token[0] in "?*{":
            runs[-1:] = [runs[-1][:-1], ""]
        elif token[0] in ".^$+[" or (token[0] == "\\" and token[1].isalnum()):
            runs.append("")
        else:
            runs[-1] += token[-1]
    best = max((shape(run.encode()) for run in runs), key=_letters)
    if choice is None or _letters(best) >= _SELECTIVE:
        return {best}
    before, inside, after = tokens[: choice[0]], tokens[choice[0] + 1 : choice[1]], tokens[choice[1] + 1 :]
    return {anchor for branch in _branches(inside) for anchor in _anchors(before + branch + after)}


def _branches(tokens: list[str]) -> Iterator[list[str]]:
    depth = start = 0
    for at, token in enumerate([*tokens, "|"]):
        depth += (token[0] == "(") - (token == ")")
        if token == "|" and not depth:
            yield tokens[start:at]
            start = at + 1


def _letters(anchor: bytes) -> float:
    return len(anchor) - anchor.count(b" ") / 2
