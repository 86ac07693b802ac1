# What belongs to the site rather than to the benchmark.
default: benchmarks
clusters:
  benchmarks:
    backend: slurm
    root: /lustre/ci/muster
    defaults: {time: 6h, slurm: {account: benchmarks, partition: batch}}
    mounts: ["/lustre/models:ro"]
    images: {dynamo-sglang: /lustre/images/dynamo-sglang.sqsh, nginx: /lustre/images/nginx.sqsh}
    paths: {dsr1-fp8: /lustre/models/deepseek-r1, dsr1-fp4: /lustre/models/deepseek-r1-fp4}
