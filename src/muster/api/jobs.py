"""Jobs from what the command line gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from muster import spec
from muster.record.errors import MusterError
from muster.spec import scalars
from muster.spec.problems import Invalid

Job = spec.Job
STARTER = spec.STARTER
schema = spec.schema


def from_arguments(
    file: str | None, words: Sequence[str], settings: Mapping[str, object], **pairs: Sequence[str]
) -> spec.Job:
    """`words` are those after --: a file's arguments, or without a file the command."""
    if not file and not words:
        raise MusterError("name a job file, or give a command after --")
    job = spec.load(file) if file else spec.from_command(words)
    return spec.override(job, settings=settings, param_values=None, args=words if file else (), **pairs)


def seconds(flag: str, text: str) -> float:
    try:
        return scalars.duration(text)
    except Invalid as problem:
        raise MusterError(f"{flag}: {problem}") from None
