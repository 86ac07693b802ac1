"""Hooks that are stopped or cut off."""

from support import wait_until
from support.runs import asleep, ended, own_processes, sleeper, submit


def hanging_hook(cluster):
    name = submit(
        cluster, f"run: 'true'\nhooks: {{on_success: {sleeper(cluster)}, always: echo ran >>ledger}}\n"
    )
    wait_until(lambda: asleep(cluster))
    return name


def check(cluster, record):
    assert (record["state"], record["hooks"]["always"]) == ("succeeded", 0)
    assert record["hooks"]["on_success"] != 0
    assert (cluster.path / "ledger").read_text() == "ran\n"
    assert not asleep(cluster)


def test_cancel_stops_a_running_hook(local):
    check(local, local.json("cancel", hanging_hook(local))[0])


def test_always_follows_a_hook_whose_conductor_was_killed(cluster):
    name = hanging_hook(cluster)
    cluster.kill(own_processes(cluster, "conduct")[0])
    check(cluster, ended(cluster, name))


def test_always_follows_a_hook_whose_job_was_ended(slurm):
    name = hanging_hook(slurm)
    slurm.run("scancel", slurm.json("status", name)[0]["job_id"])
    check(slurm, ended(slurm, name))


def test_a_cancel_does_not_stop_the_hooks_that_it_sets_off(local):
    hook = "touch began; until [ -e go ]; do sleep 0.05; done"
    name = submit(local, f"run: {sleeper(local)}\nhooks:\n  on_failure: {hook}\n")
    wait_until(lambda: asleep(local))
    cancelling = local.spawn("cancel", name)
    wait_until((local.path / "began").exists)
    local.write("go", "")
    assert (cancelling.wait().returncode, ended(local, name)["hooks"]) == (0, {"on_failure": 0})
