"""Renders chat messages into a prompt, and collects the sources of their media."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, cast

from foveal.errors import InputError
from foveal.inputs import Message
from foveal.models.processor import Placeholder
from foveal.prompts.fitting import INSTRUCTIONS, Fitter, Tools, require_carried
from foveal.prompts.length import require_bounded
from foveal.prompts.messages import (
    TEXT_PARTS,
    Part,
    own_keys,
    read_message,
    text_part,
    with_every_reasoning_key,
)
from foveal.prompts.modalities import modality_of_part, require_modality
from foveal.prompts.modalities.base import Sources
from foveal.prompts.multimodal.media import LIMITS, PromptMedia
from foveal.prompts.template import ChatTemplate
from foveal.prompts.tokenizer import TekkenTokenizer, Tokenizer
from foveal.prompts.tools import with_learned_markup, with_tools_as_text
from foveal.utils import checks
from foveal.utils.notices import warn_once

STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool")
# Some models have a control token for each of these, though their templates do not name them.
OTHER_ROLES = ("function", "ipython", "observation", "model")
MAX_OTHER_ROLES = 100


@dataclass(frozen=True)
class ChatOptions:
    chat_template: str | None = None
    content_format: str = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    template_kwargs: Mapping[str, Any] | None = None
    instruction: str = ""  # It follows the system messages that open the chat.


class Contents:
    """The form can differ by role: Pixtral's template takes parts only from the user."""

    def __init__(
        self, template: ChatTemplate, content_format: str, placeholders: Mapping[str, Placeholder]
    ) -> None:
        self._source, self._format, self._placeholders = (
            template.source,
            content_format,
            placeholders,
        )
        self._takes_strings = lru_cache(template.takes_strings)
        self._takes_parts = lru_cache(template.takes_parts)
        self._takes_media = lru_cache(template.takes_media)

    def __call__(self, conversation: Sequence[Message], tools: Tools) -> list[Message]:
        """The texts are guarded already, so a marker that is added here stays a token."""
        turns = with_learned_markup(conversation, tools, self._source)
        return [{**m, "content": self._content(m["role"], m["content"])} for m in turns]

    def _content(self, role: str, parts: Sequence[Part]) -> str | list[Part]:
        if self._format == "string":
            return self._as_text(parts)
        has_keys = any(map(own_keys, parts))
        if self._format == "auto":
            if has_keys and not self._takes_strings(role):
                return [*map(_with_content, parts)]  # It may take no part without those keys.
            is_plain = len(parts) <= 1 and all("text" in part for part in parts) and not has_keys
            if self._takes_strings(role) and (is_plain or not self._takes_parts(role)):
                return self._as_text(parts)
            # A transcriber's template writes a user's media, and no text in any form.
            media = (part["type"] for part in parts if "text" not in part)
            if not (self._takes_parts(role) or any(self._takes_media(role, m) for m in media)):
                text = self._as_text(parts)
                return [_with_content(text_part(text))] if self._takes_parts("user") else text
        return [
            _with_content(part)
            if "text" in part or self._takes_media(role, part["type"])
            else _with_content(text_part(self._as_text([part])))
            for part in parts
        ]

    def _as_text(self, parts: Sequence[Part]) -> str:
        return "\n".join(
            part["text"] if "text" in part else self._placeholders[part["type"]].wrapped
            for part in parts
        )


