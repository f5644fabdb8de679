import sys
from pathlib import Path

# For the modules that all the benchmarks share.
sys.path[0] = str(Path(__file__).parents[1])

from accuracy.command import main

main()
