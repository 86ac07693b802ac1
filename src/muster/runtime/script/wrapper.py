"""The task of an unchanged script: it plays slurmstepd's part, and then looks for a hidden failure."""

from __future__ import annotations

import contextlib
import os
import re
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping

from muster.record.plan import Plan, Script
from muster.runtime.script import shim, steps, streams
from muster.runtime.script.environment import script_environment
from muster.runtime.script.outline import Outline
from muster.runtime.script.steps import Step

_FORWARDED = (*shim.STOPS, *shim.NOTICES)
_TASK_FAILED = re.compile(rb"srun: error: \S+ tasks? [\d,-]+: Exited with exit code (\d+)")


def run(plan: Plan, script: Script, folder: str) -> int:
    env = shim.install(folder, script_environment(plan, script, shim.inherited_environment()))
    path = f"{folder}/slurm_script"
    with open(path, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o700)) as file:
        file.write(script.text)
    try:
        status, reported = _execute(script, path, env)
    except OSError as error:
        print(f"muster: cannot start {script.name}: {error}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 1

    recorded = steps.load(f"{folder}/steps")
    if reported and not any(step.exit_code for step in recorded) and env.get(shim.SWITCH) != "0":
        # An srun that was called by its full path went round the stand-in.
        recorded.append(Step([], [], time.time(), time.time(), reported))
    failed = steps.hidden_failure(recorded, Outline(script.text))
    if failed:
        streams.show_tails(failed.logs, since=failed.started)
    if status or not failed:
        return status
    place = f"{script.name}:{failed.lines[0]}" if failed.lines else script.name
    print(
        f"\nmuster: {place}: srun exited {failed.exit_code}, and the script hid that by exiting 0", flush=True
    )
    return failed.exit_code


def _execute(script: Script, path: str, env: Mapping[str, str]) -> tuple[int, int]:
    """The script's exit status, and the last exit code that an srun reported in its output."""
    output = streams.filename(script.output, env)
    error = streams.filename(script.error, env) if script.error else output
    shared = os.path.abspath(output) == os.path.abspath(error)
    logs = [streams.open_log(name, script.append) for name in ([output] if shared else [output, error])]
    with open(streams.filename(script.input, env) if script.input else os.devnull, "rb") as stdin:
        child = subprocess.Popen(
            [*_interpreter(script.text), path, *script.args],
            env=env,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if shared else subprocess.PIPE,
        )
    for number in _FORWARDED:
        signal.signal(number, lambda number, _: child.send_signal(number))
    pipes = [pipe.fileno() for pipe in (child.stdout, child.stderr) if pipe]
    reported = _copy_output(child, dict(zip(pipes, logs)))
    return 128 - child.returncode if child.returncode < 0 else child.returncode, reported


def _interpreter(text: str) -> list[str]:
    """As the kernel reads a shebang: a program, and all the rest as one argument."""
    first = text.partition("\n")[0]
    return (first[2:].strip().split(None, 1) if first.startswith("#!") else []) or ["bash"]


def _copy_output(child: subprocess.Popen[bytes], logs: dict[int, int]) -> int:
    """Copy each pipe to its file and to the run's log until the script ends, whatever it leaves running."""
    reported = 0
    with selectors.DefaultSelector() as selector:
        for pipe in logs:
            selector.register(pipe, selectors.EVENT_READ)
        last_round = False
        while selector.get_map() and not last_round:
            last_round = child.poll() is not None
            for key, _ in selector.select(0 if last_round else 0.1):
                data = os.read(key.fd, 1 << 20)  # all that a pipe can hold
                if not data:
                    selector.unregister(key.fd)
                # A full disk must not kill the script: under Slurm its own writes would merely fail.
                with contextlib.suppress(OSError):
                    streams.write_all(logs[key.fd], data)
                streams.write_all(sys.stdout.fileno(), data)
                reported = int(([reported] + _TASK_FAILED.findall(data))[-1])
    child.wait()
    return reported
