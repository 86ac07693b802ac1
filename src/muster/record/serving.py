"""What counts as a serving benchmark's result, for the verdict and for reports alike."""

from __future__ import annotations

import re
from collections.abc import Mapping

_SERVING_KEY = re.compile(r"_throughput$|_(ttft|tpot|itl)_ms$|^total_(in|out)put_tokens$|^num_prompts$")


def is_serving(result: Mapping[str, object]) -> bool:
    return any(map(_SERVING_KEY.search, result))


def served_nothing(result: Mapping[str, object]) -> bool:
    """Benchmark clients exit 0 and write a result even when every request failed."""
    return result.get("completed") in (0, "0") and is_serving(result)
