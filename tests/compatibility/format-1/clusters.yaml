clusters:
  hopper: {backend: slurm, defaults: {time: 5m}}
