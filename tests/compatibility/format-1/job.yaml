name: retried
nodes: 2
params: {lr: 1e-4}
tags: [fixture]
retry: {max: 1, backoff: 0.1s}
hooks: {always: "true"}
results: {files: ["score_{split}.json"]}
run: |
  if [ $MUSTER_ATTEMPT = 1 ]; then echo 'RuntimeError: Gloo connectFullMesh failed with Connection refused'; exit 1; fi
  if [ $NODE_RANK = 0 ]; then
    for step in 1 2 3; do echo "{\"step\": $step, \"loss\": $((5 - step))}"; done
    echo '{"accuracy": 0.75}' > "$MUSTER_OUTPUT/score_test.json"
  fi
