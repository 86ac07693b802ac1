"""Stands in for batch inference: each rank doubles its share of a data set's numbers."""

import argparse
import json
import os
import socket
from pathlib import Path

parser = argparse.ArgumentParser()
for flag in ("--checkpoint", "--data", "--out", "--batch-size", "--max-tokens"):
    parser.add_argument(flag, required=True)
args = parser.parse_args()
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

samples = Path(args.data, "samples").read_text().split()
shard = {
    "scores": [2 * int(sample) for sample in samples[rank::ranks]],
    "host": socket.gethostname(),
    "gpu": os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])],
    "cache": os.environ["TRITON_CACHE_DIR"],
    **vars(args),
}
Path(args.out, f"shard-{rank}.json").write_text(json.dumps(shard))
