"""Sends runs' output and logs to S3, the Hugging Face Hub or a folder."""

from muster.results.upload.delivery import Source, deliver, pending
from muster.results.upload.destination import check_destination

__all__ = ["Source", "check_destination", "deliver", "pending"]
