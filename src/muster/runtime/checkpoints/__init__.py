"""Checkpoints: telling them from other output, and removing the old ones."""

from muster.record.checkpoints import paths

__all__ = ["paths"]
