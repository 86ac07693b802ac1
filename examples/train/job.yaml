# muster run examples/train/job.yaml --on local     (or --on slurm, or --on ssh:HOST1,HOST2)
# On GPUs, add --gpus-per-node 2. Words after -- go to train.py.
name: train
nodes: 2
procs_per_node: 2
time: 10m
run: torchrun train.py
retry: 2                                   # train.py resumes from its newest checkpoint
checkpoints: {dir: ckpt, pattern: "iter_*", keep: 2}
