"""What to tell someone whose checkpoint is of an architecture that Foveal lacks."""

import difflib
import re
from collections.abc import Collection

from foveal.errors import ModelError
from foveal.hub.names import unsupported
from foveal.hub.settings import Settings

HEAD = re.compile(r"For[A-Z].*|(LMHead)?Model$")


def unknown_architecture(config: Settings, known: Collection[str]) -> ModelError:
    if not (names := config.get("architectures", list[str]())):
        return ModelError(f"{config.origin}: no architecture is named")
    name, usual = str(names[0])[:200], _usual(config)
    # A relative has a like name and the same kind of head.
    heads = {name.removeprefix(_stem(name)), usual.removeprefix(_stem(usual))}
    relatives = {_stem(each): each for each in known if each.removeprefix(_stem(each)) in heads}
    close = difflib.get_close_matches(_stem(name), relatives, 1, cutoff=0.7)
    nearest = relatives[close[0]] if close else usual
    return ModelError(f"{config.origin}: {unsupported(f'the architecture {name}', nearest)}")


def _stem(architecture: str) -> str:
    return HEAD.sub("", architecture)


def _usual(config: Settings) -> str:
    """The plainest family of the config's kind."""
    keys, name = " ".join(config.values), str(config.get("architectures", [""])[0])
    if re.search(r"vis(ion|ual)_config", keys):
        return "LlavaForConditionalGeneration"
    if re.search(r"audio|mel_bins", keys):
        return "WhisperForConditionalGeneration"
    if "experts" in keys:
        return "Qwen3MoeForCausalLM"
    is_encoder = re.search(r"(?<!LMHead)Model$|MaskedLM|Classification", name)
    return "BertModel" if is_encoder else "LlamaForCausalLM"
