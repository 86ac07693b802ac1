"""What kind of program a command line runs, as far as its unexpanded text says."""

from __future__ import annotations

import functools
import re

_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\$\([^()]*\)|`[^`]*`|\\.|[^\s'"\\])"""
# Assignments, and programs that only start the rest of the line.
_PREFIXES = (
    rf"(?s)(?:(?:\w+\+?={_WORD}*|(?:\S*/)?(?:exec|command|builtin|env|nohup|nice|time|timeout|stdbuf|setsid)"
    r"(?:\s+(?:-\S*|[\d$]\S*(?=\s+[^-])))*)(?:\s+|$))*"
)
# These test, tidy up or tell someone. They print no traceback of their own, and are no recovery.
_CHORES = """
    . : [ [[ (( alias break case cd continue declare disown echo eval exit export false for hash jobs kill let
    local mapfile popd printf pushd pwd read readonly return select set shift shopt source test trap true type
    typeset ulimit umask unset wait awk basename cat chmod cmp cp curl cut date df diff dirname dmesg du egrep
    find free grep head hostname killall ln logger ls mail mailx mkdir mv nvidia-smi pgrep pkill printenv ps
    rm rocm-smi rsync sacct sbatch scancel scontrol sed sendmail seq sleep sort squeue tail tee touch tr ts
    uniq wc wget which
"""
KILL = r"\b(kill(?! -0)|pkill|killall|scancel|fuser)\b"
_KILLERS = ("kill", "pkill", "killall", "scancel", "fuser", "xargs", "sudo", "ssh")
_PYTHON = r"python[\d.]*|torchrun|accelerate|deepspeed|.*\.py"


class Program:
    def __init__(self, text: str) -> None:
        prefixes = re.match(_PREFIXES, text)
        words = text[prefixes.end() if prefixes else 0 :].split()
        self.name = words[0].strip("\"'").rpartition("/")[2] if words else ""  # empty for an assignment
        self.is_work = bool(self.name) and self.name not in _CHORES.split() and not text.startswith("((")
        self.script = next((word.strip("\"'") for word in words if re.search(r"\.py\W?$", word)), "")
        self.is_python = bool(re.fullmatch(_PYTHON, self.name) or ("$" in self.name and self.script))
        self.is_timed = bool(prefixes and re.search(r"\btimeout\s", prefixes[0]))
        self.is_inline = self.is_work and ("-c" in words or "-" in words or "<<" in text)
        can_kill = self.name in _KILLERS or self.is_inline
        self.kills = (can_kill and bool(re.search(KILL, text))) or words[1:2] == ["stop"]
        self.has_substitution = bool(re.search(r"\$\((?!\()|`|[<>]\(", text))


program_of = functools.lru_cache(maxsize=1024)(Program)
