# Primus pre-training on AMD GPUs, in a container on each node. Keep this file at the top of a Primus checkout.
#   DATA_PATH=/data muster run job.yaml --on slurm --nodes 2 --time 4h -- --train_iters 50
# To choose where: --set slurm.partition=NAME or --set slurm.nodelist=HOSTS.
name: pretrain
gpus_per_node: 8
cpus_per_task: 128
slurm: {exclusive: true}

params:
  data: ${{ env.get("DATA_PATH", "data") }}
  maxtext: ${{ env.get("BACKEND") == "MaxText" }}
  config: ${{ env.EXP if maxtext else env.get("EXP", "examples/megatron/exp_pretrain.yaml") }}

container:                                 # Muster adds the GPUs, InfiniBand, and the host's network and IPC
  image: docker.io/rocm/${{ "jax-training:maxtext-v26.2" if maxtext else "primus:v26.4" }}
  runtime: podman
  mounts: ["${{ data }}"]
  options: [--security-opt=seccomp=unconfined, --group-add=keep-groups]   # with docker, --group-add=video

env:
  DATA_PATH: ${{ data }}
  EXP: ${{ config }}
  GPUS_PER_NODE: ${{ gpus_per_node }}
pass_env: [BACKEND, TRAIN_LOG, PATCH_TE_FLASH_ATTN, "USING_*", "REBUILD_*", "TOKENIZED_*", "PRIMUS_*",
           "NCCL_*", "RCCL_*", "GLOO_*", "IONIC_*", "HIPBLASLT_*"]
secrets: ["HF_TOKEN?", "WANDB_API_KEY?"]
run: bash runner/primus-cli direct -- train pretrain --config "$EXP" "$@"
