"""Gives each message's content the form that the template takes: a string, or a list of parts."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from foveal.inputs import Message
from foveal.models.processor import Placeholder
from foveal.prompts.messages import Part, own_keys, text_part
from foveal.prompts.template import ChatTemplate


class Contents:
    """The form can differ by role: Pixtral's template takes parts only from the user."""

    def __init__(
        self, template: ChatTemplate, content_format: str, placeholders: Mapping[str, Placeholder]
    ) -> None:
        self._format, self._placeholders = content_format, placeholders
        self._takes_strings = lru_cache(template.takes_strings)
        self._takes_parts = lru_cache(template.takes_parts)
        self._takes_media = lru_cache(template.takes_media)

    def __call__(self, conversation: Sequence[Message]) -> list[Message]:
        return [{**m, "content": self._content(m["role"], m["content"])} for m in conversation]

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
            if not self._takes_parts(role):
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


def _with_content(part: Part) -> Part:
    """Some revisions of Pixtral's template read a part's text from `content`."""
    return part | {"content": part["text"]} if "text" in part else part
