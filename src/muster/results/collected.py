"""Rows from a folder that `collect` wrote, which may come from another machine, as a CI artifact does."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from muster.record import codec
from muster.record.errors import MusterError
from muster.record.layout import COLLECTED_RECORD, natural_order
from muster.record.outcome import RunRecord
from muster.results import serving
from muster.results.directions import measures_something
from muster.results.files import is_readable, read_file, result_rows
from muster.results.gpus import peak_tflops
from muster.results.rows import Row
from muster.results.runs import record_row, usage
from muster.results.steps import read_logs
from muster.results.summary import add_mfu, curves, medians, summarize
from muster.results.traces import PHASE_COLUMNS
from muster.results.values import Fields


def collected_rows(root: Path, stated_peak: float | None) -> Iterator[Row]:
    """The rows of the run in `root`, and of any that were collected into folders below it."""
    folders = [record.parent for record in _in_order(root, f"**/{COLLECTED_RECORD}")]
    for folder in folders:
        try:
            yield from _run_rows(folder, [other for other in folders if folder in other.parents], stated_peak)
        except (MusterError, OSError) as error:
            yield Row(folder.resolve().name, problems=[str(error)])


def _run_rows(folder: Path, others: list[Path], stated_peak: float | None) -> list[Row]:
    """A row for each result file, or one for the run. The job is not there to say which files are results."""
    record = _record(folder / COLLECTED_RECORD)
    base, logs = record_row(record), _logs(folder)
    tables: dict[str, list[Fields]] = {}
    traced: list[Fields] = []
    history = read_logs(logs)
    for path in _output_files(folder, others):
        try:
            own, records = read_file(path)
        except (MusterError, OSError) as error:
            base.problems.append(str(error))
            continue
        if records:
            tables[path.relative_to(folder).as_posix()] = records
        elif medians(own.steps, PHASE_COLUMNS):
            traced += own.steps
        elif own.steps and not history.steps:
            history = own
    add_mfu(history.steps, stated_peak, peak_tflops(record.gpu_name))
    base.metrics = summarize(history, gpus=record.gpus)
    base.metrics |= medians(traced, ["step_time_s", *PHASE_COLUMNS]) | base.metrics | usage(record)
    base.curves = curves(history.steps)
    return [row for name, records in tables.items() for row in _table_rows(base, name, records)] or [base]


def _record(path: Path) -> RunRecord:
    try:
        return codec.decode(RunRecord, json.loads(path.read_bytes()))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise MusterError(f"{path} is not a run's record; collect the run again") from None


def _logs(folder: Path) -> list[list[Path]]:
    """Each attempt's, from the oldest."""
    attempts = [*_in_order(folder, "logs/attempt-*"), folder / "logs"]
    logs = (_in_order(attempt, "*.log") for attempt in attempts)
    return [[log for log in each if log.is_file() and not log.name.startswith("preflight.")] for each in logs]


def _output_files(folder: Path, others: list[Path]) -> list[Path]:
    return [
        path
        for path in _in_order(folder, "**/*")
        if is_readable(path)
        and not path.match("logs/*.log")
        and not path.match("logs/attempt-*/*.log")
        and path.name != COLLECTED_RECORD
        and not any(map(path.is_relative_to, others))
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]


def _table_rows(base: Row, name: str, records: list[Fields]) -> list[Row]:
    if records[0].get("id") == base.id:  # a report of this run, such as a hook writes
        return []
    row = replace(base, file=name, params=base.params | serving.name_fields(name))
    measured = result_rows(Row(name, file=name), records)
    return result_rows(row, records) if any(measures_something(each.metrics) for each in measured) else []


def _in_order(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: natural_order(str(path)))
