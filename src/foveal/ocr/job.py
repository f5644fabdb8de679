"""The batch job under `foveal ocr`, in which a page is an item."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from foveal.batch.answers import Plan
from foveal.batch.inputs import Several
from foveal.batch.job import Job
from foveal.batch.options import BatchOptions, InputOptions
from foveal.batch.output import Row
from foveal.errors import InputError
from foveal.models.ocr_recipe import TRANSCRIPTION, OcrRecipe
from foveal.ocr.documents import PROBLEMS, STATE
from foveal.ocr.page import EMPTY_TABLE
from foveal.options import EngineOptions
from foveal.protocols.options import ProtocolOptions

MAX_TOKENS = 8192
CPU_PAGES = 8  # More at once would take memory, and a CPU would decode them little faster.
# A loop is 192 tokens or more that only repeat. A row of dots or of empty cells is shorter.
LOOP = {"repetition_detection": {"min_pattern_size": 16, "max_pattern_size": 128, "min_count": 12}}
OTHER_SAMPLING = {"temperature": 0.5, "top_p": 0.95, "repetition_penalty": 1.05}
# granite-docling may close a table right after its box, or give it nothing but a caption. Where it
# cannot, it reads the cells. A figure's caption follows its box too, so only a retry forbids that.
NO_EMPTY_TABLE = {"bad_words": ["></otsl>"]}
CELLS_FIRST = {"bad_words": ["></otsl>", "><caption>"]}


def make_job(
    inputs: Several,
    folder: Path,
    dpi: int | None,
    asked: BatchOptions,
    engine: EngineOptions,
    chosen: InputOptions,
) -> tuple[Job, OcrRecipe]:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"the output must be a folder, and {folder} is not")
    journal, chosen = folder / STATE / "pages.jsonl", replace(chosen, per_page=True)
    job = Job(inputs, journal, asked, engine, ProtocolOptions(), chosen)
    if not job.inputs.are_files:
        raise InputError(
            "the inputs must be documents, images or folders; `foveal batch` takes a list"
        )
    if (spec := job.spec).processor is None:
        raise InputError("this model takes no images, so it cannot read a page")
    recipe = spec.recipe or TRANSCRIPTION
    if recipe.keeps_special_tokens and engine.skip_special_tokens:
        raise InputError("this model's pages are made of special tokens, so they cannot be skipped")
    if engine.max_num_seqs is None and spec.options.device == "cpu":
        spec.options = replace(spec.options, max_num_seqs=CPU_PAGES)
    job.asked = replace(
        asked,
        prompt=recipe.prompt if asked.prompt is None else asked.prompt,
        max_tokens=asked.max_tokens or MAX_TOKENS,
        temperature=asked.temperature or 0,
    )
    fields = LOOP | (NO_EMPTY_TABLE if recipe.output == "doctags" else {})
    retry = partial(_retry, fields)
    job.plan = Plan(fields, retry, dpi or recipe.dpi, starts_slowly=True, skips_blank=True)
    return job, recipe


def _retry(fields: dict[str, Any], row: Row) -> dict[str, Any] | None:
    if row.get("finish_reason") in PROBLEMS:
        return fields | OTHER_SAMPLING
    return fields | CELLS_FIRST if EMPTY_TABLE.search(row.get("text", "")) else None
