"""examples/train, with real PyTorch."""

import re

from support import wait_until
from support.tools import EXAMPLES


def weights(cluster, run):
    """Each rank's digest of its final weights."""
    return dict(re.findall(r"rank (\d+) weights (\w+)", cluster.muster("logs", run["id"]).stdout))


def test_trains_across_two_nodes(cluster):
    cluster.copy(EXAMPLES / "train")
    [run] = cluster.json("run", "job.yaml", "--on", cluster.on, check=True, timeout=240)
    assert len(set(run["hosts"])) == 2 or cluster.backend == "local"
    losses = [row["loss"] for row in cluster.json("metrics", run["id"])]
    assert len(losses) == 40
    assert losses[-1] < losses[0] / 2
    digests = weights(cluster, run)
    assert (sorted(digests), len(set(digests.values()))) == (["0", "1", "2", "3"], 1)


def test_a_cancelled_run_resumes_to_the_same_weights(local):
    local.copy(EXAMPLES / "train")
    job = ["job.yaml", "--on", "local", "--nodes", "1", "--procs-per-node", "3"]
    [undisturbed] = local.json("run", *job, check=True, timeout=240)

    output = ["--set", f"output={local.path}/output"]
    slow = local.spawn("run", *job, *output, "--", "--pause", "0.5", "--save-every", "1000")
    wait_until(lambda: '"step": 2,' in slow.stdout, timeout=180)
    assert local.json("cancel", "train")[0]["state"] == "cancelled"
    [resumed] = local.json("run", *job, *output, check=True, timeout=240)

    assert local.json("metrics", resumed["id"])[0]["step"] > 2
    assert len(weights(local, resumed)) == 3
    assert weights(local, resumed) == weights(local, undisturbed)
