import csv

JOB = """
name: bench
sweep:
  grid: {size: [1, 2, 64]}
run: python bench.py ${{ size }} $SPEED
results:
  patterns: {accuracy: 'acc=([\\d.]+)'}
  skip_steps: 1
"""
BENCH = """
import json, sys
size, speed = map(int, sys.argv[1:])
if size > 8:
    sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 9.00 GiB")
for step, share in enumerate([0.1, 1, 1], 1):
    print(json.dumps({"step": step, "loss": 4 - step, "tokens_per_s": size * speed * share}))
print("acc=0.5")
"""


def test_a_sweep_is_reported_and_gated(local):
    local.write("job.yaml", JOB)
    local.write("bench.py", BENCH)
    first = local.json("run", "job.yaml", "--on", "local", env={"SPEED": 100})

    assert [step["loss"] for step in local.json("metrics", first[0]["id"])] == [3, 2, 1]
    rows = local.json("report", "bench", "--csv", "base.csv", "--html", "report.html")
    assert [
        (row["size"], row["cause"], row["tokens_per_s"], row["accuracy"], row["best"]) for row in rows
    ] == [
        (2, None, 200, 0.5, True),
        (1, None, 100, 0.5, False),
        (64, "gpu_oom", None, None, False),
    ]
    with (local.path / "base.csv").open() as file:
        assert [row["id"] for row in csv.DictReader(file)] == [row["id"] for row in rows]
    assert "Tried to allocate 9.00 GiB" in (local.path / "report.html").read_text()
    assert "Tried to allocate 9.00 GiB" in local.muster("report", "bench", "--markdown").stdout

    local.json("run", "job.yaml", "--on", "local", env={"SPEED": 90})
    for baseline in ("base.csv", first[0]["sweep"]):
        gate = local.muster("report", "bench", "--baseline", baseline, check=False)
        assert gate.returncode == 1
        assert "size=2: tokens_per_s went from 200 to 180 (-10.0%)" in gate.stderr
        local.muster("report", "bench", "--baseline", baseline, "--tolerance", "15%")


def test_a_benchmark_that_served_nothing_fails_its_run(local):
    local.write("empty.json", '{"completed": 0, "output_throughput": 0.0}')
    job = "run: cp empty.json $MUSTER_OUTPUT/c4.json\nresults: {files: ['c{concurrency}.json']}"
    (run,) = local.json("run", local.write("job.yaml", job), "--on", "local")
    (row,) = local.json("report", run["id"])
    assert (run["cause"], row["cause"], row["concurrency"]) == ("missing_results", "missing_results", 4)
