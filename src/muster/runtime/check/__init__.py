"""Host checks: `host` runs on every host at once, and `assess` turns their reports into findings."""

from __future__ import annotations

from muster.record.plan import Plan
from muster.runtime.check.assessment import assess
from muster.runtime.check.findings import Finding

__all__ = ["Finding", "arguments", "assess"]


def arguments(plan: Plan) -> list[str]:
    """What the `check` program must know of the job, beyond its environment."""
    args = [f"--gpus={plan.gpus_per_node or 0}"]
    if plan.interface:
        args.append(f"--interface={plan.interface}")
    if plan.groups and all(group.container for group in plan.groups):
        args.append("--contained")
    return args
