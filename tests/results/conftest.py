import itertools
import json

import pytest

from muster.record.local import LocalRun
from muster.record.outcome import RunRecord
from muster.record.plan import Plan, Results


@pytest.fixture
def make_run(tmp_path):
    """A finished run's folder, without running anything."""
    numbers = itertools.count()

    def make(log="", files=(), results=None, state="succeeded", **record):
        folder = tmp_path / f"run.{next(numbers)}"
        contents = {f"output/{name}": json.dumps(content) for name, content in dict(files).items()}
        for name, text in {"attempt-1/logs/node-0.log": log, **contents}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        plan = Plan(folder.name, "run", ".", str(folder / "output"), None, results=results or Results())
        return LocalRun(RunRecord(folder.name, "run", state, **record), plan, folder, folder / "output")

    return make
