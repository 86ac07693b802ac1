"""A script's #SBATCH lines, read by sbatch's rules."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from muster.record.errors import MusterError
from muster.spec.sbatch.options import SBATCH, BadOption

_MARKER = re.compile(r"#SBATCH|#SLURM(?=\s+-)")
_PIECE = re.compile(
    r"""(?P<gap>\s+) | (?P<comment>\#.*) | "(?P<double>(?:\\.|[^"\\])*)" | '(?P<single>(?:\\.|[^'\\])*)'
        | (?P<bare>(?:\\.?|[^\s"'\#\\])+) | (?P<unmatched>["'])""",
    re.VERBOSE,
)
_OPPOSITES = {"requeue": "no-requeue", "no-requeue": "requeue"}

# The variables by which sbatch's caller overrides a directive, where they are not SBATCH_<OPTION>.
_VARIABLES = {
    "array": "SBATCH_ARRAY_INX",
    "mem": "SBATCH_MEM_PER_NODE",
    "time": "SBATCH_TIMELIMIT",
    "switches": "SBATCH_REQ_SWITCH",
}
# Muster acts on these itself. sbatch reads the other variables on its own, once the directive is out of the way.
_TAKEN_OVER = ("array", "error", "export", "input", "job-name", "open-mode", "output", "time")
_LEFT_TO_SBATCH = frozenset(
    """account acctg-freq batch cluster-constraint clusters constraint container core-spec cpus-per-gpu
    delay-boot distribution exclusive gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres
    gres-flags hint mem mem-bind mem-per-cpu mem-per-gpu network no-kill overcommit partition profile qos
    reservation signal spread-job switches thread-spec threads-per-core tres-bind tres-per-task use-min-nodes
    wait-all-nodes wckey""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Directive:
    value: str | bool  # True for a bare flag
    line: int  # 0 when it came from the environment


Directives = dict[str, Directive]  # by long option


def parse(text: str, source: str) -> Directives:
    """The options in force. As with sbatch, a later one replaces an earlier one."""
    lines, words = [], []
    for line, rest in _header(text):
        for word in _words(rest, f"{source}:{line}"):
            lines.append(line)
            words.append(word)
    try:
        options, end = SBATCH.read(words)
    except BadOption as error:
        raise MusterError(f"{source}:{lines[error.position]}: {error}") from None
    for option in options:
        last = option.position + option.width - 1
        if lines[last] != lines[option.position] and words[last].startswith("-"):
            raise MusterError(f"{source}:{lines[option.position]}: --{option.name} needs a value")
    if end < len(words):
        raise MusterError(f"{source}:{lines[end]}: {_stray(words[end])}")

    directives: Directives = {}
    for option in options:
        directives.pop(_OPPOSITES.get(option.name, ""), None)
        directives[option.name] = Directive(option.value, lines[option.position])
    return directives


def under_environment(directives: Directives, environ: Mapping[str, str]) -> Directives:
    """SBATCH_* variables beat directives, and must go on doing so once those are on sbatch's command line."""

    def override(name: str) -> str | None:
        return environ.get(_VARIABLES.get(name) or f"SBATCH_{name.upper().replace('-', '_')}")

    kept = {
        name: directive
        for name, directive in directives.items()
        if name not in _LEFT_TO_SBATCH or override(name) is None
    }
    return kept | {name: Directive(value, 0) for name in _TAKEN_OVER if (value := override(name))}


def header_length(text: str) -> int:
    """How many lines come before the first command."""
    lines = text.split("\n")
    return next((at for at, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), len(lines))


def is_directive(line: str) -> bool:
    return bool(_MARKER.match(line))


def _header(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n")[: header_length(text)], start=1):
        if marker := _MARKER.match(line):
            yield number, line[marker.end() :]


def _words(text: str, place: str) -> list[str]:
    words = [""]
    for piece in _PIECE.finditer(text):
        if piece.lastgroup == "unmatched":
            raise MusterError(f"{place}: unmatched {piece[0]} in a directive")
        if piece.lastgroup in ("gap", "comment"):
            words.append("")
        else:
            words[-1] += re.sub(r"\\(.?)", r"\1", piece[piece.lastgroup or 0])
    return [word for word in words if word]


def _stray(word: str) -> str:
    if word.lower() in ("hetjob", "packjob", ":"):
        return "heterogeneous jobs are not supported; `services` gives each part its own nodes and GPUs"
    if word[0] in "\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}":
        return f"{word!r} starts with a typographic dash; type it as - or --"
    return f"{word!r} in a directive is not an option; quote a value that has spaces, and put none around ="
