"""Normalizes a chat message from any client into the one form that templates are given."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from foveal.errors import InputError
from foveal.media.kinds import is_audio
from foveal.media.urls import decode_base64
from foveal.prompts.length import require_bounded
from foveal.prompts.modalities import MODALITIES, modality_of_part
from foveal.utils import checks
from foveal.utils.json_text import without_half_pairs

# Each type of part that holds text, with the key of that text.
TEXT_PARTS = {**dict.fromkeys(("text", "input_text", "output_text"), "text"), "refusal": "refusal"}
# Clients and templates each use one of these names for an earlier turn's thought.
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
# Other servers read these keys of a message. A template would drop them, so they are refused.
REFUSED_IN_MESSAGES = (
    *("function_call", "audio", "audios", "input_audio", "image", "image_url", "video", "videos"),
    *("file", "files", "attachments", "experimental_attachments", "parts"),
)
# qwen-vl-utils, LMDeploy and SGLang read these keys of a part. Foveal refuses them there.
MEDIA_OPTIONS = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"),
    *("max_dynamic_patch", "min_dynamic_patch", "fps", "nframes", "num_frames", "max_frames"),
    *("min_frames", "video_start", "video_end"),
)
# These keys of a part are either read, or are labels and hints that cannot affect the answer.
KNOWN_IN_PARTS = {
    *("type", "url", "uuid", "detail", "filename"),
    *("id", "cache_control", "annotations", "format", "mime_type", "media_type"),
}
HEAD_CHARACTERS = 60  # Of base64. They show a file's kind, and come before any line break.
Part: TypeAlias = dict[str, Any]
ROLE = re.compile(r"\w[\w .-]{0,63}")


def part_type(part: Mapping[str, Any]) -> object:
    return part.get("type") or next((key for key in part if key != "uuid"), None)


def read_message(message: object) -> dict[str, Any]:
    """Checks a message, and returns it with its content as a list of typed parts."""
    given = checks.mapping("a message", message)
    # Clients send a reply back with its nulls, and templates ask only whether a key is there.
    fields = {key: value for key, value in given.items() if value is not None}
    if not ROLE.fullmatch(role := checks.string("role", fields.get("role"))):
        raise InputError(f"role must be a short name, such as user, not {role[:80]!r}")
    for key in REFUSED_IN_MESSAGES:
        if fields.get(key):
            raise InputError(f"{key} is not supported; a message has content and tool_calls")
    if given.keys().isdisjoint(("content", "tool_calls", "refusal", "images")):
        raise InputError("it has no content")
    if calls := checks.items("tool_calls", fields.pop("tool_calls", None)):
        fields["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    content = fields.get("content", fields.get("refusal"))
    listed = [content] if isinstance(content, str) else checks.items("content", content)
    images = map(_from_ollama, checks.items("images", fields.pop("images", None)))
    return fields | {"content": [*images, *map(_checked_part, listed)]}


def with_every_reasoning_key(message: Mapping[str, Any]) -> dict[str, Any]:
    thoughts = [message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)]
    if not thoughts:
        return dict(message)
    thought = max(thoughts, key=bool)
    return {**message, **{key: message.get(key) or thought for key in REASONING_KEYS}}


def own_keys(part: Mapping[str, Any]) -> dict[str, Any]:
    """What a part has beside its content, and only a template could read."""
    kind, others = part["type"], dict(part)
    modality = None if kind in TEXT_PARTS else modality_of_part(kind)
    value = others.pop((modality.parts if modality else TEXT_PARTS)[kind], None)
    if isinstance(value, Mapping) and not kind.endswith("_embeds"):
        others |= value
    known = KNOWN_IN_PARTS.union(modality.fields) if modality else KNOWN_IN_PARTS
    return {
        name: other
        for name, other in others.items()
        if not (name in known or other is None or (isinstance(other, str) and not other))
    }


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def joined_parts(first: Sequence[Part], second: Sequence[Part], gap: str = "\n\n") -> list[Part]:
    """Two texts that meet become one, since templates put nothing between parts."""
    if first and second and "text" in first[-1] and "text" in second[0]:
        text = gap.join(filter(None, (first[-1]["text"], second[0]["text"])))
        return [*first[:-1], first[-1] | second[0] | {"text": text}, *second[1:]]
    return [*first, *second]


def _from_ollama(image: object) -> dict[str, Any]:
    """Makes a part from an entry of Ollama's `images`: an image or audio, in bare base64."""
    if not isinstance(image, str) or ":" in image:
        return {"type": "image", "image": image}
    kind = "image"
    with suppress(InputError):  # The item's own decoding reports this.
        kind = "audio" if is_audio(decode_base64(image[:HEAD_CHARACTERS])) else kind
    return {"type": kind, kind: f"data:;base64,{image}"}


def _checked_part(part: object) -> dict[str, Any]:
    fields: dict[Any, Any] = (
        {"text": part} if isinstance(part, str) else checks.mapping("a part", part)
    )
    kinds = [*TEXT_PARTS, *(kind for each in MODALITIES.values() for kind in each.parts)]
    checks.one_of("a content part's type", kind := part_type(fields), kinds)
    for name in own_keys(fields := fields | {"type": kind}):
        if name in kinds:
            raise InputError(f"a part of type {kind} also has {name}; give each its own part")
        if name in MEDIA_OPTIONS:
            raise InputError(f"a part does not support {name!r}; see mm_processor_kwargs")
    return fields


def _with_parsed_arguments(call: object) -> dict[str, Any]:
    """Parses a call's arguments, which OpenAI's messages carry as JSON text, for the template.

    Text that is no JSON object stays text: max_tokens may have cut it, and the chat must go on.
    """
    fields = checks.mapping("a tool call", call)
    function = fields["function"] = checks.mapping("a tool call's function", fields.get("function"))
    checks.string("a tool call's name", function.get("name"))
    if isinstance(text := function.get("arguments") or "{}", str):
        require_bounded(text)
        try:
            parsed = json.loads(without_half_pairs(text.encode(errors="surrogatepass")))
        except ValueError:
            parsed = text
        except RecursionError as error:
            raise InputError(f"a tool call's arguments are not JSON: {error}") from error
        require_bounded(parsed)
        function["arguments"] = (
            {} if parsed is None else parsed if isinstance(parsed, dict) else text
        )
    return fields
