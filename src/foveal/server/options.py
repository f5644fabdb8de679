"""The flags that `foveal serve` has beside the engine's."""

import os
from dataclasses import dataclass
from typing import Any

from foveal.errors import InputError
from foveal.options import check_kinds, option
from foveal.utils import checks
from foveal.utils.notices import warn_once

LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


@dataclass
class ServerOptions:
    host: str = option("127.0.0.1", str, "the address to listen on; 0.0.0.0 is all")
    port: int = option(8000, int, "the port to listen on; 0 takes a free one")
    served_model_name: list[str] | None = option(
        None, list, "its names in requests (default: MODEL)"
    )
    api_key: list[str] | None = option(None, list, "clients must send one (default: VLLM_API_KEY)")
    root_path: str = option("", str, "the prefix that a proxy serves it under")
    ssl_keyfile: str | None = option(
        None, str, "the private key, if the certificate's file lacks it"
    )
    ssl_certfile: str | None = option(None, str, "the certificate's file, for HTTPS")
    ssl_ca_certs: str | None = option(None, str, "the file of CAs for clients' certificates")
    ssl_cert_reqs: int = option(0, int, "clients' certificates: 1 is optional, 2 is required")
    allowed_origins: list[str] | None = option(None, list, "the web pages that may call it, or *")
    allowed_methods: list[str] | None = option(None, list, "those pages' methods (default: all)")
    allowed_headers: list[str] | None = option(None, list, "those pages' headers (default: all)")
    allow_credentials: bool = option(False, bool, "let those pages send credentials")
    max_num_queued_reqs: int = option(1024, int, "the sequences that may wait; more get 429")
    max_body_bytes: int = option(256 << 20, int, "the largest request")
    shutdown_timeout: float | None = option(None, float, "the most seconds to finish requests in")
    uvicorn_log_level: str = option("info", str, ", ".join(LOG_LEVELS))
    disable_uvicorn_access_log: bool = option(False, bool, "log no line for each request")
    enable_log_requests: bool = option(False, bool, "log each request's parameters")
    enable_prompt_tokens_details: bool = option(True, bool, "report cached tokens in usage")
    chat_template_content_format: str = option("auto", str, "auto, string or openai (parts)")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, dict, "variables for every chat's template"
    )
    trust_request_chat_template: bool = option(False, bool, "let a request bring a template")
    trust_request_mm_kwargs: bool = option(False, bool, "let a request ask for larger images")
    enable_auto_tool_choice: bool = option(True, bool, "let the model choose to call a tool")
    tool_call_parser: str | None = option(None, str, "hermes or mistral (default: the model's)")

    def __post_init__(self) -> None:
        check_kinds(self)
        checks.integer("port", self.port, 0, 65535)
        checks.integer("ssl_cert_reqs", self.ssl_cert_reqs, 0, 2)
        checks.integer("max_num_queued_reqs", self.max_num_queued_reqs, low=0)
        checks.integer("max_body_bytes", self.max_body_bytes, low=1)
        if self.shutdown_timeout is not None:
            checks.number("shutdown_timeout", self.shutdown_timeout, low=0)
        checks.one_of("uvicorn_log_level", self.uvicorn_log_level, LOG_LEVELS)
        formats = ("auto", "string", "openai")
        checks.one_of("chat_template_content_format", self.chat_template_content_format, formats)
        checks.one_of("tool_call_parser", self.tool_call_parser, (None, "hermes", "mistral"))
        if self.api_key is None and os.environ.get("VLLM_API_KEY"):
            self.api_key = [os.environ["VLLM_API_KEY"]]
        if self.api_key is None and "VLLM_API_KEY" in os.environ:
            warn_once("%a is empty, so the server asks for no key", "VLLM_API_KEY")
        if self.api_key is not None and not (self.api_key and all(map(str.strip, self.api_key))):
            raise InputError("api_key is empty, so it would guard nothing")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise InputError("the other ssl flags need ssl_certfile")
        is_cors = self.allowed_methods or self.allowed_headers or self.allow_credentials
        if is_cors and not self.allowed_origins:
            raise InputError("the other CORS flags need allowed_origins")
