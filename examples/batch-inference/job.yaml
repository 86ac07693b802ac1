# Score several versions of a data set: a job for each version, and a process for each GPU.
#   muster submit job.yaml --on slurm --sweep version=v32,v33,34
#   muster status score      muster cancel score      muster rerun score   (only the versions that did not succeed)
name: score
nodes: 4
gpus_per_node: 8
per: rank
cpus_per_task: 4
time: 4h

params:
  checkpoint: /checkpoints/reward/last.pt
  data: /data/preferences
  batch_size: 20
  max_tokens: 12_000

code: .                                    # later edits do not reach the jobs that are still queued
env:
  OMP_NUM_THREADS: 1
  NCCL_DEBUG: WARN
  TORCH_NCCL_ASYNC_ERROR_HANDLING: 1
  TORCH_SHOW_CPP_STACKTRACES: 1
  PYTORCH_CUDA_ALLOC_CONF: garbage_collection_threshold:0.6,max_split_size_mb:512
setup: export TRITON_CACHE_DIR=/scratch/triton-$USER
run: |
  python score.py --checkpoint ${{ checkpoint }} --data ${{ data }}/v${{ version.removeprefix("v") }} \
    --batch-size ${{ batch_size }} --max-tokens ${{ max_tokens }} --out "$MUSTER_OUTPUT"
retry: 2
