"""Works out the global rank and the host behind a clue, from the rest of the log."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from muster.diagnosis.clue import Clue, Origin
from muster.diagnosis.signature import Weight

_NOBODY = frozenset({"time_limit", "preempted", "cancelled"})
_MESSAGE_LINES = 8  # only the first line of a long message bears its rank
_WIDEST_NODE = 8
_LAUNCHER_WORDS = ("elastic", "sigkill_handler", "[default", "Setting OMP_NUM_THREADS")


def identify(root: Clue, failures: Sequence[Clue], places: Sequence[Clue]) -> Origin:
    if root.meaning in _NOBODY:
        return Origin()
    if root.meaning == "node_failure" and root.weight is not Weight.SITE:
        # A dead host prints nothing, so only a line that names it counts.
        named = (clue.facts.get("host") for clue in (root, *failures) if clue.meaning == root.meaning)
        return Origin(host=next(filter(None, named), None))

    root = _first_witness(root, failures)
    who = replace(root.origin)
    echoes = {clue.origin.rank for clue in failures if _is_complaint(clue) and clue.meaning != root.meaning}
    workers = dict(_root_causes(places))
    summaries = [worker for line, worker in workers.items() if line >= root.line]
    summaries.sort(key=lambda worker: worker.rank in echoes)
    processes = [clue.origin for clue in places if clue.origin.pid and "rank" in clue.facts]
    exits = _exits_after(root, failures)

    # From the surest source to the least: its pid, its message, the next death, torchrun's summary, srun.
    if who.pid is not None:
        _complete(who, [other for other in (*summaries, *processes, *exits) if other.pid == who.pid])
    if who.rank is None:
        same = _same_message(root, failures)
        first = summaries[0].rank if summaries else None
        _complete(who, sorted(same, key=lambda other: other.rank != first))
    if not who.has_rank:
        _complete(who, [other for other in exits if other.has_rank])
    if who.rank is None:
        _complete(who, summaries)
    elif who.host is None:
        _complete(who, [other for other in (*workers.values(), *processes) if other.rank == who.rank])
    if who.task is None or who.host is None:
        tasks = [Origin(task=other.task, host=other.host) for other in exits if other.task is not None]
        if who.rank is None or who.task is not None:
            _complete(who, tasks)
    if who.rank is None:
        who.rank = _deduced_rank(who, failures, places)
    return who


def shows_launcher(failures: Sequence[Clue], places: Sequence[Clue]) -> bool:
    """Whether the log is of a program that starts ranks of its own."""
    return any(
        "local" in clue.facts or "width" in clue.facts or any(word in clue.text for word in _LAUNCHER_WORDS)
        for clue in (*failures, *places)
    )


def _is_complaint(clue: Clue) -> bool:
    return clue.meaning in ("network", "collective_timeout") and clue.weight < Weight.ERROR


def _exits_after(root: Clue, failures: Sequence[Clue]) -> list[Origin]:
    """The processes whose death a supervisor reports; first those that died as `root` would make them."""
    exits = [
        clue
        for clue in failures
        if clue.line > root.line and clue.fatal and clue.facts and clue.meaning != "cancelled"
    ]
    if root.exception:
        exits.sort(key=lambda clue: (clue.status or 0) > 128)
    elif root.meaning in ("crash", "shared_memory", "host_oom"):
        exits.sort(key=lambda clue: clue.meaning != root.meaning)
    return [clue.origin for clue in exits]


def _first_witness(root: Clue, failures: Sequence[Clue]) -> Clue:
    """The kernel and the scheduler report after the event, and know no ranks. The victim showed it first."""
    if root.origin.has_rank:
        return root
    causes = (root.meaning, "cuda_error") if root.meaning == "gpu_fault" else (root.meaning,)
    for clue in failures:
        if clue.line < root.line and clue.age == root.age and clue.meaning in causes and clue.origin.has_rank:
            return replace(clue, origin=replace(clue.origin, host=clue.origin.host or root.origin.host))
    return root


def _complete(who: Origin, others: Sequence[Origin]) -> None:
    """Fill the gaps from the first of `others` that could be the same process."""
    for other in others:
        if not who.differs_from(other):
            for name, value in vars(other).items():
                if getattr(who, name) is None:
                    setattr(who, name, value)
            return


def _root_causes(places: Sequence[Clue]) -> Iterator[tuple[int, Origin]]:
    """The workers in torchrun's summaries, those that it calls the root cause first."""
    workers: list[tuple[bool, int, Origin]] = []
    is_root: dict[int | None, bool] = {}  # by srun's label, since summaries interleave
    current: dict[int | None, Origin] = {}
    for clue in places:
        task = clue.origin.task
        if "root" in clue.facts:
            is_root[task] = True
        elif "host" in clue.facts:
            current[task] = Origin(task=task, host=clue.facts["host"].split(".")[0])
        elif "local" in clue.facts:
            worker = current.setdefault(task, Origin(task=task))
            worker.rank, worker.local = clue.origin.rank, clue.origin.local
            workers.append((not is_root.pop(task, False), clue.line, worker))
        elif "status" in clue.facts and task in current:
            current.pop(task).pid = clue.origin.pid
    for _, line, worker in sorted(workers, key=lambda entry: entry[:2]):
        yield line, worker


def _same_message(root: Clue, failures: Sequence[Clue]) -> list[Origin]:
    """Origins of the lines that tell of the same failure, and do bear a rank."""
    ranked = [clue for clue in failures if clue.origin.rank is not None and clue.age <= root.age]
    same_cause = [clue for clue in ranked if clue.meaning == root.meaning and clue.weight > Weight.SYMPTOM]
    if root.exception or root.fatal:
        return [
            clue.origin
            for clue in same_cause
            if root.meaning != "user_error" or clue.exception == root.exception
        ]
    # PyTorch's error follows NCCL's warning, or quotes it a few lines down.
    near = [clue for clue in ranked if abs(clue.line - root.line) <= _MESSAGE_LINES and "NCCL" in clue.text]
    if root.origin.local is not None and "NCCL" in root.text:
        near = [clue for clue in near if (clue.origin.rank or 0) % 4 == root.origin.local % 4]
    else:
        near = [clue for clue in near if clue.line < root.line and clue.exception]
    return [clue.origin for clue in (*same_cause, *near)]


def _deduced_rank(who: Origin, failures: Sequence[Clue], places: Sequence[Clue]) -> int | None:
    if who.task is not None and not shows_launcher(failures, places):
        return who.task  # srun started the ranks itself
    if who.local is None:
        return None
    origins = [clue.origin for clue in (*failures, *places)]
    # The first rank of each node that has shown both of its numbers.
    firsts = {one.rank - one.local for one in origins if one.rank is not None and one.local is not None}
    widths = [int(clue.facts["width"][:9]) for clue in places if "width" in clue.facts]
    if who.task is not None and (widths or who.task == 0):
        return who.task * max(widths, default=0) + who.local
    alone = firsts <= {0} and len({one.host for one in origins} - {None}) <= 1
    beyond = any(one.task or (one.rank or 0) >= _WIDEST_NODE for one in origins)
    return who.local if alone and not beyond else None
