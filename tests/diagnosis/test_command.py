"""`muster diagnose`, as a user runs it."""

import gzip
from pathlib import Path

import pytest

OOM = "[rank11]: torch.OutOfMemoryError: CUDA out of memory."


def test_files_and_standard_input_in_the_order_given(local):
    local.write("bad.log.gz", gzip.compress(f"start\n{OOM}\n".encode()))
    local.write("good log", "step 1 loss=2.0\n")
    bad, piped, good = local.json(
        "diagnose", "bad.log.gz", "-", "good log", input="KeyError: 1\n", check=True
    )
    assert bad == {
        "file": "bad.log.gz",
        "cause": "gpu_oom",
        "rank": 11,
        "host": None,
        "evidence": OOM,
        "line": 2,
        "advice": "Lower the micro-batch size, or shard or recompute more.",
        "id": None,
        "state": None,
    }
    assert (piped["file"], piped["cause"]) == ("-", "user_error")
    assert good == dict.fromkeys(bad) | {"file": "good log"}
    assert local.muster("diagnose", "bad.log.gz").stdout.splitlines()[:2] == [
        "bad.log.gz: gpu_oom on rank 11",
        f"  line 2: {OOM}",
    ]


@pytest.mark.parametrize(
    ("args", "message"),
    [(["logs/none.log"], "no such file"), (["none"], "no such file"), (["."], "folder"), ([], "name a log")],
)
def test_bad_input(local, args, message):
    result = local.muster("diagnose", "--json", *args, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_sites_signatures(local):
    local.write(
        "clusters.yaml",
        """
        clusters:
          here:
            backend: local
            signatures:
              - {cause: disk, pattern: 'vault: code 9\\d', advice: Ask the storage team.}
        """,
    )
    local.write("a.log", "vault: code 12\nvault: code 93\n")
    (row,) = local.json("diagnose", "a.log")
    assert (row["cause"], row["line"], row["advice"]) == ("disk", 2, "Ask the storage team.")


def test_a_run(local):
    program = "echo start; [ $RANK = 0 ] && exec sleep 60; python -c 'import no_such_module'"
    (run,) = local.json(
        "run", "--on", "local", "--per", "rank", "--procs-per-node", "2", "--", "bash", "-c", program
    )
    (row,) = local.json("diagnose", run["id"], check=True)
    assert (row["id"], row["cause"], row["rank"]) == (run["id"], "environment", 1)
    assert Path(row["file"]).read_text().splitlines()[row["line"] - 1] == row["evidence"]


def test_slurm_jobs_that_muster_did_not_launch(slurm):
    def sbatch(command):
        return slurm.run("sbatch", "--parsable", "--wrap", command).stdout.strip()

    jobs = [sbatch(command) for command in (f"echo '{OOM}'; exit 1", "exit 3", "true", "sleep 600")]
    slurm.wait_until(lambda: slurm.run("squeue", "-ho", "%i %T").stdout.split() == [jobs[3], "RUNNING"])
    slurm.run("scancel", jobs[3])
    slurm.wait_until(lambda: not slurm.run("squeue", "-h").stdout)
    rows = slurm.json("diagnose", *(f"--job={job}" for job in jobs), check=True)
    assert [(row["id"], row["cause"]) for row in rows] == list(
        zip(jobs, ["gpu_oom", "user_error", None, "cancelled"], strict=True)
    )
    assert (rows[0]["rank"], rows[0]["line"]) == (11, 1)
    assert slurm.muster("diagnose", "--job", "987654", check=False).returncode == 2


def test_a_slurm_job_from_a_laptop(laptop):
    submit = ["sbatch", "--parsable", "--output", f"{laptop.marker}.out", "--wrap", f"echo '{OOM}'; exit 1"]
    job = laptop.lab.on("login", *submit).stdout.strip()
    laptop.wait_until(lambda: not laptop.lab.on("login", "squeue", "-h").stdout)
    (row,) = laptop.json("diagnose", "--job", job, "--on", laptop.on, check=True)
    assert (row["state"], row["cause"], row["rank"]) == ("FAILED", "gpu_oom", 11)


def test_an_oom_that_another_process_caused_gets_its_own_advice(local):
    asked = "Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 80.00 GiB of which 1.00 GiB is free."
    other, own = "Process 7 has {} GiB memory in use.", "this process has {} GiB memory in use."
    held = "Of the allocated memory {} GiB is allocated by PyTorch, and 1.00 GiB is reserved by PyTorch"
    old = "(GPU 0; 80.00 GiB total capacity; 5 GiB already allocated; 9 MiB free; {} GiB reserved in total"
    by_another = {
        f"{asked} {other.format(77)} {own.format(2)}": True,
        f"{asked} {other.format(4.5) * 16} {own.format(7)}": True,
        f"{asked} {own.format(40)}": True,  # the other one is outside this container
        f"{asked} {other.format(39)} {other.format(40)} {held.format(37)}": True,
        f"{asked} {held.format(20)}": True,
        old.format(6): True,
        "Free memory on device (9.5/79.2 GiB) on startup is less than desired GPU memory utilization": True,
        f"{asked} {own.format(79)}": False,
        f"{asked} {other.format(79)} {held.format(70)}": False,  # itself, under the host's pid
        f"{asked} {other.format(0.5) * 7} {own.format(75.5)}": False,  # its peers' contexts
        f"{asked.replace('2.00', '90.00')} {other.format(40)} {own.format(39)}": False,
        f"{asked} {held.format(68)}": False,
        old.format(74): False,
        asked: False,
    }
    for number, figures in enumerate(by_another):
        local.write(f"{number}.log", f"{OOM} {figures}\n")
    rows = local.json("diagnose", *(f"{number}.log" for number in range(len(by_another))))
    assert {row["cause"] for row in rows} == {"gpu_oom"}
    assert [row["advice"].startswith("Another process") for row in rows] == list(by_another.values())
