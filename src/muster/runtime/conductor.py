"""The conductor: it takes one turn at a run, makes attempts, and records the outcome.

    conduct FOLDER LAUNCH TURN RUN [PLACE]

RUN is an index, or `batch-N` in a Slurm array. PLACE is the dispatcher's choice of hosts and GPUs. A run
needs another turn when its conductor dies, or when a retry needs other hosts or a new allocation.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from muster.record import files
from muster.record.errors import MusterError
from muster.record.outcome import NOT_RUN, Verdict
from muster.record.progress import Launch, Progress
from muster.record.states import FINAL_STATES, HOST_FAULTS
from muster.record.store import Store
from muster.record.turns import Superseded, Turn
from muster.runtime import finish, hooks, wire, working_copy
from muster.runtime.attempt import Attempt, verdict_for_error
from muster.runtime.crew import TICK, Crew
from muster.runtime.gpus.reservation import Reservation
from muster.runtime.halt import verdict_for
from muster.runtime.keeper import processes
from muster.runtime.retries import MAX_BACKOFF, backoff, should_retry
from muster.runtime.venue import Venue

_FULL_DISK_PATIENCE = 600.0  # how long a verdict waits for room
_CHECK_EVERY = 2.0  # that the run is still this conductor's
_FENCE = 5.0  # two of a keeper's beats, and the grace that it gives
_ENDS_THE_ALLOCATION = ("time_limit", "preempted", "node_failure")


class Conductor:
    def __init__(self, store: Store, launch: Launch, index: int, turn: int, venue: Venue) -> None:
        self.store, self.launch, self.index, self.venue = store, launch, index, venue
        self.folder = store.run(index)
        self.plan = working_copy.relocated(
            store.plan(index), store.submission, venue.on_hosts(self.folder.path)
        )
        self.signals = wire.Signals(
            signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT
        )
        self.gpus = Reservation(store, launch, index, self.plan, venue)
        self.terminated = False
        self._next_check = 0.0
        self.turn = Turn(store, index, launch.number, turn)
        self.progress = Progress(launch.number, turn, "queued", processes.identity())

    def conduct(self) -> int:
        """The exit status, which tells Slurm the truth too."""
        try:
            _insist(
                lambda: self.turn.take({"conductor": self.progress.conductor, "job_id": self.venue.job_id})
            )
            verdict = self._take_turn()
        except Superseded:
            print(f"muster: {self.plan.id} is in other hands", flush=True)
            return 1
        self.turn.end()
        self.venue.leave(self.progress)
        return exit_status(verdict) if verdict and not self.progress.finishing else 1

    def _take_turn(self) -> Verdict | None:
        earlier = self.store.progress(self.index) or self._salvage()
        verdict = self._take_over(earlier) if earlier and earlier.launch == self.launch.number else None
        self.progress.attempt = max(self.folder.attempts(), default=0)
        verdict = verdict or self._carry_on()
        if verdict:
            self._conclude(verdict)
        return verdict

    def _salvage(self) -> Progress | None:
        """In place of a damaged state.json, which must not pass for a run that has yet to start."""
        attempts, own = self.folder.attempts(), self.progress
        if not (own.turn and attempts):
            return None
        started = os.path.getmtime(self.folder.attempt(attempts[0]).path)
        return dataclasses.replace(
            own,
            state="running",
            attempt=attempts[-1],
            retries=len(attempts) - 1,
            hosts=self.venue.hosts,
            started=started,
        )

    def _take_over(self, earlier: Progress) -> Verdict | None:
        """Go on from the last turn's record. A verdict says that there is nothing more to try."""
        own = self.progress
        self.progress = dataclasses.replace(earlier, turn=own.turn, conductor=own.conductor, next_job_id=None)
        self.venue.stand_down(earlier)
        if earlier.state in FINAL_STATES:
            return earlier.verdict
        if earlier.state != "running":
            return None
        from muster.runtime.inquest import infer, with_host

        attempt = self.folder.attempt(earlier.attempt)
        for folder in (attempt.path, attempt.ends, attempt.logs):
            files.refresh(folder)
        if earlier.token:
            self.venue.clear(attempt, earlier.token, earlier.hosts)
        scheduled = self.venue.explain(attempt, earlier.job_id) if earlier.job_id else None
        scheduled = with_host(scheduled, earlier, lambda: self.venue.explain_hosts(earlier))
        verdict = infer(self.store, self.index, earlier.launch, earlier.attempt, scheduled)
        at_fault = [verdict.host] if verdict.host and verdict.cause in HOST_FAULTS else []
        return None if self._end_attempt(verdict, at_fault) else verdict

    def _carry_on(self) -> Verdict | None:
        """Make attempts until there is a final verdict, or until the run must go on elsewhere."""
        progress = self.progress
        if verdict := self._requested_stop():
            return verdict
        if self.launch.after and not progress.retries:
            from muster.runtime.status import predecessors

            waiting, blocker = predecessors(self.launch.after)
            if blocker:
                return self._skip(blocker)
            if waiting:
                progress.reason = f"waits for {waiting[0].id}"
                return self._hand_over(at_once=False)
        while not set(progress.excluded).intersection(self.venue.hosts):
            if verdict := self._wait_out_backoff() or self._await_gpus():
                return verdict
            if self.venue.job_id and self.terminated:
                return self._hand_over(at_once=True)
            verdict, at_fault = self._attempt()
            if not self._end_attempt(verdict, at_fault):
                return verdict
            if self.venue.job_id and (self.terminated or verdict.cause in _ENDS_THE_ALLOCATION):
                return self._hand_over(at_once=not at_fault)
            self._save()
        return self._hand_over(at_once=False)

    def _attempt(self) -> tuple[Verdict, list[str]]:
        progress, venue = self.progress, self.venue
        venue.stand_by(progress)
        progress.attempt += 1
        crew = self._crew()
        now = time.time()
        try:
            files.make_folder(crew.folder.path)
            self._publish(
                state="running",
                reason=None,
                token=crew.token,
                hosts=venue.hosts,
                batch_host=venue.batch_host,
                job_id=venue.job_id,
                started=progress.started or now,
                attempt_started=now,
                gpus=len(venue.hosts) * (self.plan.gpus_per_node or 0),
            )
            working_copy.prepare(self.store, self.index)
        except OSError as error:
            return verdict_for_error(error), []
        venue.keep_going()
        attempt = Attempt(crew, self.store.submission, self._is_cancelled, self._tell)
        verdict = attempt.run()
        self.terminated = crew.terminated
        return verdict, attempt.at_fault

    def _end_attempt(self, verdict: Verdict, at_fault: list[str]) -> bool:
        """Record it, and say whether another is to follow."""
        progress, retry, now = self.progress, self.plan.retry, time.time()
        _insist(lambda: self.turn.save(verdict, self.folder.attempt(progress.attempt).verdict))
        progress.verdict, progress.services = verdict, {}
        progress.elapsed += max(now - (progress.attempt_started or now), 0)
        progress.attempt_started = None
        if self.venue.can_change_hosts:
            progress.excluded = list(dict.fromkeys([*progress.excluded, *at_fault]))
        prolog_failed, self.venue.prolog_failed = self.venue.prolog_failed, False
        if prolog_failed and at_fault:  # Slurm would have requeued any other job
            progress.state, progress.reason = "queued", f"waits for other nodes: {verdict.evidence}"
            return True
        if not should_retry(retry, progress.retries, verdict):
            return False
        # A host that is only cut off stops its own tasks, a moment after it has been given up.
        fence = min(self.venue.lease / 2 + 1, _FENCE) if self.venue.lease and at_fault else 0
        progress.not_before = now + max(backoff(retry, progress.retries, verdict), fence)
        progress.retries += 1
        progress.state, progress.reason = "queued", f"retry {progress.retries} after {verdict.cause}"
        return True

    def _wait_out_backoff(self) -> Verdict | None:
        # Bounded, because another host's clock may have set it.
        deadline = time.monotonic() + min(self.progress.not_before - time.time(), MAX_BACKOFF)
        while not (verdict := self._requested_stop()) and time.monotonic() < deadline:
            wire.wait([], min(TICK, deadline - time.monotonic()), self.signals.descriptor)
            if self.venue.job_id and signal.SIGTERM in self.signals.take():
                self.terminated = True
                scheduled = self.venue.explain(self.folder.attempt(self.progress.attempt))
                return scheduled if scheduled and scheduled.state == "cancelled" else None
            self.signals.take()
        return verdict

    def _await_gpus(self) -> Verdict | None:
        def stop() -> Verdict | None:
            if signal.SIGTERM not in self.signals.take():
                return self._requested_stop()
            scheduled = self.venue.explain(self.folder.attempt(self.progress.attempt))
            return scheduled or verdict_for("unknown", "SIGTERM came while the run waited for GPUs")

        def report(reason: str) -> None:
            _insist(lambda: self._publish(state="queued", reason=reason, job_id=self.venue.job_id))

        return self.gpus.secure(stop, report)

    def _hand_over(self, at_once: bool) -> Verdict | None:
        progress = self.progress
        progress.state = "queued"
        self._save()  # which only the owner can, so nobody else asks for the next turn
        refusal = self.venue.hand_over(progress, at_once)
        if not refusal:
            self._save()
            return None
        progress.reason = f"not retried: {refusal}"
        return progress.verdict or verdict_for("environment", refusal)

    def _conclude(self, verdict: Verdict) -> None:
        progress = self.progress
        if progress.state not in FINAL_STATES:
            self._decide(verdict)
        elif not progress.finishing:
            return
        if progress.finishing:  # readers wait for the job that does it, which may be the standby
            progress.job_id = self.venue.job_id
        self._save()  # the outcome is on record before anything else is tried
        if not self._run_hooks(verdict):
            return
        self.venue.stand_down(progress)
        if progress.finishing:
            self._deliver()
            progress.finishing = False
            self._save()

    def _decide(self, verdict: Verdict) -> None:
        progress, plan = self.progress, self.plan
        if progress.reason and progress.reason.startswith(("retry", "waits")):
            progress.reason = None
        progress.state, progress.verdict, progress.ended = verdict.state, verdict, time.time()
        if progress.started is None:
            return
        progress.hooks_due = hooks.due(plan, verdict.state)
        if uploads := finish.due_uploads(plan, verdict.state):
            _insist(lambda: self.turn.write({"uploads": uploads}, self.folder.uploads))
        progress.has_uploads = bool(uploads)
        progress.finishing = bool(progress.hooks_due or uploads or plan.code)
        if verdict.cause == "gpu_oom" and self.store.submission.memory_grows_with:
            self._skip_larger_points(verdict)

    def _run_hooks(self, verdict: Verdict) -> bool:
        """Each begins once at most. False: the job is being ended, and leaves the rest to its standby."""
        progress, venue = self.progress, self.venue
        if progress.hook:  # the last turn ended with it
            venue.clear(self.folder.attempt(progress.attempt), progress.token or "", progress.hosts)
            progress.hooks[progress.hook], progress.hook = NOT_RUN, None
        if progress.hooks_due and venue.leaves_hooks(progress, verdict):
            return False
        while progress.hooks_due:
            crew = self._crew()
            name, progress.token = progress.hooks_due.pop(0), crew.token
            progress.hook = name
            self._save()
            stop = self.folder.hook_stop_request(progress.launch, name)
            code = NOT_RUN
            with contextlib.suppress(OSError):
                node = venue.node_for_hooks(progress.excluded)
                code = hooks.run(crew, name, verdict, node, functools.partial(self._finds, stop))
            progress.hooks[name], progress.hook = code, None
            self._save()
            if crew.terminated and progress.hooks_due and progress.next_job_id:
                return False
        return True

    def _deliver(self) -> None:
        plan = self.plan
        if self.progress.has_uploads:
            # The Hub limits commits, so a sweep's go together once its first turns are over.
            later = ["hf"] if self.store.submission.sweep and not self.progress.turn else []
            finish.upload(self.launch.uploader, [(plan, self.folder, self.venue.output(plan))], later)
        if plan.code:
            self._save()  # an upload is long, and only the owner may delete
            with contextlib.suppress(OSError):  # `clean` does what is left
                self.venue.remove_working_copies(plan)
                working_copy.WorkingCopy(self.folder).trim()

    def _skip_larger_points(self, verdict: Verdict) -> None:
        from muster.runtime.control import skip
        from muster.runtime.pruning import bound_to_fail

        reason = f"{self.plan.id} ran out of GPU memory with smaller values"
        with contextlib.suppress(OSError, MusterError):
            larger = bound_to_fail(self.store.submission, self.index, verdict, self.store.plan)
            skip(self.store, self.launch, larger, reason)

    def _requested_stop(self) -> Verdict | None:
        request = self.store.stop_request(self.index, self.progress.launch)
        if request and request["state"] == "cancelled":
            return verdict_for("cancelled", "cancelled on request")
        return self._skip(request["reason"]) if request and not self.progress.started else None

    def _skip(self, reason: str) -> Verdict:
        self.progress.reason = reason
        return Verdict("skipped", evidence=reason)

    def _is_cancelled(self) -> bool:
        if not self._finds(self.folder.stop_request(self.progress.launch)):
            return False
        with contextlib.suppress(OSError):
            return (self._requested_stop() or Verdict("running")).state == "cancelled"
        return False

    def _finds(self, request: str) -> bool:
        """Asked again and again while tasks run, so a look that fails ends nothing."""
        with contextlib.suppress(OSError):
            if time.monotonic() > self._next_check:
                self._next_check = time.monotonic() + _CHECK_EVERY
                self.turn.check()
            return files.exists(request)
        return False

    def _crew(self) -> Crew:
        number = self.progress.attempt
        return Crew(self.plan, self.venue, self.folder.attempt(number), number, self.signals)

    def _publish(self, **fields: Any) -> None:
        vars(self.progress).update(fields)
        self.turn.save(self.progress, self.folder.state)

    def _tell(self, **fields: Any) -> None:
        """News that the run can do without."""
        with contextlib.suppress(OSError):
            self._publish(**fields)

    def _save(self) -> None:
        _insist(self._publish)


