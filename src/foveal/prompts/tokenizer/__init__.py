"""A checkpoint's tokenizer, from whichever file it has."""

from pathlib import Path

from foveal.errors import ModelError
from foveal.hub.layout import MISTRAL_TOKENIZER, Layout
from foveal.hub.settings import Settings
from foveal.prompts.template import read_templates
from foveal.prompts.tokenizer import gguf
from foveal.prompts.tokenizer.base import Tokenizer
from foveal.prompts.tokenizer.hf import HFTokenizer
from foveal.prompts.tokenizer.hf_files import build_tokenizer
from foveal.prompts.tokenizer.tekken import TekkenTokenizer
from foveal.weights.gguf.model import is_gguf, open_gguf

__all__ = ["TekkenTokenizer", "Tokenizer", "load_tokenizer"]

CONVERSION = (
    "If it has SentencePiece's tokenizer.model, load that with transformers' AutoTokenizer, "
    "call save_pretrained, and give the new folder as `tokenizer`"
)


def load_tokenizer(folder: Path, mode: str = "auto", chat_template: str | None = None) -> Tokenizer:
    if is_gguf(folder):
        if mode == "mistral":
            raise ModelError(f"{folder} has no {MISTRAL_TOKENIZER}: drop tokenizer_mode")
        header = open_gguf(folder).header
        return HFTokenizer(
            *gguf.build_tokenizer(header), chat_template, gguf.read_templates(header)
        )
    path = Layout(tokenizer=mode).tokenizer_file(folder)
    if not path.is_file():
        remedy = "" if mode == "mistral" else f". {CONVERSION}"
        raise ModelError(f"{folder} has no {path.name}{remedy}")
    if path.name == MISTRAL_TOKENIZER:
        return TekkenTokenizer(path, chat_template)
    configs = [
        Settings.read(folder / name, False) for name in ("tokenizer_config.json", "config.json")
    ]
    return HFTokenizer(
        *build_tokenizer(path, *configs), chat_template, read_templates(folder, *configs)
    )
