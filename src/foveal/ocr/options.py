"""How the pages of documents are read."""

import importlib.util
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from foveal.errors import InputError
from foveal.utils.extras import needs_extra
from foveal.utils.options import Options, option

if TYPE_CHECKING:
    from foveal.worker.model_spec import ModelSpec

ASKED = ("prompt", "max_tokens", "temperature", "no_repeat_ngram_size")  # Of BatchOptions.
CPU_PAGES = 8  # More at once would take memory, and a CPU would decode them little faster.
# No page comes twice, so caches would only grow.
ENGINE_DEFAULTS = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}


@dataclass
class DocumentOptions(Options):
    dpi: int | None = option(
        None, int, "of a PDF's pages (default: the model's)", low=10, high=1200
    )
    password: str | None = option(None, str, "for locked PDFs (default: $FOVEAL_PDF_PASSWORD)")


def require_libraries() -> None:
    if not importlib.util.find_spec("scipy"):
        raise InputError(needs_extra("reading a document", "ocr"))


def fit_engine(spec: "ModelSpec") -> None:
    if spec.recipe and spec.recipe.keeps_special_tokens and spec.options.skip_special_tokens:
        raise InputError("this model's pages are made of special tokens, so they cannot be skipped")
    if spec.options.max_num_seqs is None and spec.options.device == "cpu":
        spec.options = replace(spec.options, max_num_seqs=CPU_PAGES)
