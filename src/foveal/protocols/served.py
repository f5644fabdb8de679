"""The served model, as the endpoints see it."""

from copy import copy
from typing import Self

from foveal.errors import InputError
from foveal.lora_request import LoRARequest
from foveal.parsers.calls import call_format
from foveal.protocols.errors import APIError
from foveal.protocols.options import ProtocolOptions
from foveal.protocols.responses.store import ResponseStore
from foveal.serving.client import EngineClient


class ServedModel:
    owner = ""  # Which API key asks. Each has its own caches and stored responses.

    def __init__(
        self,
        client: EngineClient,
        options: ProtocolOptions,
        shows_cache: bool = True,
        store_bytes: int = 0,
    ) -> None:
        self.shows_cache = shows_cache  # Whether `usage` reports cached tokens.
        self.responses = ResponseStore(store_bytes)
        self.client = client
        self.options = options
        self.names = options.served_model_name or [client.model]
        self.adapters: dict[str, LoRARequest] = {}
        self.calls = call_format(client.prompts.tokenizer, options.tool_call_parser)
        if options.truncate_prompt_tokens is not None:
            client.require_cut(options.truncate_prompt_tokens)

    def for_owner(self, owner: str) -> Self:
        own = copy(self)
        own.owner = owner
        return own

    def own_salt(self, cache_salt: str) -> str:
        """An owner's name has no colon, so no salt can pass for another owner's."""
        return f"{self.owner}:{cache_salt}" if self.owner else cache_salt

    def offer(self, lora: LoRARequest, may_replace: bool = False) -> None:
        """Lets requests name an adapter, which the caller has checked, as their model."""
        name = lora.lora_name
        if not name or name in self.names or (name in self.adapters and not may_replace):
            raise InputError(
                f"the name {name[:200]!r} is empty or taken, so an adapter cannot have it"
            )
        self.adapters[name] = lora

    def require_model(self, name: str | None) -> None:
        if name and name not in self.names and name not in self.adapters:
            problem = f"the model {name[:200]!r} does not exist; this server has {self.names[0]!r}"
            raise APIError(problem, "model", 404)
