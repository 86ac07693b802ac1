"""Each folder here holds what a release wrote, and every later release must open it. Never edit them.

status.json is what that release said of its runs.
"""

import json
import shutil
from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).parent.glob("format-*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, local):
    shutil.copytree(request.param / "runs", local.home / "runs")
    return request.param


def test_every_field_of_every_run_reads_the_same(local, release):
    then, now = json.loads((release / "status.json").read_text()), local.json("status")
    assert len(then) == 5
    for old, new in zip(then, now, strict=True):
        del old["dir"]  # the folder has moved
        assert {name: new[name] for name in old} == old


def test_logs_metrics_and_results_open(local, release):
    assert "connectFullMesh" in local.muster("logs", "retried", "--attempt", "1").stdout
    assert [row["loss"] for row in local.json("metrics", "retried")] == [4, 3, 2]
    assert [(row["split"], row["accuracy"]) for row in local.json("report", "retried")] == [("test", 0.75)]
    assert [row["cause"] for row in local.json("diagnose", "swept")] == [None, "gpu_oom", None]


def test_job_and_cluster_files_load(local, release):
    [plan] = local.json("run", release / "job.yaml", "--on", "hopper", "--dry-run")
    assert (plan["nodes"], plan["time"], plan["params"]) == (2, 300, {"lr": "1e-4"})
    assert len(local.json("run", release / "sweep.yaml", "--on", "hopper", "--dry-run")) == 3
