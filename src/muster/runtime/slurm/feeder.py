"""Submits a launch's runs as job arrays, as far as the site's limits allow, and the rest as room appears.

The submitter feeds first, then each finishing conductor, and a small `tend` job that waits for the arrays.
They take turns by creating the next batch's record, which only one of them can.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping

from muster.record import files
from muster.record import store as records
from muster.record.errors import MusterError, Unreachable
from muster.record.hostlist import ranges
from muster.record.progress import Launch
from muster.record.store import Store
from muster.runtime.keeper import processes
from muster.runtime.slurm import batches, commands, options
from muster.runtime.slurm.batches import Batch

_LOOKS = (0.0, 1.0, 2.0, 4.0)  # the pauses before each search for a job whose sbatch did not answer


class Feeder:
    def __init__(self, store: Store, launch: Launch, environ: Mapping[str, str] | None = None) -> None:
        self.store, self.launch, self.environ = store, launch, environ
        self.batches = batches.load_all(store, launch.number)
        self.requests: Mapping[int, dict[str, str | bool]] = {}  # by run, where the caller has them at hand

    def unfed(self) -> list[int]:
        fed = {index for batch in self.batches for index in batch.indices}
        return [index for index in self.launch.indices if index not in fed]

    def feed(self, *, first: bool = False) -> bool:
        """Whether all has been submitted. At first, any refusal is the caller's to report."""
        most = max(self.launch.max_array_size, 1)
        while self._is_settled() and (chunk := self._next_chunk(most)):
            batch = Batch(len(self.batches) + 1, chunk, self._elements(chunk), processes.identity())
            path = batches.record_path(self.store, self.launch.number, batch.number)
            if not records.save(batch, path, exclusive=True):
                return False  # another feeder is at work
            try:
                batch.job_id = self._submit(batch)
            except commands.QueueFull:
                os.unlink(path)
                if len(chunk) > 1:
                    most = len(chunk) // 2
                    continue
                if first and not self.batches:
                    raise
                return False
            except Unreachable:
                self.batches.append(batch)  # the job may exist, so the claim stays
                if first:
                    raise
                return False
            except MusterError as error:
                if first:
                    os.unlink(path)
                    raise
                batch.refusal = str(error)
            records.save(batch, path)
            self.batches.append(batch)
            if most < self.launch.max_array_size:
                break  # near the limit; what room is left goes to the `tend` job
        return not self.unfed()

    def queue_tending(self) -> None:
        """Best effort: without it, finishing conductors feed, and `muster sync` uploads."""
        submission = self.store.submission
        request = options.for_sbatch(self.store.plan(self.launch.indices[0]), submission.id)
        request = options.with_dependency(options.for_tending(request, submission.id), self.after_all())
        with contextlib.suppress(MusterError):
            job_id = self.sbatch(
                request, self._script("tend.sh"), "tend", self.store.folder.path, self.launch.number
            )
            files.write_json(tending_path(self.store, self.launch.number), {"job_id": job_id})

    def after_all(self) -> str:
        """A dependency on the end of all that has been submitted."""
        ids = [batch.job_id for batch in self.batches if batch.job_id]
        if self.store.submission.max_running:
            ids = ids[-2:]  # a chain
        return f"afterany:{':'.join(ids[-500:])}" if ids else ""

    def submit_turn(self, request: options.Options, turn: int, index: int) -> str:
        args = ("conduct", self.store.folder.path, self.launch.number, turn, index)
        return self.sbatch(request, self._script("turn.sh"), *args)

    def sbatch(self, request: options.Options, script: str, *args: object) -> str:
        folder = self.store.folder.path.replace("%", "%%")
        output = f"{folder}/slurm-{'%A_%a' if 'array' in request else '%j'}.out"
        request = {"output": output, **request, "chdir": self.store.folder.path}
        return commands.sbatch(options.words(request), script, *args, environ=self.environ)

    def _is_settled(self) -> bool:
        return not self.batches or bool(self.batches[-1].job_id or self.batches[-1].refusal)

    def _next_chunk(self, most: int) -> list[int]:
        """Runs that ask Slurm for the same. `request_order` has put them side by side."""
        chunk: list[int] = []
        wanted = None
        for index in self.unfed():
            if self.batches and self.store.stop_request(index, self.launch.number):
                continue
            request = self._request(index)
            if len(chunk) == most or request != (wanted := wanted or request):
                break
            chunk.append(index)
        return chunk

    def _request(self, index: int) -> dict[str, str | bool]:
        return self.requests.get(index) or options.for_sbatch(
            self.store.plan(index), self.store.submission.id
        )

    def _elements(self, chunk: list[int]) -> list[int] | None:
        if self.store.plan(chunk[0]).array_index is not None:
            return [self.store.plan(index).array_index or 0 for index in chunk]
        if not self.store.submission.sweep or not self.launch.max_array_size:
            return None
        return list(range(len(chunk)))

    def _submit(self, batch: Batch) -> str:
        submission = self.store.submission
        request = options.with_dependency(self._request(batch.indices[0]), awaited_jobs(self.launch))
        if batch.elements is not None:
            throttle = f"%{submission.max_running}" if submission.max_running else ""
            request["array"] = ranges(batch.elements) + throttle
        if submission.max_running:
            request = options.with_dependency(request, self.after_all())
        script = self._script(f"batch-{batch.number}.sh")
        try:
            args = ("conduct", self.store.folder.path, self.launch.number, 0, f"batch-{batch.number}")
            return self.sbatch(request, script, *args)
        except Unreachable:
            for pause in _LOOKS:  # settled by looking, never by submitting again
                time.sleep(pause)
                if job_id := find_job(commands.queue(), script):
                    return job_id
            raise

    def _script(self, name: str) -> str:
        path = self.store.folder.launch_file(self.launch.number, name)
        if not os.path.exists(path):
            files.write_bytes(
                path, os.fsencode(options.batch_script(self.launch.runtime, self.launch.python))
            )
        return path


