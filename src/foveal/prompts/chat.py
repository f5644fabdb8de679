"""From chat messages to a rendered prompt and the images that it places."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foveal import checks
from foveal.errors import InputError
from foveal.inputs import Message
from foveal.prompts.guard import Guard
from foveal.prompts.sources import Source, chat_source
from foveal.prompts.tokenizer import Tokenizer

TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image_url", "input_image", "image_pil", "image", "image_embeds")


@dataclass(frozen=True)
class ChatOptions:
    chat_template: str | None = None
    content_format: str = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    template_kwargs: Mapping[str, Any] | None = None


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, placeholder: str) -> None:
        self._tokenizer = tokenizer
        self._placeholder = placeholder
        self._guard: Guard = tokenizer.guard(placeholder)

    def render(self, messages: Sequence[Message], options: ChatOptions) -> tuple[str, list[Source]]:
        """The text keeps the guard's marks, so its placeholders are those of image parts alone."""
        template = self._tokenizer.template(options.chat_template)
        content_format = options.content_format
        checks.one_of("chat_template_content_format", content_format, ("auto", "string", "openai"))
        as_parts = (
            template.takes_parts() if content_format == "auto" else content_format == "openai"
        )
        if options.tools and not template.uses("tools"):
            raise InputError(
                "tools were given, but this model's chat template has no place for any"
            )
        if not checks.items("messages", messages):
            raise InputError("a conversation needs at least one message")

        images: list[Source] = []
        conversation = []
        for number, message in enumerate(messages):
            try:
                conversation.append(self._message(message, as_parts, images))
            except InputError as error:
                raise InputError(f"message {number}: {error}") from error
        variables = {
            "add_generation_prompt": options.add_generation_prompt,
            "continue_final_message": options.continue_final_message,
            "tools": self._guard.protect(options.tools),
        } | checks.mapping("chat_template_kwargs", options.template_kwargs)
        return template.render(conversation, **variables), images

    def _message(self, message: object, as_parts: bool, images: list[Source]) -> Message:
        fields = checks.mapping("a message", message)
        checks.string("role", fields.get("role"))
        if "content" not in fields and "tool_calls" not in fields:
            raise InputError("it has no content")
        content = fields.pop("content", None)
        if "tool_calls" in fields:
            calls = checks.items("tool_calls", fields["tool_calls"])
            fields["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        listed = [content] if isinstance(content, str) else checks.items("content", content)
        parts = [self._part(part, images) for part in listed]
        joined = "\n".join(part.get("text", self._placeholder) for part in parts)
        return {**self._guard.protect(fields), "content": parts if as_parts else joined}

    def _part(self, part: object, images: list[Source]) -> dict[str, str]:
        fields = {"text": part} if isinstance(part, str) else checks.mapping("a part", part)
        kind = fields.get("type") or next((key for key in fields if key != "uuid"), None)
        checks.one_of("a content part's type", kind, TEXT_PARTS + IMAGE_PARTS)
        if kind in TEXT_PARTS:
            text = checks.string("a text part's text", fields.get("text"))
            return {"type": "text", "text": self._guard.protect(text)}
        images.append(chat_source(str(kind), fields))
        return {"type": "image"}


def _with_parsed_arguments(call: object) -> dict[str, Any]:
    """OpenAI's messages carry arguments as JSON text, and templates expect an object."""
    fields = checks.mapping("a tool call", call)
    function = checks.mapping("a tool call's function", fields.get("function"))
    if isinstance(arguments := function.get("arguments"), str):
        try:
            fields["function"] = function | {"arguments": json.loads(arguments or "{}")}
        except ValueError as error:
            raise InputError(f"a tool call's arguments are not JSON: {error}") from error
    return fields
