"""The flags that `foveal serve` has beside the engine's."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from foveal.errors import InputError
from foveal.lora_request import LoRARequest
from foveal.protocols.keep_alive import seconds_of
from foveal.protocols.options import ProtocolOptions
from foveal.utils import checks
from foveal.utils.notices import warn_once
from foveal.utils.options import option

LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")
KEEP_ALIVE = "5m"


@dataclass
class ModelOptions(ProtocolOptions):
    """Those that each of a server's models may have of its own."""

    keep_alive: str | None = option(
        None, str, "unload an idle model after so long; -1 is never (default for several: 5m)"
    )
    max_num_queued_reqs: int | None = option(
        None, int, "sequences that may wait (default: 1024, or 16384 to embed)", low=0
    )
    enable_prompt_tokens_details: bool = option(True, bool, "report cached tokens in usage")
    lora_modules: list[str] | None = option(None, list, "adapters to offer, each as NAME=PATH")

    @property
    def adapters(self) -> list[LoRARequest]:
        return [_adapter(text, id_) for id_, text in enumerate(self.lora_modules or (), start=1)]

    @property
    def idle_seconds(self) -> float:
        return cast(float, seconds_of(self.keep_alive or KEEP_ALIVE))

    def __post_init__(self) -> None:
        super().__post_init__()
        seconds_of(self.keep_alive)


@dataclass
class ServerOptions(ModelOptions):
    stored_models: bool | None = option(
        None, bool, "serve every model on this machine (default: if none is named)"
    )
    allow_downloads: bool = option(False, bool, "let a request name a model to download")
    allowed_local_model_path: Path | None = option(
        None, Path, "let a request name a model by a path inside this folder"
    )
    max_memory_bytes: int | None = option(
        None, int, "for the server with all its models (default: the machine's)", low=1
    )
    host: str = option("127.0.0.1", str, "the address to listen on; 0.0.0.0 is all")
    port: int = option(8000, int, "the port to listen on; 0 takes a free one", low=0, high=65535)
    uds: str | None = option(None, str, "a Unix socket to listen on, instead of a host and port")
    api_key: list[str] | None = option(None, list, "clients must send one (default: VLLM_API_KEY)")
    root_path: str = option("", str, "the prefix that a proxy serves it under")
    ssl_keyfile: str | None = option(None, str, "the private key, if it is in a file of its own")
    ssl_certfile: str | None = option(None, str, "the certificate's file, for HTTPS")
    ssl_ca_certs: str | None = option(None, str, "the file of CAs for clients' certificates")
    ssl_cert_reqs: int = option(0, int, "1 asks clients for one, 2 requires it", low=0, high=2)
    ssl_ciphers: str | None = option(None, str, "the ciphers of TLS 1.2, in OpenSSL's format")
    allowed_hosts: list[str] | None = option(
        None, list, "a proxy's names for it, in the header Host"
    )
    allowed_origins: list[str] | None = option(None, list, "the web pages that may call it, or *")
    allowed_methods: list[str] | None = option(None, list, "those pages' methods (default: all)")
    allowed_headers: list[str] | None = option(None, list, "those pages' headers (default: all)")
    allow_credentials: bool = option(False, bool, "let those pages send credentials")
    max_body_bytes: int = option(256 << 20, int, "the largest request", low=1)
    h11_max_incomplete_event_size: int | None = option(
        None, int, "the bytes of a request's headers", low=1
    )
    max_stored_response_bytes: int = option(
        256 << 20, int, "the memory for previous_response_id", low=0
    )
    shutdown_timeout: float | None = option(None, float, "seconds to finish requests in", low=0)
    log_format: str = option("text", str, "json has an object a line", choices=("text", "json"))
    uvicorn_log_level: str = option("info", str, "how much to log", choices=LOG_LEVELS)
    disable_uvicorn_access_log: bool = option(False, bool, "log no line for each request")
    disable_access_log_for_endpoints: str = option(
        "", str, "paths not to log, such as /health,/metrics"
    )
    enable_log_requests: bool = option(False, bool, "log each request's parameters")
    max_log_len: int = option(0, int, "with that, log this many of a prompt's characters", low=0)
    enable_request_id_headers: bool = option(False, bool, "give each reply an X-Request-Id")
    disable_fastapi_docs: bool = option(False, bool, "serve no /docs")

    @property
    def has_unnamed_models(self) -> bool:
        return bool(self.stored_models or self.allow_downloads or self.allowed_local_model_path)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (folder := self.allowed_local_model_path) and not folder.is_dir():
            raise InputError(f"allowed_local_model_path must be a folder, and {folder} is none")
        if self.api_key is None and os.environ.get("VLLM_API_KEY"):
            self.api_key = [os.environ["VLLM_API_KEY"]]
        if self.api_key is None and "VLLM_API_KEY" in os.environ:
            warn_once("%a is empty, so the server asks for no key", "VLLM_API_KEY")
        if self.api_key is not None and not (self.api_key and all(map(str.strip, self.api_key))):
            raise InputError("api_key is empty, so it would guard nothing")
        if not self.ssl_certfile and (
            self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs or self.ssl_ciphers
        ):
            raise InputError("the other ssl flags need ssl_certfile")
        is_cors = self.allowed_methods or self.allowed_headers or self.allow_credentials
        if is_cors and not self.allowed_origins:
            raise InputError("the other CORS flags need allowed_origins")


def _adapter(text: str, id_: int) -> LoRARequest:
    """vLLM also takes an object in JSON."""
    name, _, path = text.partition("=")
    try:
        given = json.loads(text) if text.startswith("{") else {"name": name, "path": path}
    except ValueError as error:
        raise InputError(f"lora_modules has {text!r}, which is not valid JSON") from error
    own = checks.mapping("lora_modules", given, ("name", "path", "base_model_name"))
    if not (own.get("name") and own.get("path")):
        raise InputError(f"lora_modules takes NAME=PATH, not {text!r}")
    return LoRARequest(own["name"], id_, own["path"], own.get("base_model_name"))
