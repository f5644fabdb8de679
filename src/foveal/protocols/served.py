"""The served model, as the endpoints see it."""

from collections.abc import Sequence
from copy import copy
from typing import Self

from foveal.hub import names
from foveal.lora_request import LoRARequest
from foveal.parsers.calls import call_format
from foveal.protocols.errors import APIError
from foveal.protocols.options import ProtocolOptions
from foveal.protocols.responses.store import ResponseStore
from foveal.serving.client import EngineClient


class ServedModel:
    owner = ""  # Which API key asks. Each has its own caches and stored responses.
    lora: LoRARequest | None = None  # The adapter that the request named as its model.
    load_seconds = 0.0  # For which the request waited while the model loaded.

    def __init__(
        self,
        client: EngineClient,
        options: ProtocolOptions,
        shows_cache: bool = True,
        responses: ResponseStore | None = None,
    ) -> None:
        """A server's stored responses outlive the model's stay in memory."""
        self.shows_cache = shows_cache  # Whether `usage` reports cached tokens.
        self.responses = responses or ResponseStore(0)
        self.client = client
        self.options = options
        self.names = options.served_model_name or [client.model]
        self.calls = call_format(client.prompts.tokenizer, options.tool_call_parser)
        if options.truncate_prompt_tokens is not None:
            client.require_cut(options.truncate_prompt_tokens)

    def for_request(
        self, owner: str, lora: LoRARequest | None = None, load_seconds: float = 0
    ) -> Self:
        own = copy(self)
        own.owner, own.lora, own.load_seconds = owner, lora, load_seconds
        return own

    def own_salt(self, cache_salt: str) -> str:
        """An owner's name has no colon, so no salt can pass for another owner's."""
        return f"{self.owner}:{cache_salt}" if self.owner else cache_salt

    def require_model(self, name: str | None) -> None:
        if name and not names.match(name, self.names):
            raise no_such_model(name, self.names[:1])


def no_such_model(name: str, known: Sequence[str]) -> APIError:
    listed = (
        f"this server has {known[0]!r}" if len(known) == 1 else "/v1/models lists those that do"
    )
    hint = names.did_you_mean(name, known) if known[1:] else ""
    return APIError(f"the model {name[:200]!r} does not exist; {listed}{hint}", "model", 404)
