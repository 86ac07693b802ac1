# Megatron training on bare hosts, inside a container that already runs on each of them.
#   muster submit job.yaml --on 'ssh:gpu[01-04]' --param mode=phase1 --name phase1 -- --exit-duration-in-mins 120
#   muster logs phase1 --follow      muster cancel phase1
# To run on the hosts themselves, add --set container=null --set workdir=FOLDER.
name: ${{ model }}-${{ mode }}
gpus_per_node: 8
params: {model: qwen3, mode: smoke}

container: {exec: trainer}
workdir: /workspace                        # inside the container
output: ~/artifacts/${{ name }}            # the container must have this folder at the same path

env:
  ZERO_STAGE: ${{ env.get("ZERO_STAGE", 0) }}
pass_env: ["NCCL_*", GLOO_SOCKET_IFNAME]   # where unset here, the container's own values stay
run: bash -l train_${{ model }}.sh ${{ mode }} --save "$MUSTER_OUTPUT/checkpoints" --exit-signal-handler "$@"

stop: {signal: TERM, grace: 5m}            # --exit-signal-handler saves a checkpoint on TERM
checkpoints: {dir: checkpoints, pattern: "iter_*", keep: 3, every: 5m}
