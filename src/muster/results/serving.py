"""Serving benchmarks' results: vLLM's, SGLang's and srt-slurm's."""

from __future__ import annotations

import math
import re

from muster.results.values import Fields, number

# The load that a result was measured under.
LOAD = ("request_rate", "max_concurrency", "random_input_len", "random_output_len")

_NAME_FIELD = re.compile(r"(?<![a-z])(isl|osl|concurrency|conc|gpus|ctx|gen)_?(\d{1,9})(?![a-z\d])")
_SPLIT = re.compile(r"_ctx_(?P<ctx>\d+)_gen_(?P<gen>\d+)(?=\.\w+$)")
_NAMES = {
    "request_goodput:": "request_goodput",  # vLLM once spelled it so
    "total_throughput": "total_token_throughput",  # SGLang
    "Tput (req/s)": "request_throughput",  # from here on: vLLM's summary table
    "Output Tput (tok/s)": "output_throughput",
    "Total Tput (tok/s)": "total_token_throughput",
    "# of req.": "completed",
    **{
        f"{figure} {delay} (ms)": f"{figure}_{delay}_ms".lower()
        for figure in ("Mean", "Median", "P99")
        for delay in ("TTFT", "TPOT", "ITL")
    },
}


def standard_names(record: Fields) -> Fields:
    return {_NAMES.get(name, name): value for name, value in record.items()}


def name_fields(path: str) -> dict[str, int]:
    """What srt-slurm says in a result's path. `ctx` and `gen` count prefill and decode GPUs."""
    return {{"conc": "concurrency"}.get(name, name): int(value) for name, value in _NAME_FIELD.findall(path)}


def without_split(path: str) -> tuple[str, dict[str, str]]:
    """The name that the result would have had without disaggregation, and the fields taken out."""
    match = _SPLIT.search(path)
    return (_SPLIT.sub("", path), match.groupdict()) if match else (path, {})


def serving_metrics(
    record: Fields, gpus: float | None, prefill: float | None, decode: float | None
) -> Fields:
    """The result's own figures, after its throughput for each GPU and each user."""
    total, output = number(record.get("total_token_throughput")), number(record.get("output_throughput"))
    read = number(record.get("input_throughput"))
    if total is None and read is not None and output is not None:
        total = read + output
    if read is None and total is not None and output is not None:
        read = total - output
    token_ms = number(record.get("median_tpot_ms")) or number(record.get("mean_tpot_ms"))
    ratios = {
        "tokens_per_s_per_gpu": (total, gpus),
        "output_tokens_per_s_per_gpu": (output, decode or gpus),
        "input_tokens_per_s_per_gpu": (read, prefill or gpus),
        "tokens_per_s_per_user": (1000, token_ms),
    }
    derived = {name: top / bottom for name, (top, bottom) in ratios.items() if top is not None and bottom}
    # SGLang nests the server's whole configuration, and writes an unlimited rate as Infinity.
    own = {name: value for name, value in record.items() if not isinstance(value, dict | list)}
    return derived | own | ({"request_rate": "inf"} if own.get("request_rate") == math.inf else {})
