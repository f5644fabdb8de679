"""The `foveal` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from foveal import __version__
from foveal.cli import chat, quantize, verify
from foveal.cli.flags import respelled
from foveal.errors import FovealError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="foveal", description="Run vision-language and language models.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"foveal {__version__}")
    commands = {"chat": chat, "quantize": quantize, "verify": verify}
    meanings = "chat: ask a model. quantize: save it in NF4. verify: compare it with transformers"
    parser.add_argument("command", choices=commands, help=meanings)
    words = list(sys.argv[1:] if argv is None else argv)
    command = commands[parser.parse_args(words[:1]).command]
    try:
        # Subparsers cannot take a positional argument after a flag, so each command parses alone.
        command.run(command.parser().parse_intermixed_args(respelled(words[1:])))
    except FovealError as error:
        print(f"foveal: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes standard output on exit, and would fail there again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
