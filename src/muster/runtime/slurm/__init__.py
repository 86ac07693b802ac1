"""The calls to Slurm."""
