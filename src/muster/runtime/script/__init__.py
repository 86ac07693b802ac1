"""Runs an unchanged sbatch script, and learns whether it hid a failed step."""