class ChatRenderer:
    def __init__(
        self, tokenizer: Tokenizer, media: PromptMedia | None = None, why_no_images: str = ""
    ) -> None:
        self._tokenizer = tokenizer
        self._why_no_images = why_no_images
        self._placeholders = placeholders = media.processor.placeholders if media else {}
        self._variables = media.processor.template_variables if media else {}
        self._limits = media.limits if media else {}
        self._guard = tokenizer.guard(*(t for p in placeholders.values() for t in (p.text, p.slot)))
        self._learn = lru_cache(maxsize=8)(self._probed)

    def render(
        self, messages: Sequence[Message], options: ChatOptions
    ) -> tuple[str | list[int], Sources]:
        """Returns the prompt and its media. Text keeps the guard's marks on typed placeholders."""
        formats = ("auto", "string", "openai")
        checks.one_of("chat_template_content_format", options.content_format, formats)
        if not checks.items("messages", messages):
            raise InputError("a conversation needs at least one message")
        if options.continue_final_message and options.add_generation_prompt:
            raise InputError("continue_final_message needs add_generation_prompt=False")
        sources: Sources = defaultdict(list)
        conversation = []
        for number, message in enumerate(messages):
            with checks.naming(f"message {number}"):
                conversation.append(self._message(message, sources))
        require_bounded([conversation, options.tools, options.template_kwargs])

        tokenizer = self._tokenizer
        # The chat's own system message replaces the model's.
        own = [*takewhile(lambda message: message["role"] in INSTRUCTIONS, conversation)]
        opening = [m for m in tokenizer.opening if not (own and m["role"] in INSTRUCTIONS)]
        conversation[len(own) : len(own)] = [self._message(m, sources) for m in opening]
        for key in ("prefix", "partial"):  # Other servers' ways to continue the last message.
            if conversation[-1].get(key) and options.add_generation_prompt:
                raise InputError(f"{key} is not supported; use continue_final_message")
        if options.instruction:
            ends = (at for at, m in enumerate(conversation) if m["role"] not in INSTRUCTIONS)
            added = {"role": "system", "content": [text_part(options.instruction)]}
            conversation.insert(next(ends, len(conversation)), added)
        has_template = options.chat_template or tokenizer.chat_template
        if has_template or not isinstance(tokenizer, TekkenTokenizer):
            return self._through_template(conversation, options), sources
        if options.template_kwargs or options.content_format == "string":
            raise InputError("Tekken has no chat template to take keywords or a content format")
        turns = self._tekken_fitter.fit(_without_developer(_with_keys_read(conversation, "")))
        return tokenizer.encode_chat(turns, options.tools, options.continue_final_message), sources

    @cached_property
    def _tekken_fitter(self) -> Fitter:
        tekken = cast(TekkenTokenizer, self._tokenizer)
        return Fitter(lambda turns, _: tekken.decode(tekken.encode_chat(turns)), has_tools=False)

    def _probed(self, source: str, content_format: str, has_tools: bool) -> tuple[Contents, Fitter]:
        template = ChatTemplate(source, self._tokenizer.named_tokens)
        contents = Contents(template, content_format, self._placeholders)

        def render(turns: Sequence[Message], tools: Tools) -> str:
            return template.render(contents(turns, tools), True, tools=tools, **self._variables)

        return contents, Fitter(render, has_tools)

    def _through_template(self, conversation: Sequence[Message], options: ChatOptions) -> str:
        template = self._tokenizer.template(options.chat_template, options.tools)
        has_tools = bool(options.tools) and template.uses("tools")
        contents, fitter = self._learn(template.source, options.content_format, has_tools)
        if not template.uses("developer"):
            conversation = _without_developer(conversation)
        roles = {message["role"] for message in conversation}.difference(STANDARD_ROLES)
        if len(roles) > MAX_OTHER_ROLES:
            raise InputError(f"a chat may have {MAX_OTHER_ROLES} roles beside the standard ones")
        for role in sorted(roles):
            self._require_place(role, template)
        calls = [call for message in conversation for call in message.get("tool_calls", ())]
        has_bare_arguments = any(isinstance(call["function"]["arguments"], str) for call in calls)
        if not template.uses("tools") and (options.tools or calls):
            conversation = with_tools_as_text(conversation, options.tools)
        elif has_bare_arguments and not template.takes_arguments_as_text():
            conversation = [*map(_with_arguments_as_objects, conversation)]
        conversation = _with_keys_read(conversation, template.source)
        conversation = fitter.fit([*map(with_every_reasoning_key, conversation)])

        variables: dict[str, Any] = {
            "add_generation_prompt": options.add_generation_prompt,
            "continue_final_message": options.continue_final_message,
            "tools": self._guard.protect(fitter.fit_tools(options.tools)),
            **self._variables,
        }
        for name, value in checks.mapping("chat_template_kwargs", options.template_kwargs).items():
            if name == "messages":
                raise InputError("chat_template_kwargs cannot hold messages")
            is_token = name in self._tokenizer.named_tokens
            variables[name] = value if is_token else self._guard.protect(value)

        def render(turns: Sequence[Message], tools: Tools) -> str:
            own: dict[str, Any] = variables | {"tools": tools}
            return template.render(contents(turns, tools), **own)

        text = render(self._guard.protect(conversation), variables["tools"])
        require_carried(
            conversation, variables["tools"] if template.uses("tools") else None, render
        )
        return text

    def _require_place(self, role: str, template: ChatTemplate) -> None:
        """Refuses a role that the template would drop, or would turn into a control token."""
        if not (shown := template.with_role(role)):
            raise InputError(f"the chat template has no place for the role {role!r}")
        if role not in OTHER_ROLES and not any(template.uses(q + role + q) for q in "'\""):
            usual = template.with_role("narrator") or template.with_role("user") or ""
            if self._guard.tokens_in(shown) - self._guard.tokens_in(usual):
                raise InputError(f"the chat template would make a control token of {role!r}")

    def _message(self, message: object, sources: Sources) -> Message:
        """Returns the message with a list of plain parts, and fills `sources`."""
        fields = read_message(message)
        parts = [new for part in fields["content"] for new in self._parts(part, sources)]
        return fields | {"content": parts}

    def _parts(self, part: Mapping[str, Any], sources: Sources) -> list[Part]:
        if not (modality := modality_of_part(part["type"])):
            key = TEXT_PARTS[part["type"]]
            text = checks.string(f"a {key} part's {key}", part.get(key))
            return [text_part(text) | own_keys(part)]
        require_modality(name := modality.name, self._placeholders, self._why_no_images)
        sources[name] += (added := modality.from_part(part))
        # The limit is checked after each file, since every further one could add as many pages.
        if (count := len(sources[name])) > self._limits[name] and added and added[-1].origin:
            raise InputError(
                f"up to {added[-1].origin}, the prompt has {count} {name}(s), "
                f"but {LIMITS} allows {self._limits[name]}"
            )
        return [{"type": name} | own_keys(part) for _ in added]


def _with_keys_read(conversation: Sequence[Message], template: str) -> list[Message]:
    """Keeps those of a part's own keys that the template's source names."""

    def read(part: Part) -> Part:
        kept = dict(part)
        for key in own_keys(part):
            if key == "content" or not re.search(rf"\b{re.escape(str(key))}\b", template):
                warn_once("a message's part has the unknown field %a, which is ignored", str(key))
                del kept[key]
        return kept

    return [{**message, "content": [*map(read, message["content"])]} for message in conversation]


def _without_developer(conversation: Sequence[Message]) -> list[Message]:
    """Renames OpenAI's `developer` role to `system`. Qwen's templates drop unknown roles."""
    return [{**m, "role": "system"} if m["role"] == "developer" else m for m in conversation]


def _with_arguments_as_objects(message: Message) -> Message:
    """Wraps tool arguments that are bare text in an object, for templates that need one."""

    def wrapped(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(text := call["function"]["arguments"], str):
            return call
        return {**call, "function": call["function"] | {"arguments": {"arguments": text}}}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": [*map(wrapped, calls)]} if calls else message


def _with_content(part: Part) -> Part:
    """Some revisions of Pixtral's template read a part's text from `content`."""
    return part | {"content": part["text"]} if "text" in part else part
