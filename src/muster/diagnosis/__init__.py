"""Evidence in, verdict out. docs/diagnosis.md explains the rules."""

from muster.diagnosis.attempt import judge
from muster.diagnosis.remedies import advice
from muster.diagnosis.scheduler import scheduler_cause

__all__ = ["advice", "judge", "scheduler_cause"]
