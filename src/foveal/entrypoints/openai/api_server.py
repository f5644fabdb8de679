"""`foveal serve`, as older scripts start it: with `python -m` and `--model`."""

import sys

from foveal.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    sys.exit(main())
