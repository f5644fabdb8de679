"""Runs a decoder in a subprocess, so that a file which crashes or hangs it harms nothing else."""

import atexit
import contextlib
import importlib.util
import signal
import subprocess
import sys
import threading
from typing import Any

from foveal.errors import InputError
from foveal.media.decoding import process_main
from foveal.media.decoding.process_main import MAX_MEMORY, Reply, receive, send
from foveal.media.limits import DECODE_SECONDS
from foveal.utils.extras import needs_extra


class DecoderProcess:
    """A thread-safe handle on a subprocess, which starts on first use and again if it dies."""

    def __init__(self, kind: str, module: str) -> None:
        self._kind, self._module = kind, module
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def ask(self, data: bytes, **arguments: Any) -> Reply:
        if importlib.util.find_spec(self._module) is None:
            raise InputError(needs_extra(f"a {self._kind.upper()} file", "media"))
        seconds = DECODE_SECONDS.value
        with self._lock:
            try:
                process = self._running()
                assert process.stdin and process.stdout
                request = {"kind": self._kind, "seconds": seconds, "arguments": arguments}
                send(process.stdin, request, data)
                fields, content = receive(process.stdout)
            except (BrokenPipeError, EOFError):
                problem = f"it is damaged, or takes over {MAX_MEMORY >> 30} GiB to decode"
                if self._stop() == -signal.SIGALRM:
                    problem = f"it takes too long to decode: {DECODE_SECONDS.variable} is {seconds}"
                raise InputError(problem) from None
            except BaseException:
                self._stop()  # Otherwise the next file would get this one's reply.
                raise
        if "error" in fields:
            raise InputError(f"it cannot be read: {fields['error']}")
        return fields, content

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", process_main.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                process_group=0,  # Ctrl-C must not reach it: a draining server still needs it.
            )
        return self._process

    def _stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()
        return process.wait()
