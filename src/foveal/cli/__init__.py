"""The `foveal` command. This file imports next to nothing, so that Ctrl-C is caught at once."""

import signal
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv`, this function is the whole program, and takes over Ctrl-C."""
    interrupts: list[int] = []

    def interrupt(number: int, _: object) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    owns_signal = argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    try:
        if owns_signal:
            signal.signal(signal.SIGINT, interrupt)
        from foveal.cli.commands import run

        return run(argv)
    except BaseException as error:
        # An extension module that is interrupted while it loads raises an error of its own.
        if isinstance(error, KeyboardInterrupt) or (interrupts and isinstance(error, Exception)):
            return 128 + signal.SIGINT
        raise
    finally:
        if owns_signal:  # What is left is the interpreter's own ending.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
