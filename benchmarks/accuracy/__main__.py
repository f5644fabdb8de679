import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])  # For the modules that the benchmarks share.
    from accuracy.command import main

    main()
