"""/v1/messages and /v1/messages/count_tokens"""

import re
import uuid
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from foveal.protocols.blocks import Block, Blocks, Events
from foveal.protocols.errors import APIError
from foveal.protocols.messages.body import CountBody
from foveal.protocols.served import ServedModel

OVERFLOW = re.compile(r"maximum context length is (\d+) tokens\. \D*(\d+) tokens")
# The type of a block's deltas, and the key of their text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(Blocks):
    def __init__(self, served: ServedModel, asked: CountBody, request_id: str | None) -> None:
        thinks = served.client.builder.rules.grammars.thinking is not None
        super().__init__(served, asked.for_chat(thinks))
        self.id = f"msg_{request_id or uuid.uuid4().hex}"
        self.only_reads = asked.max_tokens == 0  # That fills the prefix cache.

    def blamed(self, error: Exception) -> Exception:
        """Claude Code shortens its conversation when it reads Anthropic's words for an overflow."""
        if found := OVERFLOW.search(str(error)):
            return APIError(f"prompt is too long: {found[2]} tokens > {found[1]} maximum. {error}")
        return super().blamed(error)

    def keep_alive(self) -> Events:
        yield {"type": "ping"}

    def started(self) -> Events:
        yield {"type": "message_start", "message": self._outline()}

    def opened(self, block: Block) -> Events:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grew(self, block: Block, text: str, logprobs: list[Any]) -> Events:
        kind, key = DELTAS[block.kind]
        yield _delta(block, {"type": kind, key: text})

    def closed(self, block: Block) -> Events:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": self.id})
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Events:
        yield {"type": "message_delta", "delta": self._reasons(), "usage": self._counts()}
        yield {"type": "message_stop"}

    def failure(self, error: APIError) -> dict[str, Any]:
        return error.anthropic_body

    def whole(self) -> dict[str, Any]:
        return self._outline() | {"content": [*map(self._content, self.blocks)], **self._reasons()}

    def _outline(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._counts(),
            **self.media,
        }

    def _content(self, block: Block) -> dict[str, Any]:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":  # Clients drop a thought with no signature. None is checked.
            return {"type": "thinking", "thinking": block.text, "signature": self.id}
        return {
            "type": "tool_use",
            "id": block.call_id,
            "name": block.name,
            "input": _input(block.text),
        }

    def _reasons(self) -> dict[str, Any]:
        stop = self.end["stop_reason"]
        if isinstance(stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        reason = "tool_use" if any(block.kind == "call" for block in self.blocks) else "end_turn"
        if self.end["finish_reason"] in ("length", "repetition"):
            usage, context = self.usage(), self._served.client.builder.rules.max_length
            was_asked = usage["completion_tokens"] == self.params.max_tokens
            is_full = usage["total_tokens"] >= context and not was_asked
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": None}

    def _counts(self) -> dict[str, int]:
        """In this protocol, the input's count leaves out what was cached."""
        usage = self.usage()
        cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage["completion_tokens"],
        }


def _delta(block: Block, delta: dict[str, Any]) -> dict[str, Any]:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _input(arguments: str) -> dict[str, Any]:
    """Of arguments that were cut off, the whole values remain, as they do in a client's stream."""
    with suppress(ValueError):
        value = from_json(arguments or "{}", allow_partial=True, allow_inf_nan=False)
        if isinstance(value, dict):
            return value
    return {"arguments": arguments}
