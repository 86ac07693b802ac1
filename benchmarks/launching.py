"""How long it takes to start, to submit and to stop."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator

from support.cluster import Cluster
from support.lab import Lab

from benchmarks.timing import DRAIN, Row, against, growth, race

SUBMITIT = """
    import submitit
    executor = submitit.SlurmExecutor("submitit")
    executor.update_parameters(nodes=4, ntasks_per_node=1, time=5)
    executor.submit(submitit.helpers.CommandFunction(["true"])).results()
"""
DEFAULT_KEY_EXCHANGE = "KexAlgorithms +curve25519-sha256"  # OpenSSH's own list, which holds it already


def local(slurm: Cluster) -> Iterator[Row]:
    ours, theirs = race(
        slurm,
        "muster run --on local --per rank --procs-per-node 8 -- true",
        "torchrun --standalone --nproc-per-node 8 --no-python true",
    )
    yield against("8 local ranks of `true`, to the verdict", ours, "torchrun", theirs, 0.2)


def on_slurm(slurm: Cluster) -> Iterator[Row]:
    slurm.write("with_submitit.py", SUBMITIT)
    # The controller schedules once a second, so each command starts at a random point of that second.
    between = f"{DRAIN}; sleep 0.$((RANDOM % 10))"
    commands = ("muster run --on slurm --nodes 4 -- true", "python with_submitit.py")
    ours, theirs = race(slurm, *commands, repeats=9, between=between)
    yield against("4-node Slurm job of `true`, to the verdict", ours, "submitit", theirs, 1.0)


def on_ssh(_: Cluster) -> Iterator[Row]:
    """A connection is most of pdsh's time, so the ratio depends on what the key exchange costs."""
    with Lab(128, sshd_conf=DEFAULT_KEY_EXCHANGE) as lab, Cluster.ssh(lab) as ssh:
        for hosts in (4, 32, 128):
            work = f"{hosts} ssh hosts of `true`, to the verdict"
            yield _against_pdsh(ssh, hosts, work, 1.75 if hosts == 32 else None)
    with Lab(32) as lab, Cluster.ssh(lab) as ssh:
        yield _against_pdsh(ssh, 32, "32 ssh hosts that offer only a cheap key exchange", None)


def _against_pdsh(ssh: Cluster, hosts: int, work: str, target: float | None) -> Row:
    names = f"'node[1-{hosts}]'"
    commands = (f"muster run --on ssh:{names} -- true", f"pdsh -S -R ssh -w {names} true")
    ours, theirs = race(ssh, *commands, repeats=3 if hosts > 32 else 5)
    return against(work, ours, "pdsh", theirs, target)


def sweeps(slurm: Cluster) -> Iterator[Row]:
    for points in (900, 1000, 9000):
        grid = f'{{n: "${{{{ range({points}) }}}}"}}'
        slurm.write(
            f"{points}.yaml", f"slurm: {{hold: true}}\nsweep: {{grid: {grid}}}\nrun: echo ${{{{ n }}}}\n"
        )
    loop = 'for n in $(seq 1000); do sbatch --hold --wrap "echo $n"; done'
    ours, theirs = race(slurm, "muster submit 1000.yaml --on slurm", loop, repeats=3, between=DRAIN)
    yield against("Submit 1,000 points", ours, "a loop of sbatch", theirs, 0.1)
    sizes = [f"muster submit {points}.yaml --on slurm" for points in (900, 9000)]
    yield growth("Submit 9,000 points", *race(slurm, *sizes, repeats=3, between=DRAIN))


def stopping(slurm: Cluster) -> Iterator[Row]:
    """By the keepers' records. The lab's hosts share one clock."""
    for peers, prelude in (("that obey SIGTERM", ":"), ("that ignore it", "trap '' TERM")):
        command = f"{prelude}; if [ $RANK = 31 ]; then sleep 2; exit 1; fi; exec sleep 600"
        shape = ("--nodes", "4", "--per", "rank", "--procs-per-node", "8", "--", "bash", "-c", command)
        figures = {}
        for name, on in (("Slurm", "slurm"), ("ssh", "ssh:node[1-4]")):
            spans = []
            for _ in range(3):
                [record] = slurm.json("run", "--on", on, *shape)
                ends = slurm.visible(record["dir"]).glob("*/ends/*.json")
                times = [json.loads(path.read_text())["time"] for path in ends]
                assert (len(times), record["rank"]) == (32, 31)
                spans.append(max(times) - min(times))
            figures[name] = statistics.median(spans)
        shown = ", ".join(f"{seconds:.2f} s on {name}" for name, seconds in figures.items())
        work = f"A rank's death until 31 peers {peers} are stopped"
        yield Row(work, shown, target="2 s", met=max(figures.values()) <= 2)


def help_text(slurm: Cluster) -> Iterator[Row]:
    ours, theirs = race(slurm, "muster --help", "torchx --help", repeats=11)
    yield against("`muster --help`", ours, "torchx", theirs, 0.5)
