"""Separate submissions on one machine's GPUs."""

import os
import signal

import pytest
from support import tools, wait_until


@pytest.fixture
def here(local, jobs):
    return jobs(local, CUDA_VISIBLE_DEVICES="0,1,2,3")


def test_submissions_get_disjoint_gpus_whatever_their_root(local, here):
    first = here.submit("a", 2)
    elsewhere = {"MUSTER_HOME": local.base / "elsewhere"}
    second = here.submit("b", 1, **elsewhere)
    assert (here.gpus("a"), here.gpus("b")) == (["0,1"], ["2"])
    rows = local.json("hosts", "--on", "local", env=here.env, check=True)
    assert [(row["gpu"], row["state"], row["runs"]) for row in rows] == [
        ("0", "held", [first]),
        ("1", "held", [first]),
        ("2", "held", [second]),
        ("3", "free", []),
    ]
    lines = [
        line.split()[1:] for line in local.muster("hosts", "--on", "local", env=here.env).stdout.splitlines()
    ]
    assert ["0-1", "held", first] in lines and ["3", "free"] in lines
    here.end("a"), here.end("b")
    local.muster("wait", second, env=elsewhere)
    wait_until(lambda: not list(local.base.glob("muster-gpus-*/*")))


def test_runs_wait_in_order_and_a_large_one_is_not_overtaken(local, here):
    holder, large = here.submit("holder", 2), here.submit("large", 2, nodes=2)
    dropped = here.submit("dropped", 4)
    here.submit("small", 1)
    assert here.record("large")["reason"] == f"waits for 2 x 2 GPUs: held by {holder}"
    assert here.record("small")["reason"] == f"waits for 1 GPU: held by {holder}; behind {large}, {dropped}"
    assert [run["state"] for run in local.json("cancel", dropped)] == ["cancelled"]
    here.end("holder")
    assert here.gpus("large", 2) == ["0,1", "2,3"]
    here.waits("small", f"held by {large}")
    here.end("large")
    assert here.gpus("small") == ["0"] and not here.places("dropped")


def test_a_run_that_waits_for_another_holds_no_place_in_the_queue(local, here):
    first = here.submit("first", 2)
    here.submit("next", 4, more=f"after: [{first}]")
    here.submit("other", 2)
    assert here.gpus("other") == ["2,3"]
    here.waits("next", first)
    here.end("first", 1)
    assert local.json("wait", here.ids["next"])[0]["state"] == "skipped"  # though `other` has its GPUs
    local.muster("rerun", first, env=here.env)
    assert here.gpus("first", 2) == ["0,1", "0,1"]


def test_a_gpu_is_the_same_by_its_number_or_its_uuid(local, jobs, install_tool):
    here = jobs(local, PATH=f"{install_tool()}:{tools.PATH}")
    holder = here.submit("holder", 1, CUDA_VISIBLE_DEVICES="GPU-0a")
    here.submit("same", 1, CUDA_VISIBLE_DEVICES="0")
    here.submit("any", 1)
    assert (here.gpus("holder"), here.gpus("any")) == (["GPU-0a"], ["1"])
    here.waits("same", holder)


def test_a_filled_gpu_is_not_handed_out_and_who_waits_for_it_blocks_nobody(local, jobs, install_tool):
    fault = local.write("fault", "unlisted")
    here = jobs(local, PATH=f"{install_tool()}:{tools.PATH}", GPU_FAULT=fault, CUDA_VISIBLE_DEVICES="1,0")
    here.submit("both", 2)
    here.submit("one", 1)
    assert here.gpus("one") == ["0"]
    here.waits("both", "another process has filled")
    assert [row["state"] for row in local.json("hosts", "--on", "local", env=here.env)] == ["filled", "held"]
    here.end("one")
    local.write("fault", "")
    assert here.gpus("both") == ["1,0"]


