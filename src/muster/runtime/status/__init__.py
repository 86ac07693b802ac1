"""Where runs stand. Absence never means success."""

from muster.runtime.status.reader import Reader, predecessors

__all__ = ["Reader", "predecessors"]
