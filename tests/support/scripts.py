"""sbatch scripts built from the parts that real ones are made of, and the programs that they call."""

import functools

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

PROGRAMS = {
    # One line for each call: all that a program could tell about how it was started.
    "probe": r"""#!/bin/bash
record=$(printf '[%s]' "$@"; printf ' in %s\t' "$PWD"; env -0 | tr '\0\n' '\t ')
echo "$record" > "$(mktemp -p "$LEDGER")"
[ "$1" = fail ] || exit 0
# Only once every task has left its record, since a failure may stop them.
until [ "$(cat "$LEDGER"/* | grep -c "^.fail.*SLURM_JOB_ID=$SLURM_JOB_ID\b")" -ge "$SLURM_NTASKS" ]
do sleep 0.1; done
exit 3
""",
    "site.sh": "false\nexport FROM_SITE=site CACHE=/site\nprobe sourced\n",
    "venv/bin/activate": "false | true\nexport VIRTUAL_ENV=venv CACHE=/venv\n",
    "profile.d/modules.sh": 'module() { false; export LOADED="$2" CACHE=/module TOOLS=/opt/$2; [ $2 = x ]; }',
}
MODULE = ". $LEDGER/../profile.d/modules.sh\nmodule"

SHEBANGS = ["#!/bin/bash"] * 5 + ["#!/usr/bin/env bash", "#!/bin/bash -e", "#!/bin/sh"]
SHAPES = [
    "",
    "-N1",
    "--nodes=2",
    "--nodes=2 --ntasks-per-node=1",
    "-N2 --ntasks-per-node=2",
    "-N2 -n4",
    "-N1 -n2",
    "--ntasks=2",
]
GPUS = ["", "", "--gres=gpu:2", "--gpus-per-node=2"]
DIRECTIVES = [
    "--job-name=mymodel",
    "-J 'my model'",
    "--mail-type=fail\n#SBATCH --mail-type=end",
    "--comment='a # b'",
    "--array=1,4",
    "--array=0-2:2%1",
    "--export=ALL,GIVEN=1",
    "--chdir=sub",
    "--error=errors.txt",
    "--signal=B:USR1@5",
]
# These can be repeated in each task.
SETUP = [
    "set -e",
    "set -eo pipefail",
    "set +e",
    f"{MODULE} load x",
    f"{MODULE} load missing",
    ". venv/bin/activate",
    "export CACHE=/mine",
    "export A=1 B='x  y' C=$A",
    'export D="$CACHE/d"',
    "A=2",
    "export A",
    "HIDDEN=shell",
    'ARGS="--lr 3e-4 --tools $TOOLS"',
    "ARGS='a \"b c\"'",
    "LIST=(a 'b c')",
    "FIRST=$1",
    "export N=$((SLURM_NNODES * 2))",
    "export WORLD_SIZE=7",
    "NNODES=$SLURM_NNODES",
    "export NAME=$SLURM_JOB_NAME",
    "export HERE=$(pwd)",
    "export COUNT=$(scontrol show hostnames $SLURM_JOB_NODELIST | wc -l)",
    "export BAD=$(expr 1 - 1 | tr 0 x)",
    "cd sub",
    "cd absent",
    "cd absent && A=3",
    "cd $SLURM_SUBMIT_DIR",
    "mkdir -p out",
    "ulimit -n 512",
    'echo "say $A [$CACHE]"',
    "# a comment",
]
# These cannot, or only with some directives.
ONCE = [
    ". ./site.sh",
    "probe before",
    "false",
    "OPTIONAL=$(grep absent /etc/hostname | cut -d= -f2)",
    "export STAMP=$(probe stamp)",
    "export RANK=$SLURM_PROCID",
    "export TASKS=$SLURM_NTASKS",
    "export PER_NODE=$SLURM_GPUS_PER_NODE",
    "export SIZE=${WORLD_SIZE:-1}",
    "export CUDA_VISIBLE_DEVICES=0",
    "if [ -z $A ]; then A=4; fi",
    "shift",
]
STEPS = [
    "srun probe",
    "srun probe $ARGS",
    'srun probe "$ARGS" $A "$HIDDEN" "$FIRST" $SLURM_NNODES',
    'srun probe "$@"',
    "srun probe $1 \\\n  --flag \\\n",
    "srun --label --export=ALL probe '${{ x }}' '*'",
    "srun bash -c 'probe $HIDDEN $A $WORLD_SIZE $SLURM_PROCID $1'",
    'CMD="probe $ARGS \\$A"\nsrun $CMD',
    'CMD="probe $A"\nsrun bash -c "$CMD"',
    "A=5 srun probe $A",
    "srun probe fail",
]
OTHER_STEPS = [
    "srun -N1 -n1 probe",
    "srun probe a\nsrun probe b",
    "srun probe | cat",
    "probe $A",
    "srun probe &\nwait",
]
ENDINGS = ["", "", "", 'echo "say done $A"', "exit 0", "probe after", 'echo "say $?"']


@st.composite
def scripts(draw):
    def pick(parts):
        return draw(st.sampled_from(parts))

    def some(parts, most):
        return draw(st.lists(st.sampled_from(parts), max_size=most, unique=True))

    shebang = pick(SHEBANGS)
    options = [pick(SHAPES), pick(GPUS), "-c2 --mem=200M -t5", *some(DIRECTIVES, 1)]
    body = some(SETUP, 7)
    if draw(st.integers(0, 3)) == 3:
        body.insert(draw(st.integers(0, len(body))), pick(ONCE))
    body += [pick(STEPS * 3 + OTHER_STEPS), pick(ENDINGS)]
    if pick([True, True, True, False]):
        body = [line.replace("srun ", "srun -K1 ") for line in body]
    return "\n".join([shebang, *(f"#SBATCH {option}" for option in options if option), *body]) + "\n"


@functools.cache
def examples(count):
    """The same scripts every time. They are drawn first, so that Slurm can run them side by side."""
    found = {}

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=count * 5,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(scripts())
    def collect(script):
        found[script] = None

    collect()
    return list(found)[::-1][:: len(found) // count][:count]  # neighbours are variations of each other