def test_runs_keep_their_gpus_when_the_dispatcher_is_killed(local, here):
    orphan = here.submit("orphan", 4, more="retry: {max: 1, causes: [user_error, unknown], backoff: 0s}")
    here.started("orphan")
    here.kill(orphan, " dispatch ")
    later = here.submit("later", 4)
    here.waits("later", f"held by {orphan}")
    here.end("orphan", 3)
    # Between two attempts either may come first, but they never run together.
    wait_until(lambda: here.places("later"))
    assert here.record("orphan")["state"] != "running"
    here.end("later")
    runs = local.json("wait", orphan, later)
    assert [(run["state"], run["attempts"]) for run in runs] == [("failed", 2), ("succeeded", 1)]


@pytest.mark.parametrize("victim", [" conduct ", " keep "])
def test_the_next_run_starts_once_a_killed_runs_tasks_are_gone(local, here, victim):
    killed = here.submit("killed", 4)
    here.started("killed")
    here.submit("next", 4)
    [oldest, *_] = sorted(local.processes(victim), key=lambda process: process.pid)
    local.kill(oldest)
    here.started("next")
    assert not here.is_alive("killed")
    assert local.json("wait", killed)[0]["state"] in ("failed", "lost")


def test_a_dead_runs_gpus_come_free_and_its_tasks_go_first(local, here):
    dead = here.submit("dead", 4)
    here.started("dead")
    wait_until(lambda: [each for each in local.processes("dead.end") if each.command.startswith("sh ")])
    muster = local.processes("__main__.py")
    for number in (signal.SIGSTOP, signal.SIGKILL):  # all at once, so that none can tidy up
        for process in muster:
            local.kill(process, number)
    assert here.is_alive("dead")
    here.submit("next", 4)
    here.started("next")
    assert not here.is_alive("dead")
    assert local.json("status", dead)[0]["state"] == "lost"


def test_a_run_inside_a_task_shares_out_that_tasks_gpus(local, here):
    job = """
        gpus_per_node: 2
        run: |
          until [ -e go ]; do sleep 0.05; done
          note='echo $CUDA_VISIBLE_DEVICES >> inner.at'
          meet='until [ $(wc -l < inner.at) = 2 ]; do sleep 0.05; done'
          inner() { muster run --on local --gpus-per-node 1 -- sh -c "$note; $meet"; }
          inner & first=$!
          inner
          wait $first
    """
    here.submit("before", 2)
    [outer] = local.json("submit", local.write("outer.yaml", job), "--on", "local", env=here.env)
    here.submit("waiter", 4)
    local.write("go", "")
    assert local.json("wait", outer["id"])[0]["state"] == "succeeded"
    assert here.places("inner") == ["2", "3"]


def test_the_variable_in_force_is_narrowed_and_pass_env_does_not_undo_it(local):
    job = """
        nodes: 2
        gpus_per_node: 2
        pass_env: ['*_DEVICES']
        run: env | grep _VISIBLE_ > seen-$NODE_RANK
    """
    for given, expected in [
        ({"HIP": "4,5,6,7"}, ["HIP_VISIBLE_DEVICES=6,7"]),
        ({"ROCR": "1,3,5,7"}, ["ROCR_VISIBLE_DEVICES=5,7"]),
    ]:
        env = {f"{name}_VISIBLE_DEVICES": value for name, value in given.items()}
        local.muster("run", local.write("job.yaml", job), "--on", "local", env=env)
        assert (local.path / "seen-1").read_text().split() == expected


def test_the_model_is_that_of_the_runs_own_gpus(local, install_tool):
    env = {"PATH": f"{install_tool()}:{tools.PATH}", "GPU_FAULT": "mig", "CUDA_VISIBLE_DEVICES": "MIG-1def"}
    [run] = local.json("submit", "--on", "local", "--gpus-per-node", 1, "--", "sleep", 600, env=env)
    name = wait_until(lambda: local.json("status", run["id"])[0]["gpu_name"])
    assert name == "NVIDIA H100 80GB HBM3 MIG 3g.40gb"


def test_a_laptop_gpu_is_one_gpu(local, install_tool):
    env = {"PATH": f"{install_tool()}{os.pathsep}{tools.PATH}", "GPU_MODELS": "NVIDIA RTX 4090 Laptop GPU"}
    refused = local.muster("run", "--on", "local", "--gpus-per-node", 2, "--", "true", env=env, check=False)
    assert refused.returncode == 2 and "this machine shows 1" in refused.stderr