def _insist(write: Callable[[], object]) -> object:
    """A disk that the job has filled often has room again once the job has stopped."""
    deadline = time.monotonic() + _FULL_DISK_PATIENCE
    while True:
        try:
            return write()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def exit_status(verdict: Verdict) -> int:
    return 0 if verdict.state == "succeeded" else verdict.exit_code or 1


def _venue(store: Store, launch: Launch, index: int, place: dict[str, Any] | None) -> Venue:
    backend = store.submission.cluster.backend
    if backend == "slurm":
        from muster.runtime.slurm.venue import AllocationVenue, JobVenue

        return AllocationVenue(launch, place["hosts"]) if place else JobVenue(store, launch, index)
    assert place
    if backend == "ssh":
        from muster.runtime.ssh.venue import SshVenue

        return SshVenue(store, launch, index, place)
    return Venue(place["hosts"], place["gpus"])


def main(args: list[str]) -> int:
    store = Store(args[0])
    launch = store.launch(int(args[1]))
    if args[3].isdigit():
        index = int(args[3])
    else:
        from muster.runtime.slurm.batches import index_of_this_job

        index = index_of_this_job(store, launch.number, args[3])
    place = json.loads(args[4]) if args[4:] else None
    venue = _venue(store, launch, index, place)
    venue.claim = place and place["claim"]
    return Conductor(store, launch, index, int(args[2]) + venue.restarts, venue).conduct()
