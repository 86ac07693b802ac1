"""Attempts on Slurm: in a job of the run's own, or in the allocation that the user already holds."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import sys
import time
from typing import TYPE_CHECKING

from muster.record import files, hostlist
from muster.record.errors import MusterError, Unreachable
from muster.record.layout import AttemptFolder
from muster.record.outcome import Verdict
from muster.record.plan import Container, Plan
from muster.record.progress import Launch, Progress
from muster.record.store import Store
from muster.runtime import programs
from muster.runtime.environment import without_stale
from muster.runtime.halt import verdict_for
from muster.runtime.keeper.tasks import tasks_of
from muster.runtime.links import ChildLink, Link, tail
from muster.runtime.slurm import batches, commands, feeder, options
from muster.runtime.venue import Venue

if TYPE_CHECKING:
    from muster.runtime.wire import Message

_KEEPER_DIED = re.compile(r"srun: error: (?:(\S+): tasks? [\d,-]+: .*|Node failure on (\S+))")


class StepLink(Link):
    """All the keepers of one srun step."""

    def __init__(
        self, request: options.Options, hosts: list[str], log: str, token: str, environ: dict[str, str]
    ) -> None:
        super().__init__(None, log)
        self.hosts = hosts
        self._seen = os.path.getsize(log) if os.path.exists(log) else 0
        self._next_look = 0.0
        self.connect(["srun", *options.words(request), *programs.command("keep", "srun", token)], environ)

    def tend(self, elapsed: float) -> list[Message]:
        """Only srun knows that one keeper of many has died."""
        if self.wire.ended:
            return self.lose(f"srun ended unexpectedly{self.last_words()}")
        if time.monotonic() < self._next_look:
            return []
        self._next_look = time.monotonic() + 0.2
        with open(self.log, "rb") as log:
            log.seek(self._seen)
            lines = log.read().rpartition(b"\n")[0]
        self._seen += len(lines)
        return [
            {
                "is": "lost",
                "node": self.hosts.index(host),
                "why": f"a keeper was lost ({found[0]})",
                "cause": "node_failure" if found[2] else "unknown",
            }
            for found in _KEEPER_DIED.finditer(lines.decode(errors="replace"))
            if (host := found[1] or found[2]) in self.hosts
        ]


class SlurmVenue(Venue):
    address = None
    allocation: str

    def keepers_per_host(self, plan: Plan) -> int:
        return options.keepers_per_host(plan)

    def container_step(self, plan: Plan, start: Message) -> list[str] | None:
        if not start["container"]:
            return None
        from muster.runtime.containers import pyxis

        if not pyxis.is_chosen(Container(**start["container"])):
            return None
        hosts = [self.hosts[task.node] for task in tasks_of(start)]
        return options.words(options.for_pyxis(plan, hosts))

    def seconds_left(self, plan: Plan, elapsed: float) -> float | None:
        own = super().seconds_left(plan, elapsed)
        granted = commands.job_fields(self.allocation, "TimeLeft")
        if not granted:
            return own
        left = commands.parse_time(granted[0])
        # Slurm counts in minutes. Where its limit is the job's own, it has the last word: it may be extended.
        if self.job_id and plan.time and plan.time % 60 == 0:
            return left
        return min((limit for limit in (own, left) if limit is not None), default=None)

    def explain(self, folder: AttemptFolder, job_id: str | None = None) -> Verdict | None:
        job_id = job_id or self.allocation
        for pause in (0.0, 0.3, 0.7):  # the signal comes a moment before the reason
            time.sleep(pause)
            fields = commands.job_fields(job_id, "State", "PreemptTime")
            state = fields[0] if fields else getattr(commands.accounting([job_id]).get(job_id), "state", None)
            if fields and fields[1][:1].isdigit():
                state = "PREEMPTED"
            verdict = scheduled_verdict(state, tail(folder.launcher_log) + self._job_log(job_id))
            if verdict or state != "COMPLETING":
                return verdict
        return None

    def _job_log(self, job_id: str) -> str:
        return ""


class JobVenue(SlurmVenue):
    can_change_hosts = True

    def __init__(self, store: Store, launch: Launch, index: int) -> None:
        hosts = hostlist.expand(os.environ["SLURM_JOB_NODELIST"])
        self.plan = store.plan(index)
        own = os.environ.get("SLURMD_NODENAME", "")
        if own in hosts and not options.needs_step(self.plan):  # the batch host is not always the first
            hosts.sort(key=lambda host: host != own)
        super().__init__(hosts)
        self.store, self.launch, self.index = store, launch, index
        self.job_id = self.allocation = batches.this_job()
        log = batches.output_path(store, self.job_id)
        with contextlib.suppress(OSError):  # Slurm made it with the user's umask, and verdicts quote it
            os.chmod(log, os.stat(log).st_mode & files.FILE_MODE)

    def links(self, plan: Plan, folder: AttemptFolder, token: str) -> list[Link]:
        if not options.needs_step(plan):
            return [ChildLink(0, folder.launcher_log, token)]
        request = options.for_srun(plan, len(self.hosts))
        environ = {**os.environ, **({"SLURM_OVERLAP": "1"} if request["overlap"] else {})}
        return [StepLink(request, self.hosts, folder.launcher_log, token, environ)]

    def stand_by(self, progress: Progress) -> None:
        if not progress.next_job_id:
            try:
                progress.next_job_id = self._submit_next(progress, "afternotok")
            except MusterError as error:
                print(f"muster: no standby job could be queued: {error}", file=sys.stderr)

    def hand_over(self, progress: Progress, at_once: bool) -> str | None:
        standby = progress.next_job_id
        if standby and at_once:
            return None
        # A new job rather than an update, since only sbatch says whether the other hosts can ever suffice.
        try:
            progress.next_job_id = self._submit_next(progress, "afterany")
        except (Unreachable, commands.QueueFull) as error:
            return None if standby else str(error)
        except MusterError as error:
            return (
                f"without {hostlist.compress(progress.excluded)}, {error}"
                if progress.excluded
                else str(error)
            )
        self._cancel(standby)
        return None

    def stand_down(self, progress: Progress) -> None:
        self._cancel(progress.next_job_id)

    def leave(self, progress: Progress) -> None:
        with contextlib.suppress(MusterError, OSError):
            if self.store.submission.sweep:
                self._feed()
            if progress.state in ("cancelled", "skipped"):  # so that Slurm's record says the same
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                commands.cancel([self.allocation])

    def _feed(self) -> None:
        rest = feeder.Feeder(self.store, self.launch)
        tended = files.read_json(feeder.tending_path(self.store, self.launch.number))
        # Under max_running each array waits for the last, so many small ones would run one at a time.
        if rest.unfed() and not (self.store.submission.max_running and tended):
            rest.feed()

    def _submit_next(self, progress: Progress, condition: str) -> str:
        submission = self.store.submission
        request = {**options.for_sbatch(self.plan, submission.id), "dependency": False, "hold": False}
        request["kill-on-invalid-dep"] = "yes"
        request["exclude"] = ",".join(filter(None, [str(request.get("exclude") or ""), *progress.excluded]))
        if (delay := progress.not_before - time.time()) >= 1:
            request["begin"] = f"now+{math.ceil(delay)}"
        rest = feeder.Feeder(self.store, self.launch)
        conditions = [f"{condition}:{self.allocation}"]
        if not progress.started and (awaited := feeder.awaited_jobs(self.launch)):
            conditions.append(awaited)
        if submission.max_running:
            # No array's throttle counts this job. It waits for the arrays, and then for its lane to be free.
            request["job-name"] = f"{submission.id}-{self.index % submission.max_running}"
            conditions += [rest.after_all(), "singleton"]
        if self.plan.array_index is not None:
            request["array"] = str(self.plan.array_index)
        job_id = rest.submit_turn(
            options.with_dependency(request, *conditions), progress.turn + 1, self.index
        )
        return f"{job_id}_{request['array']}" if "array" in request else job_id

    def _cancel(self, job_id: str | None) -> None:
        # One that escapes finds its turn taken or the verdict final, and exits.
        with contextlib.suppress(MusterError):
            commands.cancel([job_id] if job_id else [])

    def _job_log(self, job_id: str) -> str:
        return tail(batches.output_path(self.store, job_id))


class AllocationVenue(SlurmVenue):
    def __init__(self, launch: Launch, hosts: list[str]) -> None:
        super().__init__(hosts)
        assert launch.allocation
        self.allocation = launch.allocation

    def links(self, plan: Plan, folder: AttemptFolder, token: str) -> list[Link]:
        request = options.for_srun(plan, len(self.hosts))
        if plan.gpus_per_node:
            request.setdefault("gres", f"gpu:{plan.gpus_per_node}")
        return [self._step(request, self.hosts, folder, token)]

    def link(self, node: int, folder: AttemptFolder, token: str) -> Link:
        link = self._step({"nodes": "1", "ntasks": "1", "export": "ALL"}, self.hosts[:1], folder, token)
        link.node = 0
        return link

    def _step(self, request: options.Options, hosts: list[str], folder: AttemptFolder, token: str) -> Link:
        # The user's shell may be a step of the allocation too.
        request = {**request, "jobid": self.allocation, "nodelist": ",".join(hosts), "overlap": True}
        return StepLink(
            request, hosts, folder.launcher_log, token, {**without_stale(os.environ), "SLURM_OVERLAP": "1"}
        )


def scheduled_verdict(state: str | None, log: str) -> Verdict | None:
    from muster.diagnosis import scheduler_cause

    found = scheduler_cause(state, log)
    return verdict_for(found[0], found[2], host=found[1]) if found else None
