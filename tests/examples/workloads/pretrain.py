"""Stands in for Megatron: five steps, and with --exit-signal-handler a sixth when TERM comes."""

import json
import os
import signal
import sys
from pathlib import Path

args, node = sys.argv[1:], int(os.environ["NODE_RANK"])
seen = {"args": args, "env": dict(os.environ), "in_container": Path("/run/.containerenv").exists()}
Path(os.environ["MUSTER_OUTPUT"], f"node-{node}.json").write_text(json.dumps(seen))
saves = Path(args[args.index("--save") + 1]) if "--save" in args else None


def train(step):
    if saves and node == 0:
        (saves / f"iter_{step:07}").mkdir(parents=True)
        (saves / f"iter_{step:07}/model.pt").write_text("weights")
        (saves / "latest_checkpointed_iteration.txt").write_text(str(step))
    print(f" iteration {step}/ 100 | elapsed time per iteration (ms): 812.4 | lm loss: {1 / step:E} |")


waits = "--exit-signal-handler" in args
if waits:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
for step in range(1, 6):
    train(step)
if waits:
    print(f"node {node} is training", flush=True)
    signal.sigwait([signal.SIGTERM])
    train(6)
    print(f"node {node} saved and stopped")
