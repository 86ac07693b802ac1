import io
import os
import zipfile

import pytest

from muster.record.plan import Checkpoints
from muster.runtime.checkpoints.prune import prune

WEIGHTS = b"w" * 10_000


def save(folder, files):
    """Write files, or with a str that starts with -> a link, all long ago."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.symlink_to(content.removeprefix("->"))
        else:
            path.write_bytes(content)
    for path in folder.rglob("*"):
        os.utime(path, (1, 1), follow_symlinks=False)


def steps(*numbers, name="iter_{}"):
    return {f"{name.format(n)}/{file}": WEIGHTS for n in numbers for file in ("model", "optim")}


def files(*names):
    return dict.fromkeys(names, WEIGHTS)


def archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr("data.pkl", WEIGHTS)
    return buffer.getvalue()


CASES = {
    "numeric order": (steps(9, 10, 100), "iter_9 iter_10"),
    "megatron": (
        steps(1, 2, 3, name="iter_{:07}") | {"latest_checkpointed_iteration.txt": b"1\r\n"},
        "iter_0000002",
    ),
    "deepspeed": (steps(1, 2, 3, name="global_step{}") | {"latest": b"global_step1"}, "global_step2"),
    "marker holds a path": (steps(1, 2, 3) | {"latest.txt": b"/elsewhere/ckpt/iter_2/\n"}, "iter_1"),
    "marker in UTF-16": (steps(1, 2, 3) | {"latest": "iter_1\r\n".encode("utf-16")}, "iter_2"),
    "links": (steps(1, 2, 3, 4) | {"latest": "->iter_1", "best.pt": "->iter_2/model"}, "iter_3"),
    "a kept one links back": (steps(1, 2, 3) | {"iter_3/base": "->../iter_1/model"}, "iter_2"),
    "the trainer's best": (
        steps(1, 2, 3) | {"iter_3/trainer_state.json": b'{"best_model_checkpoint": "out/iter_1"}'},
        "iter_2",
    ),
    "a file is missing": (steps(1, 2) | files("iter_3/model"), "iter_1"),
    "cut short twice": (steps(1, 2) | files("iter_3/model", "iter_4/model"), "iter_1"),
    "a file is short": (steps(1, 2, 3) | {"iter_3/optim": b"w"}, "iter_1"),
    "temporary names": (steps(1, 2, 3) | files("iter_3/a.tmp", "iter_4.tmp/model"), "iter_1"),
    "a zip without its end": ({"s1.pt": archive(), "s2.pt": archive(), "s3.pt": archive()[:-22]}, "s1.pt"),
    "two series": (files("model_1.pt", "model_2.pt", "optim_1.pt"), "model_1.pt"),
    "a file for each rank": (
        files(*(f"rank{r}_{n}.pt" for r in (0, 1) for n in (9, 10))),
        "rank0_9.pt rank1_9.pt",
    ),
    "step outranks loss": (files("loss=0.9-step=5.ckpt", "loss=0.1-step=10.ckpt"), "loss=0.9-step=5.ckpt"),
    "not checkpoints": (
        files("log_1.txt", "log_2.txt", "run1/a", "run2/a", "m-1-of-2.bin", "m-2-of-2.bin", "best.pt"),
        "",
    ),
}


@pytest.mark.parametrize(("layout", "expected"), CASES.values(), ids=CASES)
def test_what_is_removed(tmp_path, layout, expected):
    save(tmp_path, layout)
    before = set(os.listdir(tmp_path))
    removed = prune(Checkpoints(dir=".", keep=1), str(tmp_path), settled=True)
    assert {os.path.basename(path) for path in removed} == set(expected.split())
    assert set(os.listdir(tmp_path)) == before - set(expected.split())


@pytest.mark.parametrize("pattern", ["iter_*", "*/iter_*", "../outside/iter_*"])
def test_nothing_is_removed_through_a_link(tmp_path, pattern):
    save(tmp_path / "outside", steps(1, 2, 3))
    links = {"iter_1": "->../outside/iter_1", "iter_2/data": "->../../outside", "sub": "->../outside"}
    save(tmp_path / "ckpt", steps(2, 3, 4, 5, 6) | links)
    prune(Checkpoints(dir="ckpt", pattern=pattern, keep=1), str(tmp_path), settled=True)
    assert len(list((tmp_path / "outside").glob("*/*"))) == 6
    assert (tmp_path / "ckpt/iter_2").exists() == (pattern != "iter_*")


def test_one_being_written_is_neither_removed_nor_counted(tmp_path):
    save(tmp_path, steps(1, 2, 3, 4, 5))
    (tmp_path / "iter_1/model").touch()
    (tmp_path / "iter_5/model").touch()
    with open(tmp_path / "iter_2/model", "ab"):
        assert prune(Checkpoints(dir=".", keep=1), str(tmp_path)) == [str(tmp_path / "iter_3")]
    prune(Checkpoints(dir=".", keep=1), str(tmp_path), settled=True)
    assert os.listdir(tmp_path) == ["iter_5"]


def test_a_folder_that_is_not_there_yet(tmp_path):
    assert prune(Checkpoints(dir="ckpt", keep=1), str(tmp_path)) == []
