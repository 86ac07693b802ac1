"""All that happens next to the GPUs, with no client alive. Standard library only, Python 3.9."""
