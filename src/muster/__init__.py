"""Muster runs one job file locally, on Slurm or on ssh hosts, and says how it ended."""
