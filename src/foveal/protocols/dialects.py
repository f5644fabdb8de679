"""Other servers' request fields. One that affects the answer is translated or refused."""

from collections.abc import Mapping
from typing import Any

from foveal import removed
from foveal.protocols.errors import APIError

# Ollama and SGLang nest the sampling fields, and raw JSON often copies the OpenAI client's keyword.
GROUPS = ("options", "sampling_params", "extra_body")
# These are llama.cpp's, Ollama's, SGLang's, Anthropic's and transformers' names for our fields.
SYNONYMS = {
    **dict.fromkeys(
        ("n_predict", "num_predict", "max_new_tokens", "max_output_tokens"), "max_tokens"
    ),
    **dict.fromkeys(("grammar", "ebnf"), "grammar"),
    **dict.fromkeys(("json_schema", "format"), "json_schema"),
    **dict.fromkeys(("think", "thinking", "enable_thinking", "reasoning"), "reasoning_effort"),
    "min_new_tokens": "min_tokens",
    "reasoning_budget": "thinking_token_budget",
    "regex": "regex",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
}
# Foveal cannot honour these fields. It accepts each only if empty, or at a listed neutral value.
REFUSED: dict[str, tuple[object, ...]] = {
    "modalities": (["text"],),
    "truncation_side": ("left",),
    "verbosity": ("medium",),
    "top_n_sigma": (-1, 0),
    **dict.fromkeys(("length_penalty", "num_beams", "typical_p", "tfs_z"), (1,)),
    "repeat_last_n": (-1,),
    **dict.fromkeys(
        (
            *("use_beam_search", "mirostat", "dry_multiplier", "xtc_probability", "top_a"),
            *("dynatemp_range", "n_probs", "watermarking", "raw"),
            *("return_prompt_text", "return_token_offsets"),
        ),
        (0,),
    ),
    **dict.fromkeys(
        (
            *("audio", "functions", "function_call", "web_search_options", "moderation", "suffix"),
            *("prompt_embeds", "best_of", "kv_transfer_params"),
            *("vllm_xargs", "prompt_logprob_token_ids", "structural_tag", "stop_regex", "samplers"),
            *("lora", "lora_path", "image_data", "images", "multi_modal_data", "system"),
            *("instructions", "template"),
        ),
        (),
    ),
}
# These belong to only one of chat and completions. The other endpoint refuses them.
OF_ANOTHER_ENDPOINT = ("prompt", "messages", "tools", "top_logprobs", "documents")
# These are labels and hints that cannot affect the answer, so they are ignored without a warning.
HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("cache_control", "include", "client_metadata", "keep_alive"),
}


def translated(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields under our own names. Two fields that set one thing must agree."""
    groups = [name for name in GROUPS if isinstance(fields.get(name), dict)]
    given = [(name, value) for name, value in fields.items() if name not in groups]
    given += [entry for group in groups for entry in fields[group].items()]
    ours: dict[str, Any] = {}
    for name, value in given:
        if value is not None and (message := removed.complaint("field", name)):
            raise APIError(message, name)
        value = _our_value(name, value) if name in SYNONYMS else value
        if value is not None:
            set_once(ours, SYNONYMS.get(name, name), value, name)
    if ours.pop("do_sample", True) is False:
        ours["temperature"] = 0
    if ours.get("best_of") == ours.get("n", 1):  # OpenAI's field then asks for nothing.
        del ours["best_of"]
    if ours.get("repetition_penalty", 1) == 1:
        ours.pop("repeat_last_n", None)  # llama.cpp's clients always send the penalty's window.
    return ours


def set_once(ours: dict[str, Any], own: str, value: object, given_as: str) -> None:
    if value not in [ours.setdefault(own, value)]:  # `in` lets NaN match.
        raise APIError(f"{own} is given twice with different values, once as {given_as}", own)


def require_nothing_asked(name: str, value: object, generates: bool) -> None:
    if generates and name in OF_ANOTHER_ENDPOINT and value:
        raise APIError(f"{name} is not a field of this route", name)
    if name in REFUSED and value not in ("", [], {}, *REFUSED[name]):
        remedy = "; use tools and tool_choice" if name.startswith("function") else ""
        raise APIError(f"{name} is not supported{remedy}", name)


def _our_value(name: str, value: Any) -> Any:
    if value in ("", [], {}):
        return None
    if name == "format" and value == "json":
        return {"type": "object"}
    if name in ("n_predict", "num_predict") and value in (-1, -2):  # No limit.
        return None
    return _effort(name, value) if SYNONYMS[name] == "reasoning_effort" else value


def _effort(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        if len(value) > 1 or value.keys().isdisjoint(("effort", "enabled", "type")):
            raise APIError(f"{name} can only turn thinking on or off, or set its effort", name)
        [value] = value.values()
    if value in (False, "disabled"):
        return "none"
    return "medium" if value in (True, "enabled") else value
