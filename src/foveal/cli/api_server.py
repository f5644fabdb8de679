"""`foveal serve`, as `python -m foveal.entrypoints.openai.api_server --model MODEL` starts it."""

import sys

from foveal.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    sys.exit(main())
