"""How models write tool calls. Each format reads them, and has a grammar of only valid ones."""

from foveal.parsers.calls.base import CallFormat
from foveal.parsers.calls.gemma import GemmaFormat
from foveal.parsers.calls.harmony import HarmonyFormat
from foveal.parsers.calls.json_calls import (
    FUNCTOOLS,
    GraniteFormat,
    HermesFormat,
    LlamaFormat,
    MistralFormat,
    PhiFormat,
)
from foveal.parsers.calls.pythonic import Lfm2Format, OlmoFormat, PythonicFormat
from foveal.parsers.calls.xml import XmlFormat
from foveal.prompts.tokenizer import Tokenizer
from foveal.prompts.tools import CALL_OPEN, LFM_SIGN, LIST_OPEN, PHI_SIGN

__all__ = ["FORMATS", "CallFormat", "HermesFormat", "call_format"]

# By vLLM's names for its parsers.
FORMATS: dict[str, type[CallFormat]] = {
    "hermes": HermesFormat,
    "mistral": MistralFormat,
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), XmlFormat),
    "gemma4": GemmaFormat,
    "openai": HarmonyFormat,
    **dict.fromkeys(("llama3_json", "llama4_json"), LlamaFormat),
    **dict.fromkeys(("pythonic", "llama4_pythonic"), PythonicFormat),
    "phi4_mini_json": PhiFormat,
    "granite": GraniteFormat,
    "granite4": HermesFormat,
    "olmo3": OlmoFormat,
    "lfm2": Lfm2Format,
}
# How a template shows an earlier call of a function named probe.
SIGNS: dict[str, type[CallFormat]] = {
    "<function=probe>": XmlFormat,
    "<|tool_call>call:probe{": GemmaFormat,
    "to=functions.probe": HarmonyFormat,
    CALL_OPEN: HermesFormat,
    '{"name": "probe", "parameters":': LlamaFormat,
    f"{Lfm2Format.opener}[probe(": Lfm2Format,
    "[probe(": PythonicFormat,
    f"{OlmoFormat.opener}probe(": OlmoFormat,
}
# What the source of a template has, if it shows no call in a known way.
MENTIONS: dict[str, type[CallFormat]] = {
    **dict.fromkeys((PHI_SIGN, f"{FUNCTOOLS}["), PhiFormat),
    LIST_OPEN: GraniteFormat,
    LFM_SIGN: Lfm2Format,
    CALL_OPEN: HermesFormat,
}


def call_format(tokenizer: Tokenizer, name: str | None) -> type[CallFormat] | None:
    """Returns the named format, else the model's, or None if its template uses an unknown one."""
    if name or tokenizer.added_token_id(MistralFormat.opener):
        return FORMATS[name or "mistral"]
    has_template = tokenizer.chat_template or "tool_use" in tokenizer.templates
    if not has_template or not (template := tokenizer.template(tools=[])).uses("tools"):
        return HermesFormat
    shown = template.with_call({"number": 1})
    usual = next((kind for text, kind in MENTIONS.items() if template.uses(text)), None)
    return next((kind for sign, kind in SIGNS.items() if sign in shown), usual)
