"""Which of the submitter's variables travel with a run, and which must not."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping

from muster.record.errors import MusterError
from muster.record.plan import Plan

# What an enclosing job or launcher left. srun reads many of these as options, and programs as their rank.
_STALE_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "PET_", "TORCHELASTIC_", "MUSTER_PORT")
_STALE = {
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_RANK", "ROLE_NAME", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "NNODES", "NPROC_PER_NODE"),
    *("MUSTER_RUN", "MUSTER_ATTEMPT", "MUSTER_HOSTS", "MUSTER_OUTPUT", "MUSTER_REPLICA", "MUSTER_TASK"),
    *("MUSTER_STATE", "MUSTER_CAUSE", "MUSTER_LOGS"),
}
_WAY_TO_SLURM = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}


def is_stale(name: str) -> bool:
    return name in _STALE or (name.startswith(_STALE_PREFIXES) and name not in _WAY_TO_SLURM)


def without_stale(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not is_stale(name)}


def secrets(plan: Plan, environ: Mapping[str, str]) -> dict[str, str]:
    names = (name.rstrip("?") for name in plan.secrets)
    return {name: environ[name] for name in names if environ.get(name)}


def carried(plans: Iterable[Plan], environ: Mapping[str, str]) -> dict[str, str]:
    """The values of `secrets` and `pass_env`. They travel by environment or standard input only."""
    values: dict[str, str] = {}
    for plan in {(tuple(plan.secrets), tuple(plan.pass_env)): plan for plan in plans}.values():
        for pattern in plan.pass_env:
            values.update({name: environ[name] for name in fnmatch.filter(environ, pattern)})
        values.update(secrets(plan, environ))
    return {name: value for name, value in values.items() if not is_stale(name)}


def require_secrets(plans: Iterable[Plan], environ: Mapping[str, str]) -> None:
    required = {name for plan in plans for name in plan.secrets if not name.endswith("?")}
    if missing := sorted(name for name in required if not environ.get(name)):
        raise MusterError(f"secret not set in this environment: {', '.join(missing)}")
