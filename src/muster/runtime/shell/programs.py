"""What kind of program a command line runs, as far as its unexpanded text says."""

from __future__ import annotations

import functools
import re

from muster.runtime.shell.words import WORD

# Assignments, and programs that only start the rest of the line.
_PREFIXES = (
    rf"(?s)(?:(?:\w+\+?={WORD}*|(?:\S*/)?(?:exec|command|builtin|env|nohup|nice|time|timeout|stdbuf|setsid)"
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
SHELLS = ("sh", "dash", "bash", "zsh", "ksh")
# What can do a failed command's work in another way. `tar`, `uptime` and their countless like cannot.
_RUNNERS = """
    srun mpirun mpiexec eval apptainer singularity docker podman ssh xargs uv pip pip3 conda mamba micromamba
    poetry pixi make java node julia Rscript cargo go vllm sglang tune hf huggingface-cli
"""
_NAMED_AS_A_REPORT = r"(?i)notif|alert|slack|discord|telegram|mail|webhook|report|clean_?up|on_(fail|err)"
_TELLS_OF_FAILURE = r"""(?i)[\s'"](failed|failure|crashed|died)(?![\w/=-]|\.\w)"""
_QUESTIONS = ("[", "test", "grep", "egrep", "pgrep", "which", "ls", "stat", "cmp", "diff", "nvidia-smi")
_SRUN = rf"\S*srun(?:\s+(?:-[ACGJNcnoeptwx]\s+{WORD}+|--[\w-]+\s+\d\S*|[-$]{WORD}+))*\s+"
_INLINE_CODE = r"""(?s)\s-c\s+(['"])(.*)\1"""
_INSPECTS = r"\s*(import |from |assert |print\(|$)"
_SHOWS_VERSIONS = r"\s(--version|-V|-m pip (show|list|freeze))\b"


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
        self._text = text[prefixes.end() if prefixes else 0 :]

    @property
    def is_runner(self) -> bool:
        is_own = bool(re.match(r"""["']?(\$|\.\.?/)|\S*\.sh\b""", self._text))
        return is_own or self.is_python or self.name in (*_RUNNERS.split(), *SHELLS)

    @property
    def is_report(self) -> bool:
        """Such as `python notify.py`. Only its words can tell."""
        names = [self.name, *re.findall(r"(?:\s-m\s+([\w.]+)|([\w-]+)\.(?:py|sh)\b)", self._text)[:1]]
        named = any(re.search(_NAMED_AS_A_REPORT, "".join(name)) for name in names)
        return named or bool(re.search(_TELLS_OF_FAILURE, self._text))

    @property
    def is_banner(self) -> bool:
        """Python that only shows what is installed."""
        prints = self._only_inspects and re.search(r"print\(.*version", self._text)
        return self.is_python and not self.script and bool(prints or re.search(_SHOWS_VERSIONS, self._text))

    @property
    def is_asking_step(self) -> bool:
        """An srun of a program whose status is an answer."""
        srun = re.match(_SRUN, self._text)
        task = program_of(self._text[srun.end() :] if srun else "")
        return task.name in _QUESTIONS or (task.is_python and task._only_inspects)

    @property
    def _only_inspects(self) -> bool:
        code = re.search(_INLINE_CODE, self._text)
        return bool(code and all(re.match(_INSPECTS, line) for line in re.split(r"[;\n]", code[2])))


program_of = functools.lru_cache(maxsize=1024)(Program)
