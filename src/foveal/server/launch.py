"""From options to a server that listens, and drains when it is told to stop."""

import contextlib
import errno
import gc
import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from foveal.errors import EngineError, InputError
from foveal.options import EngineOptions
from foveal.server.options import ServerOptions
from foveal.serving.client import EngineClient
from foveal.utils.system import allow_many_files
from foveal.worker.model_spec import ModelSpec

logger = logging.getLogger("foveal")

# How long a thread that is busy in Python can keep the engine's thread from its next kernel.
SWITCH_SECONDS = 0.001
QUEUED_SEQUENCES = 1024
QUEUED_TEXTS = 16384  # OpenAI's clients send up to 2,048 in a request.
KEEP_ALIVE_SECONDS = 75  # Longer than clients' pools, or a request could meet a closing socket.
# uvicorn warns of every offer to change the protocol, which a server is free to ignore.
UPGRADE = re.compile("Unsupported upgrade|No supported WebSocket")


def serve(engine: EngineOptions, flags: ServerOptions) -> None:
    level = {"trace": "debug"}.get(flags.uvicorn_log_level, flags.uvicorn_log_level).upper()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("uvicorn.access").setLevel(level)
    logging.getLogger("uvicorn.error").setLevel("WARNING" if level == "INFO" else level)
    logging.getLogger("uvicorn.error").addFilter(lambda record: not UPGRADE.match(str(record.msg)))
    logger.setLevel("INFO")
    logging.getLogger("uvicorn.access").addFilter(partial(_is_logged, flags))

    engine = replace(engine, enable_lora=True) if flags.adapters else engine
    # A taken port or a bad certificate is reported before the model loads.
    with _bind_path(flags.uds) if flags.uds else _bind(flags.host, flags.port) as listener:
        _check_certificates(flags)
        with ThreadPoolExecutor(1) as aside:  # FastAPI is imported while the weights load.
            aside.submit(__import__, "foveal.server.app")
            client = EngineClient(ModelSpec.resolve(engine))
        usual = QUEUED_TEXTS if client.builder.pooling else QUEUED_SEQUENCES
        client.limit_queue(
            usual if flags.max_num_queued_reqs is None else flags.max_num_queued_reqs
        )
        try:
            _listen(listener, client, flags)
        finally:
            client.stop()
    if client.is_working:  # Python would wait for a download or a video that nobody wants now.
        logging.shutdown()
        os._exit(0)


def _listen(listener: socket.socket, client: EngineClient, flags: ServerOptions) -> None:
    import uvicorn

    from foveal.protocols.served import ServedModel
    from foveal.server.app import make_app
    from foveal.server.http_server import HttpServer

    served = ServedModel(
        client, flags, flags.enable_prompt_tokens_details, flags.max_stored_response_bytes
    )
    for lora in flags.adapters:
        client.builder.adapters.find(lora)
        served.offer(lora)
    is_on_loopback = not flags.uds and ip_address(listener.getsockname()[0]).is_loopback
    config = uvicorn.Config(
        make_app(served, flags, is_on_loopback),
        lifespan="off",
        # httptools loses the body of a request that offers an upgrade, as Java's client does.
        http="h11",
        ws="none",
        h11_max_incomplete_event_size=flags.h11_max_incomplete_event_size,
        log_config=None,
        access_log=not flags.disable_uvicorn_access_log,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=flags.shutdown_timeout,  # type: ignore[arg-type]
        **_tls(flags),
    )
    server = HttpServer(config, client)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)  # uvicorn does the same, but only once it runs.
    allow_many_files()
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # Otherwise a collection would walk all of start-up's objects mid-stream.

    scheme = "https" if config.is_ssl else "http"
    if flags.uds:
        address = f"unix:{flags.uds}"
    else:
        host, port = listener.getsockname()[:2]
        with _reporting(host, port):  # On Linux, two servers that start together can bind one port.
            listener.listen(config.backlog)
        address = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
    logger.info("serving %s at %s", served.names[0], address)
    server.run([listener])
    if death := client.replicas.death:  # Its supervisor should start another.
        raise EngineError(death)


def _is_logged(flags: ServerOptions, record: logging.LogRecord) -> bool:
    """The third argument of uvicorn's line is the path, with its query."""
    path = str(record.args[2] if isinstance(record.args, tuple) else "").partition("?")[0]
    quiet = map(str.strip, flags.disable_access_log_for_endpoints.split(","))
    return path.removeprefix(flags.root_path.rstrip("/")) not in quiet


@contextlib.contextmanager
def _bind_path(path: str) -> Iterator[socket.socket]:
    """It listens at once, so that another server can tell this socket from a dead one's."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            with socket.socket(socket.AF_UNIX) as probe:
                if Path(path).is_socket() and probe.connect_ex(path) == errno.ECONNREFUSED:
                    os.unlink(path)
            listener.bind(path)
            listener.listen()
        except OSError as error:
            problem = f"cannot listen on {path}: {error.strerror or error}"
            raise InputError(f"{problem}. Choose another --uds") from error
        try:
            yield listener
        finally:
            Path(path).unlink(missing_ok=True)


def _bind(host: str, port: int) -> socket.socket:
    with _reporting(host, port), contextlib.ExitStack() as on_failure:
        family, *_, address = min(socket.getaddrinfo(host or "0.0.0.0", port))
        # Only with this protocol does asyncio turn Nagle's delay off.
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        on_failure.enter_context(listener)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        on_failure.pop_all()
    return listener


@contextlib.contextmanager
def _reporting(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        is_port = getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
        raise InputError(
            f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}. "
            f"Choose another {'--port' if is_port else '--host'}"
        ) from error


def _tls(flags: ServerOptions) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(flags).items()
        if name.startswith("ssl_") and value is not None
    }


def _check_certificates(flags: ServerOptions) -> None:
    if flags.ssl_certfile:
        import ssl

        try:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=flags.ssl_ca_certs)
            context.load_cert_chain(flags.ssl_certfile, flags.ssl_keyfile)
            if flags.ssl_ciphers:
                context.set_ciphers(flags.ssl_ciphers)
        except OSError as error:
            files = ", ".join(value for value in _tls(flags).values() if isinstance(value, str))
            raise InputError(f"the TLS files ({files}) cannot be used: {error}") from error
