"""What some uploads call the tensors that transformers saves under another name."""

import re
from collections.abc import Mapping

from foveal.errors import ModelError
from foveal.weights.safetensors_file import StoredTensor

# A tool that quantizes only linear layers makes one of each expert, and names them its own way.
_GEMMA4 = {r"\.moe\.experts\.": ".experts."}
# By `model_type`.
OTHER_NAMES = {
    "bert": {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"},
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gpt_oss": {
        r"\.(gate_up|down)_projs\.(\d+)\.": r".\2.\1_proj.",
        r"\.router\.linear\.": ".router.",
    },
}


def with_usual_names(
    stored: Mapping[str, StoredTensor], model_type: str
) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        usual = name
        for pattern, replacement in OTHER_NAMES.get(model_type, {}).items():
            usual = re.sub(pattern, replacement, usual)
        if (other := tensors.setdefault(usual, tensor)) is not tensor:
            raise ModelError(f"tensors {other.name} and {tensor.name} are the same layer's")
    return tensors
