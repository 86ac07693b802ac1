import codecs
import os
import subprocess
import textwrap

import pytest
from ruamel.yaml import YAML
from support import tools

from muster import spec
from muster.api.importing import import_script

TOKEN = "hf_" + "Ab1" * 11
TWO_NODES = "#SBATCH -N 2 --gres=gpu:4 -t 10\n"
TYPICAL = r"""#!/bin/bash
#SBATCH -J café --nodes 2 -c8
#SBATCH --gres=gpu:4 --ntasks-per-node=1
#SBATCH --part=prod --exclusive --mem=64G -t 1-02
set -eo pipefail
module load cuda
conda activate ml
DATA=/data
export NCCL_DEBUG=WARN CACHE="$DATA/a b"
export PATH=/opt/bin:$PATH
export WANDB_API_KEY=0123456789abcdef
nodes=( $(scontrol show hostnames $SLURM_JOB_NODELIST) )
head=${nodes[0]}
address=$(srun --nodes=1 --ntasks=1 -w "$head" hostname --ip-address)
LAUNCHER="torchrun --nnodes $SLURM_NNODES --nproc_per_node=4 \
    --node_rank \$SLURM_PROCID --rdzv_backend c10d --rdzv_endpoint $address:29500"
CMD="$LAUNCHER train.py --data $DATA --note 'a b'"
echo $CMD
srun -K1 --cpu-bind=none bash -c "$CMD" 2>&1 | tee -a log.txt
"""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Import a script, check that the job file compiles, and give its keys, the faults and the notes."""
    monkeypatch.chdir(tmp_path)

    def run(text):
        text = textwrap.dedent(text)
        (tmp_path / "job.sh").write_text(text if text.startswith("#!") else f"#!/bin/bash\n{text}")
        translation = import_script("job.sh")
        (tmp_path / "job.yaml").write_text(translation.job_file)
        job, environ = spec.load("job.yaml"), {"PWD": str(tmp_path), "SCRATCH": "/s"}
        site = spec.choose_cluster("slurm", job, environ)
        spec.compile_job(job, site, submission_id="job-1", folder="/runs/job-1", environ=environ)
        return YAML(typ="safe").load(translation.job_file), translation.faults, translation.notes

    return run


def test_boilerplate_becomes_keys(imported):
    job, _, notes = imported(TYPICAL)
    assert job == {
        "name": "café",
        "nodes": 2,
        "gpus_per_node": 4,
        "cpus_per_task": 8,
        "mem": "64G",
        "time": "1-02",
        "slurm": {"partition": "prod", "exclusive": True},
        "srun": {"cpu-bind": "none"},
        "env": {"NCCL_DEBUG": "WARN", "CACHE": "/data/a b"},
        "secrets": ["WANDB_API_KEY"],
        "setup": "module load cuda\nconda activate ml\nDATA=/data\nexport PATH=/opt/bin:$PATH\n",
        "run": "torchrun train.py --data $DATA --note 'a b'",
    }
    assert {note.line for note in notes} >= {5, 12, 13, 14, 15, 17, 18, 19}


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            "#SBATCH -N2 -n8 --gpus-per-node=a100:4\nsrun python t.py",
            {"per": "rank", "gpus_per_node": 4, "slurm": {"gres": "gpu:a100:4"}, "run": "python t.py"},
        ),
        (TWO_NODES + "srun ./one-per-node", {"per": None, "procs_per_node": 1}),
        (TWO_NODES + "srun bash -c 't $SLURM_PROCID $SLURM_NNODES'", {"run": "t $NODE_RANK $NNODES"}),
        (
            "#SBATCH -G 8\n#SBATCH -N1\ntorchrun --standalone --nproc-per-node gpu t.py",
            {"run": "torchrun t.py", "procs_per_node": None},
        ),
        (
            TWO_NODES + "srun accelerate launch --main_process_port 29500 t.py",
            {"run": "accelerate launch --main_process_port $MASTER_PORT t.py"},
        ),
        (
            "#SBATCH -a 1-5:2%2\nsrun t $SLURM_ARRAY_TASK_ID",
            {
                "sweep": {"grid": {"task": [1, 3, 5]}, "max_running": 2},
                "env": {"SLURM_ARRAY_TASK_ID": "${{ task }}"},
            },
        ),
        (
            "#SBATCH --signal=B:USR1@90 --export=ALL,A=1\nsrun t",
            {"stop": {"signal": "USR1", "grace": "90s"}, "env": {"A": "1"}},
        ),
        (
            TWO_NODES + "IMAGE=${IMAGE:-reg#a/b:1}\nsrun --container-image $IMAGE "
            "--container-mounts=/d:/d:ro,$SCRATCH --container-workdir /w t",
            {
                "container": {
                    "image": '${{ env.get("IMAGE", "reg#a/b:1") }}',
                    "runtime": "pyxis",
                    "mounts": ["/d:/d:ro", "${{ env.SCRATCH }}:${{ env.SCRATCH }}"],
                },
                "run": "cd /w\nt\n",
            },
        ),
        (
            TWO_NODES + "srun docker run --rm --gpus all -v /d:/e -e A=1 -e B --ulimit memlock=-1 img t $C",
            {
                "container": {
                    "image": "img",
                    "runtime": "docker",
                    "mounts": ["/d:/e"],
                    "options": ["--ulimit=memlock=-1"],
                },
                "env": {"A": "1"},
                "pass_env": ["B", "C"],
            },
        ),
        (
            "srun apptainer exec --nv -B /d a.sif t",
            {"container": {"image": "a.sif", "runtime": "apptainer", "mounts": ["/d:/d"]}, "run": "t"},
        ),
        (
            "module load apptainer\nsrun apptainer exec a.sif t",
            {"container": None, "run": "apptainer exec a.sif t"},
        ),
    ],
)
def test_launches(imported, script, expected):
    job, _, _ = imported(script)
    assert {key: job.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    "body",
    [
        "python prepare.py\nsrun t",
        "srun t\nrm -r scratch",
        "srun a\nsrun b",
        "srun -N1 -n1 t",
        "srun $OPTIONS t",
        "srun t > out.txt",
        "srun t --seed $RANDOM",
        "OUT=run-$(date +%s)\nsrun t $OUT",
        "srun torchrun --standalone t.py",
        "srun docker run img t $SLURM_JOB_ID",
        "for x in a b; do\n  srun t $x\ndone",
        "if true; then (\nsrun t",
    ],
)
def test_what_is_uncertain_stays_shell_in_order_and_is_named(imported, body):
    job, _, notes = imported(TWO_NODES + body)
    assert job["per"] == "job"
    assert f"{job.get('setup', '')}\n{job['run']}".strip() == body
    assert any("kept as shell" in note.message for note in notes)


@pytest.mark.parametrize(
    "script",
    [
        "export A=1\nprintenv A\nexport A=2\nsrun printenv A",
        'echo "[$A]"\nexport A=1\nsrun printenv A',
        "source site.sh\nexport FROM_SITE=mine\nsrun printenv FROM_SITE",
        "export A=~/x B='$HOME' C=\"it's\" D=007 E=no F=1e3 G= H='a\n b '\nsrun printenv A B C D E F G H",
        "ARGS='a  \"b c\" *.sh $HOME'\nsrun printf '[%s]' $ARGS \"$ARGS\" x$ARGS '' \\$ a\\ b",
        'X=1\nARGS="a $X"\nX=2\nsrun echo $ARGS',
        'A=x\nCMD="echo \'$A\' \\$HOME"\nsrun bash -c "$CMD"',
        'A=x\nsrun bash -c "echo ${A}y \\$HOME"',
        "LIST=(a 'b c')\nsrun printf '[%s]' \"${LIST[@]}\" $LIST",
        "declare -a LIST=(\n  a  # first\n  'b c'\n)\nNONE=()\n"
        'srun printf \'[%s]\' "${LIST[@]}" "${NONE[@]}"',
        "srun echo '${{ not an expression }}'",
        "n=0\n((n++))\ngrep -q no /dev/null\nsrun echo $n",
        "#!/usr/bin/env python3\nprint('${{ x }}', 'END_OF_SCRIPT')",
    ],
)
def test_the_job_prints_what_the_script_printed(imported, tmp_path, script):
    (tmp_path / "site.sh").write_text("export FROM_SITE=site")
    (tmp_path / "srun").write_text('#!/bin/sh\nexec "$@"')
    imported(script)
    env = {"PATH": f"{tmp_path}:{tools.PATH}", "HOME": "/home/me"}
    for program in ("srun", "job.sh"):
        os.chmod(program, 0o755)
    job = spec.load("job.yaml")
    site = spec.choose_cluster("local", job, env)
    [plan] = spec.compile_job(job, site, submission_id="job-1", folder="/runs/job-1", environ=env).plans
    before = subprocess.check_output("./job.sh", env=env)
    assert before
    assert subprocess.check_output(plan.run.command, env=env | plan.run.env) == before


def test_a_failure_that_the_script_hid_fails_the_job(imported):
    job, _, _ = imported("srun sh -c 'exit 3'\nif [ $? != 0 ]; then echo failed; fi\necho DONE")
    result = subprocess.run(["bash", "-ec", f"{job['setup']}\n{job['run']}"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (3, "failed\nDONE\n")


@pytest.mark.parametrize(
    ("script", "line", "words"),
    [
        ("srun t\necho DONE", 2, "exit status of srun is hidden"),
        ("set -e\nsrun t | tee log", 3, "pipefail"),
        ("set -e\nsrun t || echo failed", 3, "hidden by `|| echo`"),
        ("srun t &\nwait", 2, "bare `wait`"),
        ("python t.py\ndate", 2, "exit status of python is hidden"),
        ("srun t \\\n --key $MY_API_KEY", 3, "MY_API_KEY is on a command line"),
        (
            'set -eux\n: "${AWS_SECRET_ACCESS_KEY:?}"',
            3,
            "AWS_SECRET_ACCESS_KEY is printed to the log by `set -x`",
        ),
        (
            'L="torchrun \\\n --node_rank ${SLURM_PROCID}"\nsrun $L',
            3,
            "$SLURM_PROCID is expanded before srun",
        ),
        ("export MASTER_PORT=${MASTER_PORT:-6000}", 2, "MASTER_PORT is the fixed port 6000"),
        ("srun torchrun --rdzv_endpoint=$H:29500 t", 2, "fixed port 29500"),
        ("true\n#SBATCH --mem=1G", 3, "after the first command"),
        ("#SBATCH -J run-$USER\ntrue", 2, "holds the variable $USER"),
        ("#SBATCH -o logs/%j.out\nmkdir logs", 2, "log folder logs is missing"),
        ("#SBATCH -t 2:00\ntrue", 2, "2 minutes"),
        ("#SBATCH --partiton=a\ntrue", 2, "did you mean --partition"),
        ("cd /data\nsrun t", 2, "`cd` is unchecked"),
        ("export CUDA_LAUNCH_BLOCKING=1", 2, "CUDA_LAUNCH_BLOCKING"),
        ("export NCCL_TIMEOUT=600", 2, "NCCL_TIMEOUT does nothing"),
        ("export NCCL_DEBUG=WARN\nexport NCCL_DEBUG_SUBSYS=INIT", 3, "NCCL_DEBUG_SUBSYS does nothing"),
        ("export NCCL_ASYNC_ERROR_HANDLING=1 TORCH_NCCL_BLOCKING_WAIT=1", 2, "conflicts with NCCL_ASYNC"),
        ("export NCCL_IB_HCA=mlx5_0,mlx5_1", 2, "matches by prefix"),
        (
            "sbatch <<'EOF'\n#!/bin/bash\n#SBATCH -t 5\nsrun t\necho DONE\nEOF",
            5,
            "exit status of srun is hidden",
        ),
    ],
)
def test_faults_are_named_with_their_lines(imported, script, line, words):
    _, faults, _ = imported(script)
    assert [fault.line for fault in faults if words in fault.message] == [line]


@pytest.mark.parametrize(
    "script",
    [
        "#SBATCH -t 5 -o out.%j\nset -euo pipefail\ncd /data\nsrun t | tee log\necho DONE",
        "srun t\nstatus=$?\necho done\nexit $status",
        "srun t || exit 1\necho DONE",
        "srun bash -c 't $SLURM_PROCID'",
        'srun bash -c "t \\$SLURM_PROCID"',
        "export TOKENIZERS_PARALLELISM=false EOS_TOKEN=stop MAX_TOKENS=4096\nsrun t $EOS_TOKEN",
        'set -x\nset +x\n: "${HF_TOKEN:?}"',
        "export CUDA_LAUNCH_BLOCKING=0 NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=NET NCCL_IB_HCA==mlx5_1",
    ],
)
def test_sound_scripts_have_no_faults(imported, script):
    assert imported(script)[1] == []


@pytest.mark.parametrize(
    "line",
    [
        "export HF_TOKEN={}",
        "if true; then HF_TOKEN='{}'; fi",
        'export HF_TOKEN="${{HF_TOKEN:-{}}}"',
        "hf auth login --token {}",
        "srun bash -c 'HF_TOKEN={} t'",
        "export HF_TOKEN={0}\n# was {0}",
        "#SBATCH --export=ALL,HF_TOKEN={}",
    ],
)
def test_a_credential_is_never_printed(imported, tmp_path, line):
    job, faults, notes = imported(line.format(TOKEN) + "\nsrun t")
    assert TOKEN not in (tmp_path / "job.yaml").read_text() + repr((faults, notes))
    assert [name.rstrip("?") for name in job["secrets"]] == ["HF_TOKEN"]
    assert any(fault.line == 2 and "HF_TOKEN is written in the script" in fault.message for fault in faults)


def test_the_command_reads_any_editors_file_and_runs_nothing(local):
    text = TYPICAL + "export A=$(touch ran)\ntouch ran\n"
    windows = text.replace("\n", "\r\n")
    results = set()
    for data in (text.encode(), codecs.BOM_UTF8 + windows.encode(), windows.encode("utf-16")):
        local.write("job.sh", data)
        result = local.muster("import", "job.sh")
        results.add((result.stdout, result.stderr))
    [(job_file, remarks)] = results
    assert job_file.startswith("name: café\n")
    assert "job.sh:16: warning: fixed port 29500" in remarks
    assert not (local.path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no commands"),
        (b"#SBATCH -J 'a\ntrue", "job.sh:1: unmatched"),
        (b"\x7fELF\0\0\0", "binary"),
    ],
)
def test_bad_input_exits_2(local, data, message):
    local.write("job.sh", data)
    result = local.muster("import", "job.sh", check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
