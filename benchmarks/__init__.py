"""Muster beside its peers, on the lab. docs/performance.md has the method."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # for the lab and its fixtures
