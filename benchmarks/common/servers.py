"""An engine's server, frozen between its turns so that its idle threads cannot spin."""

import http.client
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from benchmarks.common.engines import Engine
from benchmarks.common.processes import peak_resident_of

HOST = "127.0.0.1"
POLL_SECONDS = 0.02
SETTLE_SECONDS = 0.1  # For the work that follows a reply, and the timers that a pause held up.
EXIT_SECONDS = 3


class ServerFailure(Exception):
    """The server is of no further use."""


class ServerProcess:
    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self._process = process
        self._port = port
        self.url = f"http://{HOST}:{port}"

    @contextmanager
    def running(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        time.sleep(SETTLE_SECONDS)
        try:
            yield
        finally:
            time.sleep(SETTLE_SECONDS)
            self.freeze()

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)

    def wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not self._is_healthy(timeout):
            if (status := self._process.poll()) is not None:
                raise ServerFailure(f"the server exited with status {status}; its log says why")
            if time.monotonic() > deadline:
                raise ServerFailure(f"the server was not ready within {timeout:g} s")
            time.sleep(POLL_SECONDS)

    def peak_resident(self) -> int | None:
        return peak_resident_of(self._process.pid) or None

    def stop(self) -> None:
        if self._process.returncode is None:
            self._signal(signal.SIGTERM)
            self._signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)
        self._signal(signal.SIGKILL)  # Workers may outlive their parent.
        self._process.wait()

    def _is_healthy(self, timeout: float) -> bool:
        with closing(http.client.HTTPConnection(HOST, self._port, timeout)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS raises that for a zombie.
            os.killpg(self._process.pid, number)


@contextmanager
def started(
    engine: Engine, key: str, model: Path, threads: int, log: Path, timeout: float
) -> Iterator[tuple[ServerProcess, float]]:
    """The frozen server, and the seconds that it took to answer /health."""
    with socket.create_server((HOST, 0)) as spare:
        port = spare.getsockname()[1]
    command = engine.command(key, model, port, threads)
    _fill_disk_cache(command)
    start = time.monotonic()
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **engine.env},
                start_new_session=True,  # Its own process group, to be signalled as one.
            )
        except OSError as error:
            raise ServerFailure(f"{Path(command[0]).name}: {error.strerror}") from error
    server = ServerProcess(process, port)
    try:
        server.wait_until_ready(timeout)
        seconds = time.monotonic() - start
        server.freeze()
        yield server, seconds
    finally:
        server.stop()


def _fill_disk_cache(command: list[str]) -> None:
    """With the files and folders that it names, so that no engine's start waits for the disk."""
    for path in (Path(word) for word in command if os.path.exists(word)):
        for file in filter(Path.is_file, path.iterdir() if path.is_dir() else [path]):
            with file.open("rb") as contents:
                while contents.read(1 << 24):
                    pass


@contextmanager
def llama_server(source: Path, *flags: object) -> Iterator[str]:
    """The URL of the server that was built in llama.cpp's source tree. It is never frozen."""
    with socket.create_server((HOST, 0)) as spare:
        port = spare.getsockname()[1]
    command = [source / "build/bin/llama-server", "--host", HOST, "--port", port, *flags]
    process = subprocess.Popen(
        [*map(str, command)], stderr=subprocess.DEVNULL, start_new_session=True
    )
    server = ServerProcess(process, port)
    try:
        server.wait_until_ready(60)
        yield server.url
    finally:
        server.stop()
