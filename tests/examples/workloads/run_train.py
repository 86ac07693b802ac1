"""Stands in for nanotron: its config, its log lines and a real profiler trace, of a tiny model on CPUs."""

import os
import sys
import time
from pathlib import Path

import yaml

config = yaml.safe_load(Path(sys.argv[sys.argv.index("--config-file") + 1]).read_text())
split, tokens = config["parallelism"], config["tokens"]
ranks = split["dp"] * split["tp"] * split["pp"]
assert ranks == int(os.environ["WORLD_SIZE"])
print("environment:", *(os.environ[name] for name in ("CONDA_DEFAULT_ENV", "TMPDIR", "HF_TOKEN")), flush=True)
if tokens["micro_batch_size"] > 1:
    sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")

import torch  # noqa: E402  A point that does not fit need not wait for this.

torch.distributed.init_process_group("gloo")
weights = torch.ones(64, 64, requires_grad=True)
save = torch.profiler.tensorboard_trace_handler(config["profiler"]["profiler_export_path"] + "/first")
schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=1)
with torch.profiler.profile(schedule=schedule, on_trace_ready=save) as profiler:
    for step in range(1, tokens["train_steps"] + 1):
        began = time.perf_counter()
        with torch.profiler.record_function("forward"):
            loss = (weights @ weights).mean()
        loss.backward()
        torch.distributed.all_reduce(weights.grad)
        profiler.step()
        if os.environ["RANK"] == "0":
            print(
                f"[INFO|DP=0|PP=0|TP=0|n1]: iteration: {step} / {tokens['train_steps']}"
                f" | elapsed_time_per_iteration_ms: {(time.perf_counter() - began) * 1000:.3g}"
                f" | tokens_per_sec_per_gpu: {step}K | lm_loss: {loss.item():.3g}",
                flush=True,
            )
torch.distributed.destroy_process_group()
