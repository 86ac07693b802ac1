"""Short ways from a job to its plans."""

import subprocess
from pathlib import Path

from hypothesis import HealthCheck, settings

from muster import spec

ENVIRON = {"HOME": "/home/me", "PATH": ""}


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=HealthCheck,
    )


def compile_job(job, on="local", environ=(), code=None, **flags):
    """`job` is a mapping, or YAML text or bytes, which becomes job.yaml in the current folder."""
    if isinstance(job, dict):
        job = spec.from_mapping(job)
    elif not isinstance(job, spec.Job):
        Path("job.yaml").write_bytes(job if isinstance(job, bytes) else job.encode())
        job = spec.load("job.yaml")
    job = spec.override(job, **flags)
    environ = {**ENVIRON, **dict(environ)}
    site = spec.choose_cluster(on, job, environ)
    return spec.compile_job(
        job, site, submission_id="job-1", folder="/runs/job-1", environ=environ, code=code
    )


def plan_of(job, **options):
    (plan,) = compile_job(job, **options).plans
    return plan


def run(group):
    return subprocess.run(group.command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
