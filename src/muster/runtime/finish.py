"""What follows a final verdict: hooks and uploads. Neither changes it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

from muster.record import codec, files
from muster.record.layout import RunFolder
from muster.record.outcome import Verdict
from muster.record.plan import Plan, Replica
from muster.record.progress import Launch
from muster.record.store import Store
from muster.runtime.crew import Crew
from muster.runtime.halt import Halt
from muster.runtime.roster import Roster, ports_needed
from muster.runtime.venue import conductors_output

HOOK_TIMEOUT = 3600.0  # a hook that hangs must not hold the hosts for ever
NOT_RUN = 255  # as a hook's exit code


def run_hooks(crew: Crew, verdict: Verdict, node: int) -> dict[str, int]:
    """Each hook's exit code."""
    outcome = "on_success" if verdict.state == "succeeded" else "on_failure"
    env = {
        "MUSTER_STATE": verdict.state,
        "MUSTER_CAUSE": verdict.cause or "",
        "MUSTER_LOGS": crew.venue.on_hosts(crew.folder.logs),
    }
    hooks = [
        dataclasses.replace(hook, name=f"hook.{name}", replicas=[Replica([node])], env={**hook.env, **env})
        for name in (outcome, "always")
        for hook in crew.plan.hooks
        if hook.name == name
    ]
    if not hooks:
        return {}
    with contextlib.suppress(Halt):  # a failure hook is wanted all the more
        crew.venue.distribute(crew.plan, crew.folder, only_node=node)
    crew.open(ports_needed(hooks), only_node=node)
    crew.wait_until(lambda: crew.assembled or crew.lost, 120)
    crew.remove_beacons()
    ready = crew.ready.get((node, 0))
    for hook in hooks if ready and not ready.get("error") else ():
        crew.start(Roster(hooks, [], {node: crew.ready[node, 0]}).start(hook))
        if not crew.wait_until(lambda: not crew.live or crew.lost, HOOK_TIMEOUT) or crew.lost:
            break
    crew.close()
    crew.venue.gather(crew.plan, crew.wrote_output)
    codes = {end.name: end.exit_code for end in crew.ends}
    return {hook.name.partition(".")[2]: codes.get(hook.name, NOT_RUN) for hook in hooks}


def due_uploads(plan: Plan, state: str) -> list[dict[str, Any]]:
    due = (upload for upload in plan.uploads if upload.when == "always" or state == "succeeded")
    return [{"to": upload.to, "state": "pending", "error": None} for upload in due]


def upload(python: str | None, runs: Iterable[tuple[Plan, RunFolder, str]], skip: Iterable[str] = ()) -> None:
    """Hand (plan, folder, output) to a Python that has Muster's extras. Without one, they stay pending."""
    request = [{"dir": run.path, "output": output, "plan": codec.encode(plan)} for plan, run, output in runs]
    if not (request and python and os.access(python, os.X_OK)):
        return
    argv = [python, "-m", "muster.results.upload", *(f"--skip={scheme}" for scheme in skip)]
    try:
        subprocess.run(argv, input=json.dumps(request).encode(), stdout=sys.stderr, cwd="/", check=False)
    except OSError as error:  # such as the login node's Python on a node of another architecture
        print(f"muster: uploads stay pending: {error}", file=sys.stderr)


def upload_remaining(store: Store, launch: Launch) -> None:
    """At a sweep's end: what its conductors left pending, in one go."""
    runs = []
    for index in launch.indices:
        run = store.run(index)
        if any(
            entry["state"] == "pending" for entry in (files.read_json(run.uploads) or {}).get("uploads", [])
        ):
            plan = store.plan(index)
            runs.append((plan, run, conductors_output(store, index, plan)))
    upload(launch.uploader, runs)
