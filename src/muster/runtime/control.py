"""Starting, cancelling and skipping runs, on the machine that holds their records."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Iterable, Mapping

from muster.record import files
from muster.record import store as records
from muster.record.errors import MusterError, Unreachable
from muster.record.plan import Plan
from muster.record.progress import Launch
from muster.record.store import Store
from muster.runtime import programs
from muster.runtime.pruning import small_first


class HostsUnreachable(MusterError):
    """The dispatcher could not get to some of its hosts, and has started nothing."""

    def __init__(self, message: str, hosts: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.hosts = list(hosts)


def start(store: Store, launch: Launch, plans: Mapping[int, Plan], environ: Mapping[str, str]) -> bool:
    """Whether this launch got its number. Any error but `Unreachable` leaves nothing of it."""
    launch.created, launch.indices = time.time(), small_first(store.submission, launch.indices)
    on_slurm = store.submission.cluster.backend == "slurm" and not launch.allocation
    if on_slurm:
        from muster.runtime.slurm import commands, feeder, options

        requests = {index: options.for_sbatch(plans[index], store.submission.id) for index in launch.indices}
        launch.indices = feeder.request_order(requests, launch.indices)
        if len(launch.indices) > 1:
            launch.max_array_size = commands.max_array_size()
    path = store.folder.launch(launch.number)
    if not records.save(launch, path, exclusive=True):
        return False
    try:
        if not os.path.exists(store.folder.record):  # `clean` removes it before the launches
            raise MusterError(f"{store.submission.id} has been removed")
        if on_slurm:
            _feed(store, launch, requests, environ)
        else:
            _dispatch(store, launch, environ)
    except Unreachable:
        raise
    except MusterError:
        os.unlink(path)
        raise
    return True


def _feed(
    store: Store, launch: Launch, requests: Mapping[int, dict[str, str | bool]], environ: Mapping[str, str]
) -> None:
    from muster.runtime.slurm import batches, commands
    from muster.runtime.slurm.feeder import Feeder, needs_tending

    feeder = Feeder(store, launch, environ)
    feeder.requests = requests
    started = store.folder.launch_file(launch.number, "started.json")
    try:
        if not feeder.feed(first=True) or needs_tending(store, launch):
            feeder.queue_tending()
    except Unreachable as error:
        files.write_json(started, {"dispatcher": None})
        name = store.submission.id
        raise Unreachable(
            f"{error}. `muster status {name}` shows what Slurm took; `muster rerun {name}` submits the rest"
        ) from None
    except MusterError:
        commands.cancel(batch.job_id for batch in feeder.batches if batch.job_id)
        for batch in feeder.batches:
            os.unlink(batches.record_path(store, launch.number, batch.number))
        raise
    files.write_json(started, {"dispatcher": None})


def _dispatch(store: Store, launch: Launch, environ: Mapping[str, str]) -> None:
    argv = programs.command(
        "dispatch", store.folder.path, launch.number, home=launch.runtime, python=launch.python
    )
    log = store.folder.launch_file(launch.number, "log")
    with open(log, "ab", opener=files.opener) as errors:
        try:
            reply = subprocess.run(
                argv,
                env=environ,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            ).stdout
        except OSError as error:
            raise MusterError(f"cannot run {launch.python}: {error.strerror}") from None
    if not reply:
        from muster.runtime.links import tail

        raise MusterError(f"the dispatcher did not start: {tail(log, 300).strip()}")
    answer = json.loads(reply)
    if answer.get("unreachable"):
        raise HostsUnreachable(answer["error"], answer["unreachable"])
    if answer.get("error"):
        raise MusterError(answer["error"])


def cancel(store: Store, indices: Iterable[int] | None) -> None:
    """A conductor finds the request and stops its tasks with their grace. Waiting jobs are withdrawn."""
    from muster.runtime.status import Reader

    live = [
        standing
        for standing in Reader().read([(store, indices)])
        if standing.launch and not standing.record.done
    ]
    waiting: list[str | None] = []
    for standing in live:
        store.request_stop(standing.index, standing.launch_number, "cancelled", "cancelled on request")
        if standing.submitted:
            waiting += [standing.record.job_id, standing.progress.next_job_id if standing.progress else None]
    _withdraw(waiting)


def skip(store: Store, launch: Launch, indices: Iterable[int], reason: str) -> None:
    """Rule out those of the runs that have not started."""
    members = set(launch.indices)
    skipped = [
        i for i in indices if i in members and not os.path.exists(store.run(i).claim(launch.number, 0))
    ]
    for index in skipped:
        store.request_stop(index, launch.number, "skipped", reason)
    if store.submission.cluster.backend == "slurm" and not launch.allocation:
        from muster.runtime.status.scheduler import Submitted

        _withdraw(map(Submitted(store, launch).job_ids.get, skipped))


def _withdraw(job_ids: Iterable[str | None]) -> None:
    if some := set(filter(None, job_ids)):
        from muster.runtime.slurm import commands

        with contextlib.suppress(Unreachable):  # should one start after all, it finds the request
            commands.cancel(some, "--state=PENDING")
