import json

import pytest

from muster.record.patterns import FilePattern
from muster.record.plan import Results
from muster.runtime.required import missing_results

SERVED = json.dumps({"completed": 8, "output_throughput": 5.0})
REFUSED = json.dumps({"completed": 0, "output_throughput": 0.0})


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("r_{c}_{kind}.json", {"r_4_fp8.json": {"c": "4", "kind": "fp8"}}),
        ("./*.json", {"r_4_fp8.json": {}}),
        ("**/r_{c}.json", {"a/b/r_2.json": {"c": "2"}, "r_4_fp8.json": {"c": "4_fp8"}}),
        ("{x}/{x}.csv", {"a/a.csv": {"x": "a"}}),
        ("a/[!a].csv", {"a/c.csv": {}}),
        ("a", {}),
    ],
)
def test_patterns_find_files_and_name_their_parts(tmp_path, pattern, expected):
    root = tmp_path / "out [1]"
    write(root, dict.fromkeys(["r_4_fp8.json", "a/b/r_2.json", "a/a.csv", "a/c.csv"], "x"))
    found = FilePattern(pattern)
    assert {name: found.fields(name) for name in found.find(str(root))} == expected


@pytest.mark.parametrize(
    ("results", "files", "evidence"),
    [
        (Results(require=["*.json"]), {"a.json": "", "b.json": SERVED}, None),
        (Results(require=["*.json", "*.csv"]), {"b.json": SERVED}, "no file matches *.csv"),
        (Results(require=["*.json"]), {"a.json": ""}, "only empty files"),
        (Results(require=["*.json"]), {"a.json": SERVED, "b.json": REFUSED}, "b.json: the benchmark"),
        (Results(files=["c{c}.jsonl"]), {"c1.jsonl": f"{SERVED}\n{REFUSED}\n"}, "no requests"),
        (Results(files=["*.json"]), {"a.json": f"[{REFUSED}]"}, "no requests"),
        (Results(files=["*.json"]), {"a.json": '{"completed": 0, "epoch": 1}'}, None),
        (Results(files=["*.json"]), {}, None),
    ],
)
def test_missing_results(tmp_path, results, files, evidence):
    write(tmp_path, files)
    found = missing_results(results, str(tmp_path))
    assert evidence in found if evidence else found is None
