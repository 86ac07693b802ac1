"""Split GuideLLM's report into a results_concurrency_N.json for each concurrency, with vLLM's key names."""

import json
import sys
from pathlib import Path

# What vLLM calls TPOT leaves out the first token, and GuideLLM calls that the inter-token latency.
LATENCIES = {"ttft": "time_to_first_token_ms", "tpot": "inter_token_latency_ms"}


def summarise(benchmark):
    metrics, seconds = benchmark["metrics"], benchmark["duration"]
    requests = metrics["request_totals"]
    tokens_in = metrics["prompt_token_count"]["successful"]["total_sum"]
    tokens_out = metrics["output_token_count"]["successful"]["total_sum"]
    result = {
        "max_concurrency": benchmark["config"]["strategy"]["streams"],
        "duration": seconds,
        "num_prompts": requests["total"],
        "completed": requests["successful"],
        "total_input_tokens": tokens_in,
        "total_output_tokens": tokens_out,
        "request_throughput": requests["successful"] / seconds,
        "output_throughput": tokens_out / seconds,
        "total_token_throughput": (tokens_in + tokens_out) / seconds,
    }
    for name, key in LATENCIES.items():
        latency = metrics[key]["successful"]
        result[f"mean_{name}_ms"] = latency["mean"]
        result[f"median_{name}_ms"] = latency["median"]
        result[f"p99_{name}_ms"] = latency["percentiles"]["p99"]
    return result


if __name__ == "__main__":
    report = Path(sys.argv[1])
    for result in map(summarise, json.loads(report.read_text())["benchmarks"]):
        path = report.with_name(f"results_concurrency_{result['max_concurrency']}.json")
        path.write_text(json.dumps(result, indent=2))
