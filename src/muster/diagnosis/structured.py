"""A JSON log line, as the plain lines that it holds.

Docker's json-file driver, log collectors and structured loggers write a whole traceback as one line.
"""

from __future__ import annotations

import json

_MESSAGES = ("log", "textPayload", "msg", "message", "event", "error", "exception", "exc_info", "stack_trace")
_LEVELS = ("level", "levelname", "severity")
_LABELS = ("global_rank", "rank", "local_rank", "node_rank", "host", "hostname", "pid")
_LINES = 200  # from the end of one message


def plain_lines(text: str) -> tuple[str, list[str]]:
    """A label that stands for the record's other fields, and its message's lines."""
    prefix, brace, rest = text.partition('{"')
    if len(prefix) > 100 or not rest.endswith("}") or ("\\n" not in rest and "Error" not in rest):
        return "", [text]
    try:
        record = json.loads(brace + rest)
    except (ValueError, RecursionError):
        return "", [text]
    messages = [record[key] for key in _MESSAGES if isinstance(record.get(key), str)]
    levels = [str(record[key]).upper() for key in _LEVELS if key in record]
    if not messages or not (levels or "log" in record or "textPayload" in record):
        return "", [text]  # a sample or a server's reply, not a log record
    labels = " ".join([*levels, *(f"{key}={record[key]}" for key in _LABELS if key in record)])
    return f"{prefix}[{labels}] " if labels else prefix, "\n".join(messages).splitlines()[-_LINES:]
