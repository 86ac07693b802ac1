"""The example training ends with an undisturbed run's weights, whatever happens on the way."""

import re
import signal

import pytest
from support import wait_until
from support.cluster import Cluster
from support.runs import ended, logs, pool, status
from support.tools import EXAMPLES

# One process a node keeps PyTorch's start-up from filling the test.
JOB = ["job.yaml", "--procs-per-node", "1", "--per", "rank", "--set", "run=python train.py"]
RETRY = ["--set", "retry={max: 9, backoff: 0.1s, causes: [node_failure, preempted, time_limit, hang]}"]


def weights(cluster, name):
    return re.findall(r"rank \d+ weights (\w+)", logs(cluster, name))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with Cluster.local(tmp_path_factory.mktemp("undisturbed")) as local:
        local.copy(EXAMPLES / "train")
        local.muster("run", *JOB, "--on", "local")
        return weights(local, "train")


def submit(cluster, *flags, pause=0.2):
    cluster.copy(EXAMPLES / "train")
    cluster.muster("submit", *JOB, *RETRY, "--on", cluster.on, *flags, "--", "--pause", pause)


def start(cluster, *flags):
    """Submit, and wait until there is a checkpoint."""
    submit(cluster, *flags)
    wait_until(lambda: '"step": 11,' in logs(cluster, "train"), 200)
    return status(cluster, "train")


def assert_resumed(cluster, undisturbed, cause):
    record = ended(cluster, "train", 280)
    assert record["state"] == "succeeded", record
    assert f'"cause": "{cause}"' in cluster.visible(f"{record['dir']}/attempt-1/verdict.json").read_text()
    assert "resuming from step" in logs(cluster, "train")
    assert weights(cluster, "train") == undisturbed
    assert len(undisturbed) == 2
    return record


@pytest.mark.parametrize(("backend", "node"), [("slurm", 1), ("slurm", 0), ("ssh", 1)])
def test_a_node_is_powered_off(request, undisturbed, backend, node):
    cluster = request.getfixturevalue(backend)
    if backend == "ssh":
        pool(cluster, lease="6s")
    victim = start(cluster)["hosts"][node]
    cluster.lab.off(victim)
    assert victim not in assert_resumed(cluster, undisturbed, "node_failure")["hosts"]


def test_a_preemption(slurm, undisturbed):
    start(slurm)
    slurm.run("sbatch", "--wait", "-p", "urgent", "--exclusive", "-N", len(slurm.hosts), "--wrap", "true")
    assert_resumed(slurm, undisturbed, "preempted")
    assert "stopped at step" in logs(slurm, "train", "--attempt", "1")


def test_a_time_limit(slurm, undisturbed):
    # Slurm's own limit of a minute, with the signal 30 s before it: less than the steps' pauses take.
    submit(slurm, "--time", "1m", "--set", "stop={signal: USR1, grace: 30s}", pause=0.8)
    assert_resumed(slurm, undisturbed, "time_limit")


def test_a_hang(ssh, undisturbed):
    start(ssh, "--set", "hang_timeout=25s")
    ssh.kill(
        next(each for each in ssh.processes("train.py") if each.command.startswith("python")), signal.SIGSTOP
    )
    assert_resumed(ssh, undisturbed, "hang")
