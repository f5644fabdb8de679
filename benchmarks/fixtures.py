"""The tests' seeded random checkpoints, which the benchmarks make at full size."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support import random_models

__all__ = ["random_models"]
