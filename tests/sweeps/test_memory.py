"""`memory_grows_with` skips only the points that are bound to fail."""

import pytest
from support.runs import submit

from muster.record.submission import Cluster, Point, Submission
from muster.runtime.pruning import ruled_out

OOM = "torch.OutOfMemoryError: CUDA out of memory."
TAKEN = (
    f"{OOM} Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 79.15 GiB of which 9.00 MiB is free."
    " Process 4001 has 77.90 GiB memory in use. Including non-PyTorch memory, this process has 1.20 GiB"
    " memory in use."
)


@pytest.mark.parametrize(
    ("derive", "used", "message", "later"),
    [
        ("{recompute: mbz >= 8}", "recompute", OOM, ["succeeded", "succeeded"]),
        ("{recompute: mbz >= 16}", "recompute", OOM, ["skipped", "succeeded"]),
        ("{}", "'--recompute' if mbz >= 16 else ''", OOM, ["skipped", "succeeded"]),
        ("{accum: 64 // mbz}", "accum", OOM, ["skipped", "skipped"]),
        ("{accum: 64 // mbz}", "accum", TAKEN, ["succeeded", "succeeded"]),
    ],
    ids=["a switch", "a later switch", "a switch in place", "accumulation", "another process"],
)
def test_larger_points_run_if_they_might_fit(local, derive, used, message, later):
    job = f"""
        sweep: {{grid: {{mbz: [4, 8, 16]}}, derive: {derive}, max_running: 1, memory_grows_with: [mbz]}}
        run: |
          echo ${{{{ {used} }}}} ${{{{ label }}}} ${{{{ output }}}}
          if [ ${{{{ mbz }}}} = 4 ]; then echo "{message}"; exit 1; fi
    """
    first, *others = local.json("wait", submit(local, job))
    assert (first["cause"], "Another process" in first["advice"]) == ("gpu_oom", message == TAKEN)
    assert [record["state"] for record in others] == later


@pytest.mark.parametrize(
    ("name", "values", "skipped"),
    [
        ("grad_accum_steps", (2, 1, 1), [1, 2]),
        ("lr", (1e-4, 1.4e-4, 2e-4), [1, 2]),
        ("global_batch_size", (32, 64, 128), [1, 2]),
        ("max_len", (1028, 1032, 1040), [1, 2]),
        ("k", (16, 8, 4), [1, 2]),
        ("run", ("mbz4", "mbz8", "mbz16"), [1, 2]),
        ("args", ("--tp 1 --accum 4", "--tp 1 --accum 2", "--tp 2 --accum 1"), [1]),
        ("engine", ({"gas": 2, "zero": 1}, {"gas": 1, "zero": 1}, {"gas": 1, "zero": 3}), [1]),
        ("k", (0, 0, 1), [1]),
        ("k", (1, 3, 3), []),
        ("tp", (1, 2, 4), []),
        ("seq_len", (4096, 2048, 1024), []),
        ("dtype", ("fp32", "fp16", "fp8"), []),
        ("optimizer", ("adam", "adam", "sgd"), [1]),
        ("offload", (None, None, "cpu"), [1]),
    ],
)
def test_a_derived_param_spares_a_point_unless_it_merely_follows_the_size(name, values, skipped):
    points = [Point("", "", {"mbz": 4 << at, name: value}, [], "") for at, value in enumerate(values)]
    sweep = Submission("", "", Cluster("", ""), points, memory_grows_with=["mbz"], derived=[name])
    assert ruled_out(sweep, 0) == skipped
