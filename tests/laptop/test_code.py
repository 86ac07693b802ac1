"""`code:` through the real command."""

import json
import os
import re
from pathlib import Path

import pytest
from support import images, tools


def test_the_example_trains_in_containers_from_a_laptop_on_the_code_that_was_submitted(laptop, lab):
    python = {Path(os.path.realpath(tools.VENV_BIN / "python")).parents[1], tools.VENV_BIN.parent} - {
        Path("/usr")
    }
    container = {
        "image": images.for_podman(lab, lab.nodes),
        "mounts": [images.HOST_PROGRAMS, *(f"{folder}:{folder}:ro" for folder in python)],
    }
    laptop.copy(tools.EXAMPLES / "train")
    settings = ["code=.", f"container={json.dumps(container)}", "slurm.hold=true", "procs_per_node=1"]
    flags = [f"--on={laptop.on}", f"--env=PATH={tools.VENV_BIN}:/usr/bin", *(f"--set={s}" for s in settings)]
    [queued] = laptop.json("submit", "job.yaml", *flags, "--", "--steps", "10", check=True)
    assert queued["state"] == "queued"

    laptop.write("train.py", "raise SystemExit('the edit reached the job')")
    lab.on("login", "scontrol", "release", queued["job_id"])
    [run] = laptop.json("wait", queued["id"])

    logs = laptop.muster("logs", run["id"]).stdout
    assert (run["state"], len(set(run["hosts"]))) == ("succeeded", 2), logs
    assert len(re.findall("podman runs", logs)) == 2
    assert laptop.json("metrics", run["id"])[-1]["step"] == 10
    assert laptop.visible(run["output"], "login").joinpath("ckpt/iter_10").owner() == "lab"


def test_one_copy_serves_a_sweep_its_retries_and_a_rerun(local):
    local.write("program.sh", 'echo frozen "$PWD"; exit 1')
    job = "code: .\nsweep: {grid: {n: [1, 2]}}\nretry: {max: 1, causes: [user_error]}\n"
    job += "run: sh program.sh ${{ n }}"
    sweep = local.muster("submit", local.write("job.yaml", job), "--on=local").stdout.strip()
    local.write("program.sh", "echo edited")
    local.muster("wait", sweep, check=False)

    runs = local.json("rerun", sweep)
    local.muster("cancel", *(run["id"] for run in runs), check=False)

    [copy] = (path for path in (local.home / "code").iterdir() if path.is_dir())
    lines = [log.read_text() for log in local.home.glob("runs/*/*/attempt-*/logs/node-0.log")]
    assert len(lines) >= 4
    assert set(lines) - {""} == {f"frozen {copy}\n"}


@pytest.mark.parametrize("source", [".", "{git: ., ref: v1}"])
def test_code_is_shipped_to_hosts_that_share_no_file_system(ssh, source):
    root = f"/scratch/{ssh.marker}"
    ssh.write("clusters.yaml", f"clusters: {{pod: {{backend: ssh, hosts: 'node[1-2]', root: {root}}}}}")
    ssh.write("bin/hello", '#!/bin/sh\necho "hello from $(hostname) in $PWD"', executable=True)
    (ssh.path / "link").symlink_to("bin/hello")
    ssh.write("job.yaml", f"nodes: 2\ncode: {source}\nrun: ./link")
    ssh.run(
        "sh", "-c", "git init && git add . && git -c user.name=t -c user.email=t commit -m 1 && git tag v1"
    )

    printed = ssh.muster("run", "job.yaml", "--on=pod").stdout

    assert sorted(re.findall(rf"hello from (\w+) in {root}/code/", printed)) == ["node1", "node2"]
