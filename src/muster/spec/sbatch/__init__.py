"""sbatch scripts: run as they are, or imported."""
