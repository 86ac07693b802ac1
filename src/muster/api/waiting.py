"""The last step of waiting for runs."""

from __future__ import annotations

from collections.abc import Callable

from muster.api.watch import Watch
from muster.record.errors import MusterError
from muster.record.outcome import RunRecord


def conclude(watch: Watch, notify: Callable[[str], None]) -> list[RunRecord]:
    """The records of runs that have ended, once this machine has tried their pending uploads."""
    records = {run.record.id: run.record for run in watch.runs}
    owing = [
        id for id, record in records.items() if any(each["state"] == "pending" for each in record.uploads)
    ]
    if owing:
        from muster.api import uploads

        notify("trying the pending uploads from this machine")
        try:
            records.update({record.id: record for record in uploads.sync(owing, ["pending"])})
        except (MusterError, OSError) as error:
            notify(f"the uploads stay pending: {error}")
    return [records[run.record.id] for run in watch.runs]
