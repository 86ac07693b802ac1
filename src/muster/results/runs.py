"""The steps and the report's rows of a run that Muster launched."""

from __future__ import annotations

from dataclasses import replace

from muster.record.errors import MusterError
from muster.record.local import LocalRun
from muster.record.outcome import RunRecord
from muster.record.patterns import FilePattern
from muster.results import serving
from muster.results.files import read_file, result_rows
from muster.results.gpus import peak_tflops
from muster.results.rows import Row, place
from muster.results.steps import History, read_logs
from muster.results.summary import add_mfu, curves, medians, summarize
from muster.results.tables import read_table
from muster.results.traces import PHASE_COLUMNS, read_trace
from muster.results.values import Fields, typed


def run_history(run: LocalRun, stated_peak: float | None = None) -> History:
    results = run.plan.results
    logs = [[log for log in attempt if not log.name.startswith("preflight.")] for attempt in run.logs()]
    history = read_logs(logs, results.patterns)
    # The Trainer's console output does not number its steps, but this file does.
    state = run.output / "trainer_state.json"
    if not history.steps and state.is_file():
        history = read_file(state)[0]
    add_mfu(history.steps, stated_peak or results.peak_tflops, peak_tflops(run.record.gpu_name))
    return history


def run_traces(run: LocalRun) -> list[Fields]:
    pattern = run.plan.results.profile
    names = FilePattern(pattern).find(str(run.output)) if pattern else []
    return [{**step, "file": name} for name in names for step in read_trace(run.output / name)]


def run_rows(run: LocalRun, stated_peak: float | None = None) -> list[Row]:
    """A row for each result file, or one for the run when it left none."""
    base = _run_row(run, stated_peak)
    rows = []
    for name, fields in _result_files(run).items():
        row = replace(base, file=name, params=base.params | fields)
        try:
            rows += result_rows(row, read_table(run.output / name))
        except (MusterError, OSError) as error:
            rows.append(replace(row, problems=[*row.problems, str(error)]))
    return rows or [base]


def _run_row(run: LocalRun, stated_peak: float | None) -> Row:
    record, results = run.record, run.plan.results
    row = record_row(record)
    row.processes = run.plan.nodes * run.plan.run.procs_per_node if run.plan.run else 0
    try:
        history = run_history(run, stated_peak)
        row.metrics = summarize(history, results.skip_steps, results.patterns, record.gpus)
        row.curves = curves(history.steps)
        row.metrics |= medians(run_traces(run), ["step_time_s", *PHASE_COLUMNS]) | row.metrics
    except (MusterError, OSError) as error:
        row.problems.append(str(error))
    row.metrics |= usage(record)
    return row


def record_row(record: RunRecord) -> Row:
    """What the run was and how it ended, with no figures yet."""
    row = Row(record.id, record.state, record.cause, dict(record.params), advice=record.advice)
    row.evidence = record.evidence or record.reason
    row.place = place(record.rank, record.host)
    return row


def usage(record: RunRecord) -> Fields:
    figures: Fields = {"gpus": record.gpus} if record.gpus else {}
    if record.elapsed is not None:
        figures["elapsed_s"] = record.elapsed
        figures["gpu_hours"] = record.gpus * record.elapsed / 3600 if record.gpus else None
    return figures


def _result_files(run: LocalRun) -> dict[str, Fields]:
    """Each file once, with the fields of its name."""
    files: dict[str, Fields] = {}
    for pattern in map(FilePattern, run.plan.results.files):
        for name in pattern.find(str(run.output)):
            # Otherwise `gpus_{gpus}.json` would take `8_ctx_4_gen_4` for a number of GPUs.
            plain, split = serving.without_split(name)
            fields = pattern.fields(plain)
            fields = fields | split if fields is not None else pattern.fields(name) or {}
            files[name] = {field: typed(text) for field, text in fields.items()} | files.get(name, {})
    return files
