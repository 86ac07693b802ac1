"""The keeper: it carries out its conductor's orders on one host, and stops all when the conductor is gone.

keep NODE TOKEN child     a child of the conductor
keep srun TOKEN           one task of an srun step
keep NODE TOKEN new|old   an ssh session, which takes over the keeper with that token if there is one
"""

from __future__ import annotations

import contextlib
import os
import signal
import time

from muster.record import files
from muster.record.layout import AttemptFolder
from muster.runtime import wire
from muster.runtime.keeper import network, processes, uplink
from muster.runtime.keeper.assignment import Assignment, signal_number
from muster.runtime.keeper.shepherd import SCHEDULER, SHORT_GRACE, Shepherd
from muster.runtime.keeper.tasks import tasks_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from muster.runtime.wire import Message

ABANDONED = "abandoned"  # as a reason to stop: the conductor is gone


class Child:
    def __init__(self, line: wire.Wire, task: Assignment | None = None, errand: str | None = None) -> None:
        self.line, self.task, self.errand = line, task, errand
        self.reported = False
        self.tasks = [task] if task else []  # several for a Pyxis step
        self.ended: set[str] = set()


class Keeper:
    def __init__(self, node: int, slot: int | None, token: str | None) -> None:
        """`slot` is the local rank, where each rank has a keeper of its own."""
        self.node, self.slot = node, slot
        self.uplink = uplink.Uplink(None if slot is None else f"{node}.{slot}", token)
        # Whatever else the scheduler sends to a step is for the task.
        self.forwarded = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT}
        self.signals = wire.Signals(signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, *self.forwarded)
        self.children: dict[int, Child] = {}
        self.hello: Message = {"lease": 60.0 if token else None, "beat": 5.0}
        self.gpus: list[str] | None = None
        self.shares_records = self.shares_output = True
        self.port_claims: list[object] = []
        self.logs: set[str] = set()
        self.guests: dict[str, str] = {}  # by stem, the tokens of Pyxis steps with tasks on this node
        self.silence = self.next_beat = 0.0
        self.refusing: str | None = None  # once set, no task starts
        self.leaving = self.abandoned = False

    def run(self) -> None:
        processes.adopt_orphans()
        while True:
            backlog = self.uplink.relay_logs()
            if (
                self.leaving
                and not self.children
                and (self.abandoned or not (backlog or self.uplink.wire.ended))
            ):
                break
            before = time.monotonic()
            if before >= self.next_beat and not self.uplink.wire.outbox:
                self.uplink.wire.send(self._from_me("beat", written=self._written()))
                self.next_beat = before + self.hello["beat"]
            pause = min(self.hello["beat"], 0.2 if self.uplink.relayed else 5.0)
            self._listen(0 if backlog and not self.uplink.wire.outbox else pause)
            # Time that this process spent suspended is not the conductor's silence.
            self.silence += min(time.monotonic() - before, pause + 1)
            if self.hello["lease"] and self.silence > self.hello["lease"]:
                self._abandon()
        self.uplink.say(self._from_me("bye", wrote_output=self._wrote_output()))
        self.uplink.close()

    def _listen(self, timeout: float) -> None:
        door = [self.uplink.door.fileno()] if self.uplink.door else []
        lines = [self.uplink.wire, *(child.line for child in self.children.values())]
        ready = wire.wait(lines, timeout, self.signals.descriptor, *door)
        if self.uplink.wire.inbound in ready:
            for order in self.uplink.orders():
                self.silence = 0.0
                self._obey(order)
            if self.uplink.wire.ended and not self._may_reconnect():
                self._abandon()
        for child in list(self.children.values()):
            if child.line.inbound in ready:
                self._hear(child)
        if self.signals.descriptor in ready:
            self._handle(self.signals.take())
        if ready.intersection(door):
            self.uplink.admit()

    def _may_reconnect(self) -> bool:
        """A dropped connection closes both streams. A dead conductor's ssh closes only the input."""
        if not self.uplink.door or "token" not in self.hello:
            return False
        time.sleep(0.2)
        return self.uplink.wire.hung_up()

    def _obey(self, order: Message) -> None:
        kind = order["do"]
        if kind == "hello":
            self._prepare(order)
        elif kind == "start" and order.get("step"):
            self._start_step(order)
        elif kind == "start":
            for task in tasks_of(order, self.node):
                if self.hello["slots"] == 1 or task.local_rank == self.slot:
                    self._start(Assignment(task, self.hello, self.hello["hosts"][self.node], self.gpus))
        elif kind == "stop":
            self.next_beat = 0.0  # which tells a task that will not die from a host that is gone
            self._stop(order["reason"], signal_number(order["signal"]), order["grace"], order.get("stem"))
        elif kind == "signal":
            self._tell_shepherds({"do": "signal", "signal": signal_number(order["signal"])})
        elif kind == "errand" and (order["nodes"] is None or (self.node in order["nodes"] and not self.slot)):
            self._start_errand(order)
        elif kind == "recall":
            self._recall(order["id"])
        elif kind == "quit":
            self._leave("quit")

    def _prepare(self, hello: Message) -> None:
        self.hello = hello
        host = hello["hosts"][self.node]
        folder = AttemptFolder(hello["attempt"])
        self.gpus = hello["gpus"][self.node] if hello["gpus"] else _granted_gpus()
        ready = self._from_me("ready", ports=[], address=None)
        try:
            self.shares_records = os.path.exists(f"{folder.path}/{hello['beacon']}")
            self.shares_output = os.path.exists(f"{hello['output']}/{hello['beacon']}")
            if not self.shares_records:
                files.make_folder(folder.logs)
                files.make_folder(folder.ends)
            if not self.shares_output and not self.slot:
                render_files(hello["output"], hello["files"])
            for _ in range(0 if self.slot else hello["ports"].get(str(self.node), 0)):
                port, claim = network.reserve_port()
                ready["ports"].append(port)
                self.port_claims.append(claim)
            if ready["ports"]:
                ready["address"] = network.address(hello["address"] or host, hello["interface"])
        except OSError as error:
            ready["error"] = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        self.uplink.say({**ready, "shares_output": self.shares_output})

    def _start(self, task: Assignment) -> None:
        if self.refusing:
            self._say_ended(task.record_end(-signal.SIGTERM, self.refusing, None))
            self.uplink.say(self._from_me("gone", task=task.name))
            return
        self.logs.add(task.log)
        if not self.shares_records:
            self.uplink.relayed[task.name] = task.log
        self._fork(lambda line: Shepherd(task, line).run(), task.inherited, task=task)

    def _start_step(self, start: Message) -> None:
        from muster.runtime.keeper.step import StepShepherd

        if self.slot or not tasks_of(start, self.node):
            return
        hosts = self.hello["hosts"]
        jobs = [Assignment(task, self.hello, hosts[task.node], self.gpus) for task in tasks_of(start)]
        self.guests[start["stem"]] = jobs[0].token
        if jobs[0].task.node != self.node:
            return
        if self.refusing:
            for job in jobs:
                self._start(job)
            return
        self.logs.update(job.log for job in jobs)
        self._fork(lambda line: StepShepherd(jobs, line).run(), [], task=jobs[0])
        list(self.children.values())[-1].tasks = jobs

    def _start_errand(self, order: Message) -> None:
        running = {pid: child.task for pid, child in self.children.items() if child.task}

        def work(line: wire.Wire) -> None:
            from muster.runtime.keeper import errands

            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            keeper = os.getppid()
            signal.signal(signal.SIGALRM, lambda *_: os.getppid() == keeper or os._exit(1))
            signal.setitimer(signal.ITIMER_REAL, 1, 1)
            result = errands.run(order, running, lambda note: line.send({"is": "note", "note": note}))
            line.send({"is": "result", "result": result})
            line.drain()

        self._fork(work, [], errand=order["id"])

    def _fork(
        self,
        work: Callable[[wire.Wire], None],
        keep: list[int],
        task: Assignment | None = None,
        errand: str | None = None,
    ) -> None:
        (order_out, order_in), (news_out, news_in) = os.pipe(), os.pipe()
        if pid := os.fork():
            os.close(order_out)
            os.close(news_in)
            self.children[pid] = Child(wire.Wire(news_out, order_in), task, errand)
            return
        try:
            signal.set_wakeup_fd(-1)
            os.setpgid(0, 0)  # so that a signal to the keeper's group leaves this one to clean up
            _close_all_but([order_out, news_in, *keep])
            work(wire.Wire(order_out, news_in))
        except BaseException:
            import traceback

            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _hear(self, child: Child) -> None:
        for message in child.line.receive():
            if message["is"] == "terminated":
                self._terminate()
            elif message["is"] == "end":
                child.ended.add(message["end"]["name"])
                self._say_ended(message["end"])
            else:
                child.reported = message["is"] == "result"
                self.uplink.say({**self._from_me(message["is"], id=child.errand), **message})

    def _handle(self, signals: set[int]) -> None:
        if signal.SIGTERM in signals:
            self._terminate()
        for number in signals & self.forwarded:
            self._tell_shepherds({"do": "signal", "signal": int(number)})
        for pid, code in processes.reap()[0].items():
            if child := self.children.pop(pid, None):
                self._bury(child, code)

    def _bury(self, child: Child, code: int) -> None:
        while not child.line.ended and wire.wait([child.line], 0):
            self._hear(child)
        child.line.close()
        if code:
            processes.kill_all(lambda: processes.descendants(os.getpid(), spare=self.children))
        if not child.task:
            if not child.reported:
                self.uplink.say(self._from_me("result", id=child.errand, result=None))
            return
        if code and child.task.container:
            from muster.record.plan import Container
            from muster.runtime.containers import remove

            remove(Container(**child.task.container), child.task.token, child.task.own)
        for task in child.tasks:
            if task.name not in child.ended:
                fault = ("unknown", f"the keeper of {task.name} on {child.task.host} was killed")
                self._say_ended(task.record_end(code or 1, None, fault))
            self.uplink.say(self._from_me("gone", task=task.name))

    def _terminate(self) -> None:
        if not self.refusing and "stop" in self.hello:
            self.refusing = SCHEDULER
            self.uplink.say(self._from_me("terminated"))
            self._stop(SCHEDULER, signal_number(self.hello["stop"]["signal"]), self.hello["stop"]["grace"])

    def _stop(self, reason: str, signum: int, grace: float, stem: str | None = None) -> None:
        self._tell_shepherds({"do": "stop", "reason": reason, "signal": int(signum), "grace": grace}, stem)
        for guest in [guest for guest in self.guests if stem in (None, guest)]:
            processes.send(processes.workers(processes.marked(self.guests.pop(guest)), signum), signum)

    def _tell_shepherds(self, order: Message, stem: str | None = None) -> None:
        for child in self.children.values():
            if child.task and stem in (None, child.task.task.start["stem"]):
                child.line.send(order)

    def _recall(self, errand: str | None) -> None:
        for pid, child in self.children.items():
            if child.errand and errand in (None, child.errand):
                os.kill(pid, signal.SIGKILL)

    def _leave(self, reason: str) -> None:
        self.leaving = True
        self._recall(None)
        if self.refusing != SCHEDULER:  # Slurm may take the conductor first; the tasks keep their grace
            self.refusing = reason
            self._stop(reason, signal.SIGTERM, SHORT_GRACE)

    def _abandon(self) -> None:
        if not self.abandoned:
            self.abandoned = True
            self._leave(ABANDONED)

    def _say_ended(self, end: Message) -> None:
        self.uplink.relay_logs()  # its last lines go first: they say why, and the line may drop after this
        self.uplink.say(self._from_me("end", end=end))

    def _from_me(self, kind: str, **fields: object) -> Message:
        return {"is": kind, "node": self.node, "slot": self.slot or 0, **fields}

    def _written(self) -> int:
        total = 0
        for log in self.logs if self.hello.get("watch_output") else ():
            with contextlib.suppress(OSError):
                total += os.path.getsize(log)
        return total

    def _wrote_output(self) -> bool:
        if self.shares_output:
            return False
        output = self.hello["output"]
        found = (os.path.join(folder, name) for folder, _, names in os.walk(output) for name in names)
        return any(os.path.relpath(path, output) not in self.hello["files"] for path in found)


