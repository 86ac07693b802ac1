"""How a run can stand, and why it can end."""

from __future__ import annotations

STATES = ("queued", "running", "succeeded", "failed", "cancelled", "skipped", "lost", "unknown")
FINAL_STATES = frozenset({"succeeded", "failed", "cancelled", "skipped", "lost"})

# What `retry: N` retries: another attempt, perhaps on other hosts, can go better.
INFRASTRUCTURE_CAUSES = (
    "node_failure",
    "gpu_fault",
    "network",
    "rendezvous",
    "collective_timeout",
    "hang",
    "preempted",
)
CAUSES = (
    *INFRASTRUCTURE_CAUSES,
    "gpu_oom",
    "host_oom",
    "shared_memory",
    "cuda_error",
    "numerics",
    "crash",
    "user_error",
    "environment",
    "container",
    "disk",
    "time_limit",
    "missing_results",
    "service_not_ready",
    "unknown",
    "cancelled",
)

# The causes for which the host that a verdict names is itself to blame.
HOST_FAULTS = frozenset({"node_failure", "gpu_fault"})
