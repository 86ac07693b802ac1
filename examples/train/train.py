"""Train a tiny language model with DistributedDataParallel: NCCL on GPUs, gloo without them.

It shows what a training script needs so that Muster can stop it and start it again with nothing lost:
checkpoints that appear whole, a save on SIGTERM or SIGUSR1, and data that depends only on the step.
"""

import argparse
import hashlib
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

VOCABULARY = 64
SEQUENCE = 32


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=8, help="sequences for each rank")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--pause", type=float, default=0, metavar="SECONDS", help="added to each step")
    return parser.parse_args()


def join_ranks():
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def batch(step, size, device):
    """Tokens that count upwards, but for one jump in ten."""
    random = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    jumps = torch.randint(VOCABULARY, (size, SEQUENCE + 1), generator=random)
    counting = torch.rand(jumps.shape, generator=random) < 0.9
    counting[:, 0] = False
    tokens = (torch.where(counting, 1, jumps).cumsum(dim=1) % VOCABULARY).to(device)
    return tokens[:, :-1], tokens[:, 1:]


def save(folder, step, model, optimizer):
    """Write under another name and rename, so that a crash never leaves half a checkpoint."""
    draft = folder / f".iter_{step}"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, draft / "state.pt")
    draft.rename(folder / f"iter_{step}")


def resume(folder, model, optimizer):
    """The last finished step. Rank 0 reads for all, since the hosts need not share a file system."""
    found = [None]
    if dist.get_rank() == 0 and (steps := [int(path.name[5:]) for path in folder.glob("iter_*")]):
        found = [torch.load(folder / f"iter_{max(steps)}" / "state.pt", map_location="cpu")]
        say(f"resuming from step {max(steps)}")
    dist.broadcast_object_list(found)
    if (state := found[0]) is None:
        return 0
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


def digest(model):
    weights = b"".join(weight.detach().cpu().numpy().tobytes() for weight in model.parameters())
    return hashlib.sha256(weights).hexdigest()[:16]


def say(line):
    """One write, so that the lines of ranks that share a log stay whole."""
    print(line + "\n", end="", flush=True)


def main():
    args = parse_arguments()
    signals = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda received, _: signals.append(received))

    device = join_ranks()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, args.width),
        nn.Linear(args.width, args.width),
        nn.GELU(),
        nn.Linear(args.width, VOCABULARY),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    folder = Path(os.environ.get("MUSTER_OUTPUT", ".")) / "ckpt"
    finished = resume(folder, model, optimizer)
    parallel = DistributedDataParallel(model)
    # DDP reorders its gradients after the first backward pass, and the order of a sum changes its last
    # bits. Spending that pass here keeps a resumed run equal to an undisturbed one.
    parallel(batch(0, args.batch_size, device)[0]).sum().backward()

    for step in range(finished + 1, args.steps + 1):
        started = time.perf_counter()
        inputs, targets = batch(step, args.batch_size, device)
        loss = nn.functional.cross_entropy(parallel(inputs).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(args.pause)

        # A signal reaches the ranks at different moments; summing it makes them stop at the same step.
        totals = torch.tensor([loss.item(), len(signals)], device=device)
        dist.all_reduce(totals)
        total_loss, stopping = totals.tolist()
        seconds = time.perf_counter() - started
        if rank == 0:
            metrics = {
                "step": step,
                "loss": round(total_loss / ranks, 4),
                "step_time_s": round(seconds, 6),
                "tokens_per_s": round(inputs.numel() * ranks / seconds),
            }
            say(json.dumps(metrics))
            if stopping or step % args.save_every == 0 or step == args.steps:
                save(folder, step, model, optimizer)
        if stopping and step < args.steps:
            dist.barrier()  # a rank that left now could get rank 0 killed in the middle of its save
            say(f"rank {rank} stopped at step {step}")
            dist.destroy_process_group()
            sys.exit(128 + signal.SIGTERM)  # unfinished work is not a success

    say(f"rank {rank} weights {digest(model)}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
