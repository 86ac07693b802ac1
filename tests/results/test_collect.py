"""What `collect` copies, and what it does to a folder that is not empty."""

import json
import shutil

from support.runs import run

SECRET = "s3cr3t-value"


def tree(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".gz")
    return {str(path.relative_to(folder)): path.read_text().strip() for path in found}


def modes(folder, *names):
    return [(folder / name).stat().st_mode & 0o777 for name in names]


def test_a_reused_folder_holds_one_submission_and_loses_nothing(local):
    job = """
        params: {n: 1}
        run: |
          cd "$MUSTER_OUTPUT"
          for name in {r,edited,notes}${{ n }}.json; do echo '{"score": ${{ n }}}' >$name; done
    """
    out = local.path / "out"
    local.write("job.yaml", job)
    [swept, _] = local.json("run", "job.yaml", "--on", "local", "--sweep", "n=3,4", "--collect", "out")
    shutil.rmtree(swept["output"])
    run(local, job, "--collect", "out")
    local.write("out/edited1.json", '{"score": 10}')
    local.write("out/notes2.json", "mine")
    second = run(local, job, "--param", "n=2", "--collect", "out")

    assert {(row["id"], row["score"]) for row in local.json("report", "out")} == {(second["id"], 2)}
    found = tree(out)
    assert {name for name in found if not name.startswith(".")} == {
        *("r2.json", "edited2.json", "notes2.json", "edited1.json", "logs/node-0.log", "muster-run.json")
    }
    assert (found["edited1.json"], found[".earlier/notes2.json"]) == ('{"score": 10}', "mine")
    assert [name for name in found if name.endswith(("r3.json", "r4.json"))] == [
        f".earlier/{swept['id']}/r3.json"
    ]


def test_only_checkpoints_are_left_out_and_the_jobs_files_keep_their_names(local):
    job = """
        checkpoints: {dir: .}
        upload: [{to: archive, exact: true}]
        run: |
          echo task; cd "$MUSTER_OUTPUT"; mkdir -p checkpoint-5 logs/attempt-1; ln -s /tmp data
          echo '{"accuracy": 0.5}' >eval.json
          for name in {checkpoint-5/,}model.pt muster-run.json logs.tar.gz logs/{,attempt-1/}node-0.log; do
            echo own >$name
          done
    """
    record = run(local, job)
    left_out = "checkpoint-5 (checkpoints); data (a link to a folder)"
    assert record["uploads"][0]["left_out"] == left_out
    for _ in range(2):
        assert local.muster("collect", record["id"], "out").stderr == f"muster: not collected: {left_out}\n"
    own = dict.fromkeys(
        ["model.pt", "muster-run.json", "logs/node-0.log", "logs/attempt-1/node-0.log"], "own"
    )
    expected = {**own, "eval.json": '{"accuracy": 0.5}', "muster-logs/attempt-1/node-0.log": "task"}
    collected = tree(local.path / "out")
    assert json.loads(collected.pop("muster-run.1.json"))["id"] == record["id"]
    assert collected == tree(local.path / "archive") == expected
    assert (local.path / "out/logs.tar.gz").read_text() == "own\n"
    assert [(row["id"], row["accuracy"]) for row in local.json("report", "out")] == [(record["id"], 0.5)]


def test_collecting_into_the_output_itself_leaves_it_as_it_is(local):
    job = """
        output: out
        results: {files: [r.jsonl]}
        run: |
          echo '{"score": 1}' >>"$MUSTER_OUTPUT/r.jsonl"
    """
    for _ in range(3):
        run(local, job, "--collect", "out")
    assert (local.path / "out/r.jsonl").read_text() == '{"score": 1}\n' * 3


def test_secrets_are_masked_also_for_whoever_no_longer_has_them(local):
    job = """
        secrets: ["KEY?"]
        pass_env: [WANDB_*]
        results: {files: [r.json]}
        run: |
          cd "$MUSTER_OUTPUT"
          echo "$KEY $WANDB_API_KEY $WANDB_PROJECT" | tee dump later
          echo "{\\"key\\": \\"$KEY\\", \\"score\\": 1}" >r.json
    """
    env = {"KEY": SECRET, "WANDB_API_KEY": "0123abcd", "WANDB_PROJECT": "project"}
    record = run(local, job, env=env)
    masked = "************ ******** project"
    local.muster("collect", record["id"], "out")
    assert tree(local.path / "out")["dump"] == masked
    assert local.run("grep", "-rl", SECRET, f"{record['dir']}/attempt-1", "out", check=False).stdout == ""

    local.write(f"{record['output']}/later", f"changed {SECRET}")
    result = local.muster("collect", record["id"], "again", check=False)
    assert (result.returncode, "later (set KEY, WANDB_API_KEY again" in result.stderr) == (2, True)
    assert [tree(local.path / "again").get(name) for name in ("dump", "later")] == [masked, None]
    local.muster("collect", record["id"], "again", env=env)
    assert tree(local.path / "again")["later"] == "changed ************"


PRIVATE = """
    code: .
    secrets: [KEY]
    results: {files: [r.json]}
    run: |
      echo "$KEY" >made-here; cd "$MUSTER_OUTPUT"; umask 022
      echo 1 >open; echo {} >r.json; chmod 600 r.json; mkdir -m 700 closed; echo 1 >closed/inside
"""


def test_no_copy_is_more_readable_than_its_source(local):
    run(local, PRIVATE, "--set", "upload=[archive]", "--collect", "out", env={"KEY": SECRET})
    for folder in (local.path / "out", *(local.path / "archive").iterdir()):
        assert modes(folder, "open", "r.json", "closed", "closed/inside") == [0o644, 0o600, 0o700, 0o600]
    assert tree(local.path / "out/workdir") == {"made-here": "*" * len(SECRET)}


def test_a_laptop_gets_the_same(laptop):
    record = run(laptop, PRIVATE, env={"KEY": SECRET})
    laptop.muster("collect", record["id"], "out")
    out = laptop.visible(laptop.path / "out")
    [fetched] = laptop.visible(laptop.home).glob("runs/*/copy/0/output")
    for folder in (out, fetched):
        assert modes(folder, "open", "r.json", "closed", "closed/inside") == [0o644, 0o600, 0o700, 0o600]
    assert tree(out / "workdir") == {"made-here": "*" * len(SECRET)}

    laptop.run("ssh", "login", "rm", f"{record['output']}/open")
    laptop.muster("collect", record["id"], "out")
    assert not (out / "open").exists()
