"""A hook's run. Each has a keeper of its own, so that one that is cut off does not take the next along."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

from muster.record.outcome import NOT_RUN, Verdict
from muster.record.plan import Plan, Replica
from muster.runtime import tracking
from muster.runtime.crew import Crew
from muster.runtime.halt import Halt
from muster.runtime.roster import Roster, ports_needed

TIMEOUT = 3600.0  # a hook that hangs must not hold the hosts for ever
_ASSEMBLY = 120.0


def due(plan: Plan, state: str) -> list[str]:
    names = ("on_success" if state == "succeeded" else "on_failure", "always")
    return [name for name in names if any(hook.name == name for hook in plan.hooks)]


def run(crew: Crew, name: str, verdict: Verdict, node: int, is_cancelled: Callable[[], bool]) -> int:
    """Its exit code."""
    plan = crew.plan
    hook = next(hook for hook in plan.hooks if hook.name == name)
    env = {
        **hook.env,
        "MUSTER_STATE": verdict.state,
        "MUSTER_CAUSE": verdict.cause or "",
        "MUSTER_LOGS": crew.venue.on_hosts(crew.folder.logs),
    }
    hook = dataclasses.replace(hook, name=f"hook.{name}", replicas=[Replica([node])], env=env)
    with contextlib.suppress(Halt):  # a failure hook is wanted all the more
        crew.venue.distribute(plan, crew.folder, only_node=node)
    tracker = None
    with contextlib.suppress(OSError):
        tracker = tracking.begin(crew)
    try:
        crew.open(ports_needed([hook]), only_node=node)
        crew.wait_until(lambda: crew.assembled or crew.lost, _ASSEMBLY)
        crew.remove_beacons()
        ready = crew.ready.get((node, 0))
        if ready and not ready.get("error"):
            crew.start(Roster([hook], [], {node: ready}).start(hook))
            crew.wait_until(lambda: not crew.live or crew.terminated or is_cancelled(), TIMEOUT)
            if crew.live:
                crew.stop("cancelled", "TERM", plan.stop.grace)
                crew.await_tasks(plan.stop.grace)
    finally:
        crew.close()
    crew.venue.gather(plan, crew.wrote_output)
    if tracker:
        tracker.finish()
    # One that was stopped has not done its work, however politely it left.
    return next((end.exit_code or (NOT_RUN if end.stopped else 0) for end in crew.ends), NOT_RUN)
