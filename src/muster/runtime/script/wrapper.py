"""The task of an unchanged script: it plays slurmstepd's part, and then looks for a hidden failure."""

from __future__ import annotations

import contextlib
import os
import re
import selectors
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

from muster.record.plan import Plan, Script
from muster.record.store import Store
from muster.runtime.script import findings, shim, steps, streams
from muster.runtime.script.environment import script_environment
from muster.runtime.script.outline import Outline
from muster.runtime.script.relay import Relay
from muster.runtime.script.steps import Step

_TASK_FAILED = re.compile(rb"srun: error: \S+ tasks? [\d,-]+: Exited with exit code (\d+)")


def main(args: list[str]) -> int:
    store, index = Store(os.path.expanduser(args[0])), int(args[1])
    plan = store.plan(index)
    assert plan.script
    attempt = store.run(index).attempt(int(os.environ["MUSTER_ATTEMPT"]))
    return run(plan, plan.script, findings.folder_in(attempt))


def run(plan: Plan, script: Script, folder: str) -> int:
    requeue = findings.requeue_request(folder)
    env = shim.install(folder, requeue, script_environment(plan, script, shim.inherited_environment()))
    path = f"{folder}/slurm_script"
    with open(path, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o700)) as file:
        file.write(script.text)
    relay = Relay(plan.stop, env.get("SLURM_JOB_ID"), requeue)
    try:
        status, reported = _execute(relay, script, path, env)
    except OSError as error:
        print(f"muster: cannot start {script.name}: {error}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 1
    finally:
        os.unlink(path)  # `collect` must not carry off a credential that the script holds

    if os.path.exists(requeue):
        return status or 1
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
    message = f"{place}: an srun step exited {failed.exit_code}, and the script hid that by exiting 0"
    findings.note_hidden_failure(folder, message)
    print(f"muster: {message}", flush=True)
    return failed.exit_code


def _execute(relay: Relay, script: Script, path: str, env: Mapping[str, str]) -> tuple[int, int]:
    """The script's exit status, and the highest exit code that an srun reported in its output."""
    output = streams.filename(script.output, env)
    error = streams.filename(script.error, env) if script.error else output
    shared = os.path.abspath(output) == os.path.abspath(error)
    logs = [streams.open_log(name, script.append) for name in ([output] if shared else [output, error])]
    with open(streams.filename(script.input, env) if script.input else os.devnull, "rb") as stdin:
        child = relay.start(
            [*_interpreter(script.text), path, *script.args],
            env=env,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if shared else subprocess.PIPE,
        )
    pipes = [pipe.fileno() for pipe in (child.stdout, child.stderr) if pipe]
    reported = _copy_output(dict(zip(pipes, logs)), relay.has_ended)
    status = child.wait()
    return 128 - status if status < 0 else status, reported


def _interpreter(text: str) -> list[str]:
    """As the kernel reads a shebang: a program, and all the rest as one argument."""
    first = text.partition("\n")[0]
    return (first[2:].strip().split(None, 1) if first.startswith("#!") else []) or ["bash"]


def _copy_output(logs: dict[int, int], has_ended: Callable[[], bool]) -> int:
    """Copy each pipe to its file and to the run's log until the script ends, whatever it leaves running."""
    reported = 0
    with selectors.DefaultSelector() as selector:
        for pipe in logs:
            selector.register(pipe, selectors.EVENT_READ)
        last_round = False
        while selector.get_map() and not last_round:
            last_round = has_ended()
            for key, _ in selector.select(0 if last_round else 0.1):
                data = os.read(key.fd, 1 << 20)  # all that a pipe can hold
                if not data:
                    selector.unregister(key.fd)
                # A full disk must not kill the script: under Slurm its own writes would merely fail.
                with contextlib.suppress(OSError):
                    streams.write_all(logs[key.fd], data)
                streams.write_all(sys.stdout.fileno(), data)
                reported = max([reported, *map(int, _TASK_FAILED.findall(data))])
    return reported
