"""Works out the global rank and the host behind a clue, from the rest of the log."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from muster.diagnosis.clue import Clue, Origin
from muster.diagnosis.signature import Weight

_NOBODY = frozenset({"time_limit", "preempted", "cancelled"})
_MESSAGE_LINES = 8  # only the first line of a long message bears its rank


def identify(root: Clue, failures: Sequence[Clue], places: Sequence[Clue]) -> Origin:
    if root.meaning in _NOBODY:
        return Origin()
    if root.meaning == "node_failure":  # a dead host prints nothing, so only a line that names it counts
        named = (clue.facts.get("host") for clue in (root, *failures) if clue.meaning == root.meaning)
        return Origin(host=next(filter(None, named), None))

    root = _first_witness(root, failures)
    who = replace(root.origin)
    summaries = [worker for line, worker in _root_causes(places) if line >= root.line]
    processes = [clue.origin for clue in places if clue.origin.pid and "rank" in clue.facts]
    later = [clue for clue in failures if clue.line > root.line]
    exits = [clue.origin for clue in later if clue.fatal and clue.facts and clue.meaning != "cancelled"]

    if who.pid is not None:
        _complete(who, [other for other in (*summaries, *processes, *exits) if other.pid == who.pid])
    if who.rank is None:
        _complete(who, _same_message(root, failures))
    if who.rank is None and who.local is None:
        _complete(who, [other for other in exits if other.local is not None or other.rank is not None])
    if who.rank is None:
        _complete(who, summaries)
    elif who.host is None:
        _complete(who, [other for other in (*summaries, *processes) if other.rank == who.rank])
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
        clue.origin.local is not None or "width" in clue.facts or word in clue.text
        for clue in (*failures, *places)
        for word in ("elastic", "sigkill_handler", "ChildFailedError")
    )


def _first_witness(root: Clue, failures: Sequence[Clue]) -> Clue:
    """The kernel and the scheduler report after the event, and know no ranks. The victim showed it first."""
    if root.origin.rank is not None or root.origin.local is not None:
        return root
    causes = (root.meaning, "cuda_error") if root.meaning == "gpu_fault" else (root.meaning,)
    for clue in failures:
        knows_rank = clue.origin.rank is not None or clue.origin.local is not None
        if clue.line < root.line and clue.age == root.age and clue.meaning in causes and knows_rank:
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
        return [clue.origin for clue in same_cause]
    # NCCL warns first, and PyTorch then raises an error that may say less; or puts NCCL's words below its own.
    near = [clue for clue in ranked if abs(clue.line - root.line) <= _MESSAGE_LINES and "NCCL" in clue.text]
    if root.origin.local is not None and "NCCL" in root.text:
        near = [clue for clue in near if (clue.origin.rank or 0) % 4 == root.origin.local % 4]
    else:
        near = [clue for clue in near if clue.line < root.line and clue.exception]
    return [clue.origin for clue in (*same_cause, *near)]


def _deduced_rank(who: Origin, failures: Sequence[Clue], places: Sequence[Clue]) -> int | None:
    if who.local is None:
        return None if shows_launcher(failures, places) else who.task
    width = next((int(clue.facts["width"][:9]) for clue in places if "width" in clue.facts), None)
    if who.task is not None and (width or who.task == 0):
        return who.task * (width or 0) + who.local
    return None
