"""A seeded campaign of faults against the real command, on the lab. docs/faults.md describes it."""

import sys
from pathlib import Path

# The lab's driver is the test suite's.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