def request_order(requests: Mapping[int, options.Options], indices: list[int]) -> list[int]:
    """The same runs, with those that can share an array together."""
    groups: dict[str, list[int]] = {}
    for index in indices:
        groups.setdefault(repr(requests[index]), []).append(index)
    return [index for group in groups.values() for index in group]


def find_job(jobs: Mapping[str, commands.Job], script: str) -> str | None:
    found = (job for job in jobs.values() if f"{job.script} ".startswith(f"{script} "))
    return next((job.id.partition("_")[0] for job in found), None)


def awaited_jobs(launch: Launch) -> str:
    """A dependency for `after`. It only saves an early start: the conductor goes by the runs themselves."""
    if not launch.after:
        return ""
    from muster.runtime.status import predecessors

    ids = dict.fromkeys(record.job_id for record in predecessors(launch.after)[0] if record.job_id)
    if len(ids) > 100:
        ids = dict.fromkeys(job_id.partition("_")[0] for job_id in ids)
    return f"afterany:{':'.join(ids)}" if ids else ""


def tending_path(store: Store, launch: int) -> str:
    return store.folder.launch_file(launch, "tend.json")


def needs_tending(store: Store, launch: Launch) -> bool:
    """Whether the sweep leaves uploads to its end."""
    uploads = store.plan(launch.indices[0]).uploads
    return store.submission.sweep and any(upload.to.startswith("hf://") for upload in uploads)


def main(args: list[str]) -> int:
    from muster.runtime.finish import upload_remaining

    store = Store(args[0])
    feeder = Feeder(store, store.launch(int(args[1])))
    before = len(feeder.batches)
    feeder.feed()
    jobs = commands.queue() if len(feeder.batches) == before else {}
    ids = {job_id for batch in feeder.batches for job_id in batch.job_ids().values()}
    if len(feeder.batches) > before or any(not job.ended for job in jobs.values() if job.id in ids):
        feeder.queue_tending()
    else:
        upload_remaining(store, feeder.launch)
    return 0
