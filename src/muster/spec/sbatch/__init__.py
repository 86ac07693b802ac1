"""sbatch scripts: run as they are, or imported. Only `importer` needs a shell parser."""

from muster.spec.sbatch.unchanged import ScriptJob, assign_wrappers, is_script, job_data

__all__ = ["ScriptJob", "assign_wrappers", "is_script", "job_data"]
