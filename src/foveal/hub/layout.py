"""Which files of a folder hold what. A checkpoint is in Hugging Face's layout, or Mistral's."""

from pathlib import Path
from typing import NamedTuple

from foveal.errors import ModelError
from foveal.hub.settings import Settings

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MODULES = "modules.json"  # sentence-transformers' list of what follows the model.
MISTRAL_CONFIG = "params.json"
MISTRAL_TOKENIZER = "tekken.json"
MISTRAL_WEIGHTS = "consolidated"
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
VOCABULARY = "vocab.json"  # With merges.txt, it stands in for a missing tokenizer.json.
# These files are read only if tokenizer_config.json has no added_tokens_decoder.
OLDER_TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")


class Layout(NamedTuple):
    """Each field is "hf", "mistral" or "auto", which takes what exists and prefers "hf"."""

    config: str = "auto"
    tokenizer: str = "auto"
    weights: str = "auto"

    def config_file(self, folder: Path) -> Path:
        choices = _choices(self.config, "config.json", MISTRAL_CONFIG)
        return _present([[folder / name] for name in choices])[0]

    def is_adapter(self, folder: Path) -> bool:
        """Whether the folder has an adapter, and no model."""
        return (folder / ADAPTER_CONFIG).is_file() and not self.config_file(folder).is_file()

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

    def weight_files(self, folder: Path) -> list[Path]:
        """The files that the weights should be in, whether or not they exist."""
        return _present(self.weight_choices(folder))

    def weight_choices(self, folder: Path) -> list[list[Path]]:
        return [_shards(folder, stem) for stem in _choices(self.weights, "model", MISTRAL_WEIGHTS)]


def _choices(format_: str, hf: str, mistral: str) -> list[str]:
    return {"auto": [hf, mistral], "mistral": [mistral]}.get(format_, [hf])


def _present(choices: list[list[Path]]) -> list[Path]:
    return next((files for files in choices if any(map(Path.is_file, files))), choices[0])


def _shards(folder: Path, stem: str) -> list[Path]:
    index = Settings.read(folder / f"{stem}.safetensors.index.json", required=False)
    shards = sorted({str(shard) for shard in index.section("weight_map").values.values()})
    if any(Path(shard).name != shard for shard in shards):
        raise ModelError(f"{index.origin} lists a file outside {folder}")
    single = folder / f"{stem}.safetensors"
    return [folder / shard for shard in shards] if shards and not single.is_file() else [single]
