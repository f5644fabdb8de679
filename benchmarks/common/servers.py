"""Starts any engine's server on loopback, and talks to it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.common.workloads import COMPLETIONS, Request
from foveal import FovealError

HOST = "127.0.0.1"
LISTEN = ("--host", HOST, "--port", "{port}")
SERVE = (sys.executable, "-m", "foveal", "serve", *LISTEN)
NO_ACCESS_LOG = "--disable-uvicorn-access-log"
NO_DRAFTS = "--speculative-config.method=none"
POLL_SECONDS = 0.01
SETTLE_SECONDS = 0.1  # For the work that follows a reply, and the timers that a pause held up.
EXIT_SECONDS = 3


class ServerFailure(FovealError):
    """The server is of no further use."""


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log: Path
    timeout: float
    ready: float = 0  # The seconds that it took to answer /health.

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Leaves the server frozen, so that its idle threads cannot spin during another's turn."""
        self.signal(signal.SIGCONT)
        time.sleep(SETTLE_SECONDS)
        try:
            yield
        finally:
            time.sleep(SETTLE_SECONDS)
            self.signal(signal.SIGSTOP)

    def connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection(HOST, self.port, self.timeout))

    @contextmanager
    def ask(self, path: str, body: Any = None, status: int | None = 200) -> Iterator[HTTPResponse]:
        """Posts the body if there is one. Any status but the one that is named is a failure."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        with self.connect() as connection:
            method = "GET" if body is None else "POST"
            connection.request(method, path, data, {"Content-Type": "application/json"})
            with connection.getresponse() as reply:
                if status not in (None, reply.status):
                    raise ServerFailure(f"{path} answered {reply.status}: {reply.read(300)!r}")
                yield reply

    def read(self, path: str, body: Any = None, status: int = 200) -> bytes:
        with self.ask(path, body, status) as reply:
            return reply.read()

    def events(self, path: str, body: Any) -> Iterator[dict[str, Any]]:
        with self.ask(path, body) as lines:
            yield from (json.loads(line[5:]) for line in lines if line.startswith(b"data: {"))

    def token_times(self, request: Request, tokens: int) -> Iterator[float]:
        events = self.events(COMPLETIONS, request.body(tokens))
        return (time.monotonic() for event in events if event["choices"])

    def metrics(self) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for family in text_string_to_metric_families(self.read("/metrics").decode()):
            for sample in family.samples:
                totals[sample.name.removeprefix("vllm:")] += sample.value
        return dict(totals)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS raises that for a zombie.
            os.killpg(self.process.pid, number)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self.timeout
        while (status := self.process.poll()) is None:
            with suppress(OSError, HTTPException, ServerFailure), self.ask("/health"):
                return
            if time.monotonic() > deadline:
                raise ServerFailure(f"the server was not ready within {self.timeout:g} s")
            time.sleep(POLL_SECONDS)
        raise ServerFailure(f"the server exited with status {status}; its log says why")

    def stop(self) -> None:
        if self.process.returncode is None:
            self.signal(signal.SIGTERM)
            self.signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(EXIT_SECONDS)
        self.signal(signal.SIGKILL)  # Workers may outlive their parent.
        self.process.wait()


@contextmanager
def started(
    command: Iterable[object],
    env: Mapping[str, str] | None = None,
    log: Path | None = None,
    timeout: float = 600,
) -> Iterator[Server]:
    """The command must listen on `{port}`. A log that is not kept is shown if the server ends."""
    with socket.create_server((HOST, 0)) as spare:
        port = spare.getsockname()[1]
    _fill_disk_cache(words := filled(command, {"{port}": port}))
    with log.open("wb") if log else tempfile.NamedTemporaryFile() as output:
        start = time.monotonic()
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **(env or {})},
                start_new_session=True,  # Its own process group, to be signalled as one.
            )
        except OSError as error:
            raise ServerFailure(f"{Path(words[0]).name}: {error.strerror}") from error
        server = Server(process, port, Path(output.name), timeout)
        try:
            server.wait_until_ready()
            server.ready = time.monotonic() - start
            yield server
        finally:
            if process.poll() is not None and not log:
                print(server.log.read_text(errors="replace")[-3000:], file=sys.stderr)
            server.stop()


def foveal_server(model: object, *flags: str) -> AbstractContextManager[Server]:
    return started([*SERVE, model, "--device=cpu", *flags])


def llama_server(source: Path, *flags: object) -> AbstractContextManager[Server]:
    return started([source / "build/bin/llama-server", *LISTEN, *flags])


def converted(source: Path, model: Path, file: Path, *flags: str) -> Path:
    """The model as a GGUF file, by the converter in llama.cpp's source tree."""
    command = [sys.executable, source / "convert_hf_to_gguf.py", model, "--outfile", file, *flags]
    subprocess.run(command, check=True, capture_output=True)
    return file


def filled(command: Iterable[object], values: Mapping[str, object]) -> list[str]:
    """Replaces the placeholders. `format` would trip over a flag that takes JSON."""
    return [re.sub(r"\{\w+\}", lambda m: str(values.get(m[0], m[0])), str(w)) for w in command]


def peak_resident(pid: int) -> int:
    """Summed over a process and those under it. Only Linux tells, and elsewhere it is 0."""
    total = 0
    with suppress(psutil.Error):
        for process in (parent := psutil.Process(pid), *parent.children(recursive=True)):
            with suppress(OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                total += 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    return total


def _fill_disk_cache(command: list[str]) -> None:
    """With the files and folders that it names, so that no engine's start waits for the disk."""
    for path in (Path(word) for word in command if os.path.exists(word)):
        for file in filter(Path.is_file, path.iterdir() if path.is_dir() else [path]):
            with file.open("rb") as contents:
                while contents.read(1 << 24):
                    pass
