"""Checkpoints: telling them from other output, and removing the old ones."""

from muster.runtime.checkpoints.finding import paths

__all__ = ["paths"]
