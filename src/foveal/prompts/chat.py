"""From chat messages to a rendered prompt and the media that it places."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foveal import checks
from foveal.errors import InputError
from foveal.inputs import Message
from foveal.models.processor import Placeholder
from foveal.prompts.length import require_bounded
from foveal.prompts.sources import Sources, chat_source, file_sources, require_modality
from foveal.prompts.tokenizer import TekkenTokenizer, Tokenizer
from foveal.prompts.tools import with_tools_as_text

# Each type of content part, with what it holds.
PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("image_url", "input_image", "image_pil", "image", "image_embeds"), "image"),
    **dict.fromkeys(("video_url", "video"), "video"),
    **dict.fromkeys(("file", "input_file"), "pages"),
}


@dataclass(frozen=True)
class ChatOptions:
    chat_template: str | None = None
    content_format: str = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    template_kwargs: Mapping[str, Any] | None = None


def has_media(messages: object) -> bool:
    """A quick look at messages that have not been checked."""
    listed = messages if isinstance(messages, Sequence) else ()
    contents = (message.get("content") for message in listed if isinstance(message, Mapping))
    parts = (part for content in contents if isinstance(content, list | tuple) for part in content)
    return any(
        isinstance(part, Mapping) and PARTS.get(str(_kind(part))) != "text" for part in parts
    )


def _kind(part: Mapping[str, Any]) -> object:
    return part.get("type") or next((key for key in part if key != "uuid"), None)


class ChatRenderer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        placeholders: Mapping[str, Placeholder],
        variables: Mapping[str, Any],
        max_images: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._placeholders = placeholders
        self._variables = variables
        self._max_images = max_images
        self._guard = tokenizer.guard(*(t for p in placeholders.values() for t in (p.text, p.slot)))

    def render(
        self, messages: Sequence[Message], options: ChatOptions
    ) -> tuple[str | list[int], Sources]:
        """A text keeps the guard's marks, so its placeholders are those of media parts alone."""
        formats = ("auto", "string", "openai")
        checks.one_of("chat_template_content_format", options.content_format, formats)
        if not checks.items("messages", messages):
            raise InputError("a conversation needs at least one message")
        if options.continue_final_message and options.add_generation_prompt:
            raise InputError("continue_final_message needs add_generation_prompt=False")
        sources: Sources = defaultdict(list)
        conversation = []
        for number, message in enumerate(messages):
            try:
                conversation.append(self._message(message, sources))
            except InputError as error:
                raise InputError(f"message {number}: {error}") from error
        require_bounded([conversation, options.tools, options.template_kwargs])

        tokenizer = self._tokenizer
        has_template = options.chat_template or tokenizer.chat_template
        if has_template or not isinstance(tokenizer, TekkenTokenizer):
            return self._through_template(conversation, options), sources
        if options.template_kwargs or options.content_format == "string":
            raise InputError("Tekken has no chat template to take keywords or a content format")
        turns = _without_developer(conversation)
        return tokenizer.encode_chat(turns, options.tools, options.continue_final_message), sources

    def _through_template(self, conversation: Sequence[Message], options: ChatOptions) -> str:
        template = self._tokenizer.template(options.chat_template, options.tools)
        if not template.uses("developer"):
            conversation = _without_developer(conversation)
        has_calls = any(message.get("tool_calls") for message in conversation)
        if (options.tools or has_calls) and not template.uses("tools"):
            conversation = with_tools_as_text(conversation, options.tools)
        takes_strings, takes_parts = options.content_format == "string", True
        if options.content_format == "auto":
            takes_strings, takes_parts = template.takes_strings(), template.takes_parts()
        elif takes_strings:
            takes_parts = False

        def content(parts: list[dict[str, str]]) -> str | list[dict[str, str]]:
            # Pixtral's template takes parts from the user, but only a string from other roles.
            is_plain = len(parts) <= 1 and all("text" in part for part in parts)
            if not takes_parts or (is_plain and takes_strings):
                return "\n".join(map(self._as_text, parts))
            # Some of its revisions read a part's text from `content`.
            return [part | {"content": part["text"]} if "text" in part else part for part in parts]

        guarded = self._guard.protect(conversation)
        variables = {
            "add_generation_prompt": options.add_generation_prompt,
            "continue_final_message": options.continue_final_message,
            "tools": self._guard.protect(options.tools),
            **self._variables,
        }
        for name, value in checks.mapping("chat_template_kwargs", options.template_kwargs).items():
            if name == "messages":
                raise InputError("chat_template_kwargs cannot hold messages")
            is_token = name in self._tokenizer.named_tokens
            variables[name] = value if is_token else self._guard.protect(value)
        return template.render(
            [m | {"content": content(m["content"])} for m in guarded], **variables
        )

    def _as_text(self, part: Mapping[str, str]) -> str:
        return part["text"] if "text" in part else self._placeholders[part["type"]].wrapped

    def _message(self, message: object, sources: Sources) -> Message:
        """With its content as a list of parts, of the types text, image and video."""
        fields = checks.mapping("a message", message)
        checks.string("role", fields.get("role"))
        for key in ("function_call", "audio"):  # A template would drop them.
            if fields.get(key):
                raise InputError(f"{key} is not supported; a message has content and tool_calls")
        if fields.keys().isdisjoint(("content", "tool_calls", "refusal")):
            raise InputError("it has no content")
        # Clients send a reply back with null here, and templates ask only whether the key is there.
        if calls := checks.items("tool_calls", fields.pop("tool_calls", None)):
            fields["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        content = fields.get("refusal") if fields.get("content") is None else fields["content"]
        listed = [content] if isinstance(content, str) else checks.items("content", content)
        return fields | {"content": [new for part in listed for new in self._parts(part, sources)]}

    def _parts(self, part: object, sources: Sources) -> list[dict[str, str]]:
        fields = {"text": part} if isinstance(part, str) else checks.mapping("a part", part)
        checks.one_of("a content part's type", kind := _kind(fields), PARTS)
        if (modality := PARTS[str(kind)]) == "text":
            key = "refusal" if kind == "refusal" else "text"
            text = checks.string(f"a {key} part's {key}", fields.get(key))
            return [{"type": "text", "text": text}]
        if modality == "pages":
            return self._pages(fields, sources)
        require_modality(modality, self._placeholders)
        sources[modality].append(chat_source(str(kind), fields))
        return [{"type": modality}]

    def _pages(self, part: Mapping[str, Any], sources: Sources) -> list[dict[str, str]]:
        require_modality("image", self._placeholders)
        sources["image"] += (pages := file_sources(part))
        # At once, since each further file could list as many pages again.
        if (count := len(sources["image"])) > self._max_images:
            raise InputError(
                f"up to {pages[-1].origin}, the prompt has {count} image(s), "
                f"but limit_mm_per_prompt allows {self._max_images}"
            )
        return [{"type": "image"} for _ in pages]


def _without_developer(conversation: Sequence[Message]) -> list[Message]:
    """OpenAI's newer name for the system. Qwen's templates drop a role that they do not know."""
    return [{**m, "role": "system"} if m["role"] == "developer" else m for m in conversation]


def _with_parsed_arguments(call: object) -> dict[str, Any]:
    """OpenAI's messages carry arguments as JSON text, and templates expect an object."""
    fields = checks.mapping("a tool call", call)
    function = fields["function"] = checks.mapping("a tool call's function", fields.get("function"))
    if isinstance(arguments := function.get("arguments"), str):
        require_bounded(arguments)
        try:
            fields["function"] = function | {"arguments": json.loads(arguments or "{}")}
        except (ValueError, RecursionError) as error:
            raise InputError(f"a tool call's arguments are not JSON: {error}") from error
    return fields
