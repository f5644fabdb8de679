"""The model families, by the architecture that a checkpoint's config.json names."""

from foveal.errors import ModelError
from foveal.models import idefics3, llama
from foveal.models.base import Family
from foveal.weights.settings import Settings

FAMILIES: dict[str, Family] = {
    "Idefics3ForConditionalGeneration": Family(idefics3.build, idefics3.Processor),
    "LlamaForCausalLM": Family(llama.build),
}


def find_family(config: Settings) -> Family:
    names = config.get("architectures", list[str]())
    for name in map(str, names):
        if name in FAMILIES:
            return FAMILIES[name]
    problem = (
        f"the architecture {names[0]} is not supported" if names else "no architecture is named"
    )
    raise ModelError(f"{config.origin}: {problem}. Foveal runs {', '.join(FAMILIES)}")