def render_files(output: str, rendered: dict[str, str]) -> None:
    os.makedirs(output, exist_ok=True)
    for name, text in rendered.items():
        path = os.path.join(output, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        files.write_bytes(path, text.encode(errors="surrogateescape"))


def _granted_gpus() -> list[str] | None:
    """The GPUs that Slurm gave this step."""
    if "SLURM_STEP_ID" not in os.environ or not os.environ.get("SLURM_STEP_GPUS"):
        return None
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible.split(",")
    return [str(position) for position, _ in enumerate(os.environ["SLURM_STEP_GPUS"].split(","))]


def _close_all_but(keep: list[int]) -> None:
    bounds = [2, *sorted(keep), 1 << 16]
    for low, high in zip(bounds, bounds[1:]):
        os.closerange(low + 1, high)


def main(args: list[str]) -> int:
    if args[0] == "srun":
        Keeper(int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_LOCALID"]), None).run()
        return 0
    node, token = int(args[0]), None if args[2] == "child" else args[1]
    if token and uplink.hand_over(f"{token}-{node}"):
        return 0
    if token and args[2] == "old":
        processes.kill_all(lambda: processes.marked(token))
        uplink.remove_door(f"{token}-{node}")
        print('\n{"is": "dead"}')
        return 0
    Keeper(node, None, token and f"{token}-{node}").run()
    return 0
