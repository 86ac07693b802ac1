# muster run examples/train/sweep.yaml --on local && muster report train-sweep
name: train-sweep
per: rank
procs_per_node: ${{ ranks }}
time: 10m
sweep:
  grid: {ranks: [1, 2], batch_size: [8, 64]}
  max_running: 1                           # points that share a machine would slow each other down
run: python train.py --batch-size ${{ batch_size }}
checkpoints: {dir: ckpt, pattern: "iter_*", keep: 1}
