"""Which files of a folder hold what. A checkpoint is in Hugging Face's layout, or Mistral's."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from foveal.errors import ModelError
from foveal.hub import cache
from foveal.hub.settings import Settings

Exists: TypeAlias = Callable[[Path], bool]

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MODULES = "modules.json"  # sentence-transformers' list of what follows the model.
MODULE_CONFIG, MODULE_WEIGHTS = "config.json", "model.safetensors"
MISTRAL_CONFIG = "params.json"
MISTRAL_TOKENIZER = "tekken.json"
MISTRAL_WEIGHTS = "consolidated"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
VOCABULARY = "vocab.json"  # With merges.txt, it stands in for a missing tokenizer.json.
# These files are read only if tokenizer_config.json has no added_tokens_decoder.
OLDER_TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
# Where older tools keep what is now the config's `quantization_config`, and for which method.
QUANTIZATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
# The optional files, by who reads them. A checkpoint without one of its own is another model.
TOKENIZER_FILES = ("tokenizer_config.json",)
GENERATION_FILES = ("generation_config.json", "chat_template.jinja")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
POOLING_FILES = (MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")
MODEL_FILES = (
    *(*TOKENIZER_FILES, *GENERATION_FILES, *PROCESSOR_FILES, *POOLING_FILES, *QUANTIZATION_FILES),
    *("config.json", "tokenizer.json", "video_preprocessor_config.json"),
    *(NAMED_TEMPLATES, ADAPTER_CONFIG),
)


class Layout(NamedTuple):
    """Each field is "hf", "mistral" or "auto", which takes what exists and prefers "hf"."""

    config: str = "auto"
    tokenizer: str = "auto"
    weights: str = "auto"

    @property
    def model_files(self) -> list[str]:
        """The globs of the small files that are read if they exist."""
        unread = ["config.json"] * (self.config == "mistral")
        unread += ["tokenizer.json", *TOKENIZER_FILES] * (self.tokenizer == "mistral")
        return [name for name in MODEL_FILES if name not in unread]

    def config_file(self, folder: Path) -> Path:
        choices = _choices(self.config, "config.json", MISTRAL_CONFIG)
        return _present([[folder / name] for name in choices])[0]

    def is_adapter(self, folder: Path) -> bool:
        """Whether the folder has an adapter, and no model. Trainers leave a config.json there."""
        return (folder / ADAPTER_CONFIG).is_file() and not (
            cache.has(self.config_file(folder))
            and cache.has(self.weight_files(folder, cache.has)[0])
        )

    def has_bundled_adapter(self, folder: Path) -> bool:
        """Whether the folder has an adapter beside a model's weights."""
        names = (ADAPTER_WEIGHTS, "adapter_model.bin")
        has_adapter = (folder / ADAPTER_CONFIG).is_file() and any(
            cache.has(folder / n) for n in names
        )
        return has_adapter and not self.is_adapter(folder)

    def tokenizer_file(self, folder: Path) -> Path:
        choices = _choices(self.tokenizer, "tokenizer.json", MISTRAL_TOKENIZER)
        choices += [VOCABULARY] * (self.tokenizer != "mistral")
        return _present([[folder / name] for name in choices])[0]

    def older_tokenizer_files(self, folder: Path) -> list[str]:
        """Names the older tokenizer files that are needed beside the folder's newer ones."""
        tokenizer = self.tokenizer_file(folder)
        if tokenizer.name == MISTRAL_TOKENIZER:
            return []
        config = Settings.read(folder / "tokenizer_config.json", required=False)
        names = [] if (folder / "tokenizer.json").is_file() else [VOCABULARY, "merges.txt"]
        return names if "added_tokens_decoder" in config.values else [*names, *OLDER_TOKEN_LISTS]

    def weight_files(self, folder: Path, exists: Exists = Path.is_file) -> list[Path]:
        """The files that the weights should be in, whether or not they exist."""
        stems = _choices(self.weights, "model", MISTRAL_WEIGHTS)
        choices = [_shards(folder, stem, exists) for stem in stems]
        return _present([files for files in choices if any(map(exists, files))] or choices)


class Module(NamedTuple):
    """One of sentence-transformers' modules."""

    kind: str  # Its class.
    path: Path  # Its folder, within the model's. The transformer's is usually the model's own.


def read_modules(folder: Path) -> list[Module]:
    if not (path := folder / MODULES).is_file():
        return []
    try:
        listed = json.loads(path.read_bytes())
        modules = [Module(each["type"].rpartition(".")[2], Path(each["path"])) for each in listed]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"{path} cannot be read: {error!r}") from error
    if any(module.path.anchor or ".." in module.path.parts for module in modules):
        raise ModelError(f"{path} lists a module outside {folder}")
    return modules


def module_files(folder: Path, name: str) -> list[str]:
    """Names this file in each module's folder, whether or not it exists."""
    return [(each.path / name).as_posix() for each in read_modules(folder) if each.path.parts]


def _choices(format_: str, hf: str, mistral: str) -> list[str]:
    return {"auto": [hf, mistral], "mistral": [mistral]}.get(format_, [hf])


def _present(choices: list[list[Path]]) -> list[Path]:
    return next((files for files in choices if any(map(Path.is_file, files))), choices[0])


def _shards(folder: Path, stem: str, exists: Exists) -> list[Path]:
    index = Settings.read(folder / f"{stem}.safetensors.index.json", required=False)
    shards = sorted({str(shard) for shard in index.section("weight_map").values.values()})
    if any(Path(shard).name != shard for shard in shards):
        raise ModelError(f"{index.origin} lists a file outside {folder}")
    single = folder / f"{stem}.safetensors"
    if single.name in shards:  # The others hold a tower or a draft head, which may be left out.
        return [single, *filter(exists, (folder / s for s in shards if s != single.name))]
    # An index that does not name the single file beside it is left over from other weights.
    return [folder / shard for shard in shards] if shards and not exists(single) else [single]
