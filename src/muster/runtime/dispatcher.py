"""The dispatcher: where there is no scheduler, it starts a conductor for each run as room appears.

    dispatch FOLDER LAUNCH

It answers with one line of JSON, once it knows that the runs can start, and goes on detached.
"""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
import resource
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from muster.record import files
from muster.record.errors import MusterError
from muster.record.plan import Plan
from muster.record.progress import Launch
from muster.record.store import Store
from muster.runtime import programs, wire
from muster.runtime.control import HostsUnreachable
from muster.runtime.keeper import processes
from muster.runtime.pool import Machine, Need, Place, Pool
from muster.runtime.ssh import survey

_MAX_DEATHS = 3  # of one run's conductors; then the next reader infers the verdict


@dataclass
class Ticket:
    index: int
    need: Need
    turn: int = 0
    excluded: list[str] = field(default_factory=list)
    deaths: int = 0


class Dispatcher:
    def __init__(
        self, store: Store, launch: Launch, needs: dict[int, Need], pool: Pool, facts: dict[str, Any]
    ):
        self.store, self.launch, self.pool, self.facts = store, launch, pool, facts
        self.signals = wire.Signals(signal.SIGCHLD, signal.SIGHUP)
        self.running: dict[int, tuple[subprocess.Popen[bytes], Ticket, Place]] = {}
        self.down: list[str] = []  # hosts that failed under some run, which the others avoid if they can
        # By need, so that a full pool is found full without going through every waiting run.
        self.waiting: dict[Need, collections.deque[Ticket]] = {}
        self.order = {index: position for position, index in enumerate(launch.indices)}
        for index in launch.indices:
            self.waiting.setdefault(needs[index], collections.deque()).append(Ticket(index, needs[index]))

    def run(self) -> None:
        self._await_predecessors()
        while self.running or self.waiting:
            self._start_what_fits()
            if self.running:
                wire.wait([], None, self.signals.descriptor)
                self.signals.take()
                self._collect()
        if self.store.submission.sweep and self.store.plan(self.launch.indices[0]).uploads:
            from muster.runtime.finish import upload_remaining

            upload_remaining(self.store, self.launch)

    def _await_predecessors(self) -> None:
        pause = 0.1
        while self.launch.after and not all(map(self._is_withdrawn, self.launch.indices)):
            from muster.runtime.status import predecessors

            if not predecessors(self.launch.after)[0]:
                return
            time.sleep(pause := min(pause * 1.2, 2.0))

    def _is_withdrawn(self, index: int) -> bool:
        gone = not os.path.exists(self.store.folder.record)
        return gone or self.store.stop_request(index, self.launch.number) is not None

    def _start_what_fits(self) -> None:
        candidates = set(self.waiting)
        while candidates and len(self.running) < (self.store.submission.max_running or math.inf):
            need = min(candidates, key=lambda need: self.order[self.waiting[need][0].index])
            queue = self.waiting[need]
            if not queue[0].turn and self._is_withdrawn(queue[0].index):
                queue.popleft()
            elif place := self.pool.take(need, self._avoided(queue[0])):
                self._start(queue.popleft(), place)
            else:
                candidates.remove(need)
            if not queue:
                del self.waiting[need]
                candidates.discard(need)

    def _avoided(self, ticket: Ticket) -> list[str]:
        both = [*ticket.excluded, *self.down]
        return both if not self.down or self.pool.could_hold(ticket.need, both) else ticket.excluded

    def _start(self, ticket: Ticket, place: Place) -> None:
        args = (self.store.folder.path, self.launch.number, ticket.turn, ticket.index)
        argv = programs.command("conduct", *args, json.dumps({**vars(place), **self.facts}))
        conductor = subprocess.Popen(argv, start_new_session=True)
        self.running[conductor.pid] = (conductor, ticket, place)

    def _collect(self) -> None:
        for pid, (conductor, ticket, place) in list(self.running.items()):
            if conductor.poll() is None:
                continue
            del self.running[pid]
            self.pool.give_back(place, ticket.need)
            if self.store.is_forestalled(ticket.index, self.launch.number):
                continue
            progress = self.store.progress(ticket.index)
            if not progress or progress.launch != self.launch.number:
                progress = None
            elif progress.verdict and progress.verdict.cause == "node_failure" and progress.verdict.host:
                self.down.append(progress.verdict.host)
            if progress and progress.state not in ("queued", "running") and not progress.finishing:
                continue
            ticket.turn += 1
            ticket.deaths += conductor.returncode < 0 or not progress or progress.state != "queued"
            if progress and self.pool.could_hold(ticket.need, progress.excluded):
                ticket.excluded = progress.excluded
            if ticket.deaths <= _MAX_DEATHS and ticket.turn <= _MAX_DEATHS + 2 * (
                progress.retries if progress else 0
            ):
                self.waiting.setdefault(ticket.need, collections.deque()).appendleft(ticket)
            else:  # so that a reader need not wait for this process to end
                self._give_up(ticket)

    def _give_up(self, ticket: Ticket) -> None:
        from muster.record import store as records
        from muster.runtime.inquest import lost

        log = self.store.folder.launch_file(self.launch.number, "log")
        with contextlib.suppress(OSError, MusterError):
            verdict = lost(f"its conductor died again and again; see {log}")
            records.save(verdict, self.store.make_run(ticket.index).inferred(self.launch.number))


