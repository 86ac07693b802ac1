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
