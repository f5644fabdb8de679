"""Renders chat messages into a prompt, and collects the sources of their media."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foveal.errors import InputError
from foveal.inputs import Message
from foveal.models.processor import Placeholder
from foveal.prompts.length import require_bounded
from foveal.prompts.messages import PARTS, read_message, with_every_reasoning_key
from foveal.prompts.multimodal.sources import Sources, chat_source, file_sources, require_modality
from foveal.prompts.template import ChatTemplate
from foveal.prompts.tokenizer import TekkenTokenizer, Tokenizer
from foveal.prompts.tools import one_call_a_turn, with_tools_as_text
from foveal.utils import checks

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


class ChatRenderer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        placeholders: Mapping[str, Placeholder],
        variables: Mapping[str, Any],
        max_images: int,
        why_no_images: str = "",
    ) -> None:
        self._tokenizer = tokenizer
        self._why_no_images = why_no_images
        self._placeholders = placeholders
        self._variables = variables
        self._max_images = max_images
        self._guard = tokenizer.guard(*(t for p in placeholders.values() for t in (p.text, p.slot)))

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
            try:
                conversation.append(self._message(message, sources))
            except InputError as error:
                raise InputError(f"message {number}: {error}") from error
        require_bounded([conversation, options.tools, options.template_kwargs])

        tokenizer = self._tokenizer
        for key in ("prefix", "partial"):  # Other servers' ways to continue the last message.
            if conversation[-1].get(key) and options.add_generation_prompt:
                raise InputError(f"{key} is not supported; use continue_final_message")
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
        roles = {message["role"] for message in conversation}.difference(STANDARD_ROLES)
        if len(roles) > MAX_OTHER_ROLES:
            raise InputError(f"a chat may have {MAX_OTHER_ROLES} roles beside the standard ones")
        for role in sorted(roles):
            self._require_place(role, template)
        calls = [call for message in conversation for call in message.get("tool_calls", ())]
        has_bare_arguments = any(isinstance(call["function"]["arguments"], str) for call in calls)
        has_results = any(message["role"] == "tool" for message in conversation)
        if not template.uses("tools") and (
            options.tools or calls or (has_results and not template.with_role("tool"))
        ):
            conversation = with_tools_as_text(conversation, options.tools)
        elif has_bare_arguments and not template.takes_arguments_as_text():
            conversation = [*map(_with_arguments_as_objects, conversation)]
        conversation = [*map(with_every_reasoning_key, conversation)]
        if calls and template.uses("<|call|>"):
            conversation = one_call_a_turn(conversation)
        takes_parts = options.content_format == "openai"
        takes_strings = not takes_parts
        if options.content_format == "auto":
            takes_strings, takes_parts = template.takes_strings(), template.takes_parts()

        def content(parts: list[dict[str, str]]) -> str | list[dict[str, str]]:
            # Pixtral's template takes parts from the user, but only a string from other roles.
            is_plain = len(parts) <= 1 and all("text" in part for part in parts)
            if not takes_parts or (is_plain and takes_strings):
                return "\n".join(map(self._as_text, parts))
            # SmolVLM2's template has no place for a video.
            shown = ("text", "image", *["video"] * template.uses("video"))
            parts = [
                p if p["type"] in shown else {"type": "text", "text": self._as_text(p)}
                for p in parts
            ]
            # Some revisions of Pixtral's template read a part's text from `content`.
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

    def _require_place(self, role: str, template: ChatTemplate) -> None:
        """Refuses a role that the template would drop, or would turn into a control token."""
        if not (shown := template.with_role(role)):
            raise InputError(f"the chat template has no place for the role {role!r}")
        if role not in OTHER_ROLES and not any(template.uses(q + role + q) for q in "'\""):
            usual = template.with_role("narrator") or template.with_role("user") or ""
            if self._guard.tokens_in(shown) - self._guard.tokens_in(usual):
                raise InputError(f"the chat template would make a control token of {role!r}")

    def _message(self, message: object, sources: Sources) -> Message:
        """Returns the message with a list of text, image and video parts, and fills `sources`."""
        fields = read_message(message)
        parts = [new for part in fields["content"] for new in self._parts(part, sources)]
        return fields | {"content": parts}

    def _parts(self, part: Mapping[str, Any], sources: Sources) -> list[dict[str, str]]:
        if (modality := PARTS[kind := part["type"]]) == "text":
            key = "refusal" if kind == "refusal" else "text"
            return [{"type": "text", "text": checks.string(f"a {key} part's {key}", part.get(key))}]
        if modality == "pages":
            return self._pages(part, sources)
        require_modality(modality, self._placeholders, self._why_no_images)
        sources[modality].append(chat_source(kind, part))
        return [{"type": modality}]

    def _pages(self, part: Mapping[str, Any], sources: Sources) -> list[dict[str, str]]:
        require_modality("image", self._placeholders, self._why_no_images)
        sources["image"] += (pages := file_sources(part))
        # The limit is checked after each file, since every further one could add as many pages.
        if (count := len(sources["image"])) > self._max_images:
            raise InputError(
                f"up to {pages[-1].origin}, the prompt has {count} image(s), "
                f"but limit_mm_per_prompt allows {self._max_images}"
            )
        return [{"type": "image"} for _ in pages]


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