def _muster_pool(
    store: Store, launch: Launch, plans: list[Plan], stack: contextlib.ExitStack
) -> tuple[Pool, dict[str, Any]]:
    """The pool, and what conductors must know of it. Whatever would stop a run from starting is raised."""
    cluster = store.submission.cluster
    if launch.allocation:
        return Pool({host: [] for host in launch.hosts}), {}
    question = survey.question(store, plans)
    if cluster.backend == "ssh":
        from muster.runtime.ssh.masters import Masters

        masters = stack.enter_context(Masters(store, launch))
        answers, facts = masters.survey(question), masters.facts()
    else:
        answers, facts = {os.uname().nodename: survey.answer(question)}, {}
    for host, answer in answers.items():
        if answer["problem"]:
            raise MusterError(f"{host}: {answer['problem']}")
    declared = [str(position) for position in range(cluster.gpus_per_node or 0)]
    gpus = {host: answer["gpus"][: len(declared) or None] or declared for host, answer in answers.items()}
    if cluster.backend == "ssh":
        return Pool(gpus), facts
    cpus = math.inf if store.submission.max_running else os.cpu_count() or 1
    return Machine(*gpus.popitem(), cpus), facts


def _too_big(need: Need, backend: str) -> MusterError:
    if backend == "local":
        wanted = f"{need.nodes} x {need.gpus_per_node} = {need.nodes * need.gpus_per_node} GPUs"
        return MusterError(f"the job needs {wanted}, and this machine shows {len(survey.gpus())}")
    each = f" with {need.gpus_per_node} GPUs each" if need.gpus_per_node else ""
    return MusterError(f"the job needs {need.nodes} hosts{each}, and there are not that many")


def _answer(reply: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # the client may be gone already, which changes nothing
        os.write(1, json.dumps(reply).encode())
    os.dup2(2, 1)


def main(args: list[str]) -> int:
    if os.fork():  # so that the client has no child to reap
        return 0
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    store = Store(args[0])
    launch = store.launch(int(args[1]))
    if (wanted := 4 * len(launch.hosts) + 256) > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))
    with contextlib.ExitStack() as stack:
        started = store.folder.launch_file(launch.number, "started.json")
        try:
            files.write_json(started, {"dispatcher": processes.identity()})
            every = store.plans()
            needs = {index: Need.of(every[index]) for index in launch.indices}
            pool, facts = _muster_pool(store, launch, [every[index] for index in launch.indices], stack)
            for need in set(needs.values()):
                if not pool.could_hold(need):
                    raise _too_big(need, store.submission.cluster.backend)
        except (MusterError, OSError) as error:
            stack.close()
            _answer(
                {
                    "error": str(error),
                    "unreachable": error.hosts if isinstance(error, HostsUnreachable) else [],
                }
            )
            return 1
        del every
        _answer({})
        Dispatcher(store, launch, needs, pool, facts).run()
    sys.stderr.flush()
    return 0
