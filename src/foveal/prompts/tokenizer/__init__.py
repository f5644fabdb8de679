"""A checkpoint's tokenizer, from whichever file it has."""

from pathlib import Path

from foveal.errors import ModelError
from foveal.hub.layout import MISTRAL_TOKENIZER, Layout
from foveal.prompts.tokenizer.base import Tokenizer
from foveal.prompts.tokenizer.hf import HFTokenizer
from foveal.prompts.tokenizer.tekken import TekkenTokenizer

__all__ = ["TekkenTokenizer", "Tokenizer", "load_tokenizer"]

CONVERSION = (
    "If it has SentencePiece's tokenizer.model, load that with transformers' AutoTokenizer, "
    "call save_pretrained, and give the new folder as `tokenizer`"
)


def load_tokenizer(folder: Path, mode: str = "auto", chat_template: str | None = None) -> Tokenizer:
    path = Layout(tokenizer=mode).tokenizer_file(folder)
    if not path.is_file():
        remedy = "" if mode == "mistral" else f". {CONVERSION}"
        raise ModelError(f"{folder} has no {path.name}{remedy}")
    kind = TekkenTokenizer if path.name == MISTRAL_TOKENIZER else HFTokenizer
    return kind(path, chat_template)
