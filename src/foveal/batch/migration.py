"""Opens a job of format 1, as releases 0.1 and 0.2 wrote it. No other file knows their ways.

The job file is converted whole, by one rename. A row can be converted only beside its item, so the
job file keeps under `migrated` what that takes, and a row is converted when a run first meets it.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from foveal.batch.items import BatchItem, is_text_column
from foveal.batch.output import Amendment, Output, Row
from foveal.batch.parts import pixel_digest_of
from foveal.batch.settings import files_digest, model_digest, small_files, token_files
from foveal.media.documents import PageInFile
from foveal.utils.notices import warn_once
from foveal.weights.gguf.model import is_gguf
from foveal.worker.model_spec import ModelSpec

PLACE = re.compile(r"\{(\w[\w .-]{0,79})\}")  # As 0.2 knew one. To 0.1, all braces were text.
ASKED_OTHERWISE = (
    "an earlier release began this job, and filled the prompt %a by other rules. Its answers stay. "
    "To have every item asked alike, choose another output"
)


def migrated(output: Output, spec: ModelSpec) -> dict[str, Any]:
    """The output's job file in today's format."""
    if output.job.get("format") != 1:
        return output.job
    job, settings = dict(output.job), dict(output.job["settings"])
    is_first_release = job.pop("rules", None) is None
    if all(settings.get(name, value) == value for name, value in _model_digests(spec).items()):
        settings["model_digest"] = model_digest(spec)
        settings.pop("token_files_digest", None)
    if is_first_release:
        settings["skip_special_tokens"] = True
    if pooler := settings.get("pooler_config"):
        renamed = {"use_activation" if k == "normalize" else k: v for k, v in pooler.items()}
        settings["pooler_config"] = renamed
    if bias := spec.sampling_defaults.get("logit_bias"):  # Neither read `suppress_tokens`.
        settings["generation_config"] = settings.get("generation_config", {}) | {"logit_bias": bias}
    places = [] if is_first_release else PLACE.findall(settings.get("prompt", ""))
    note = {"places": places, "written_ns": output.paths.job.stat().st_mtime_ns}
    return job | {"settings": settings, "migrated": note}


def carried_over(row: Row, item: BatchItem, now: Row, job: dict[str, Any]) -> Amendment | None:
    """Compares as the old job did, since its row has no digest of the item's whole files.

    `now` are the fields that a new row would have. Returns None if the item has changed.
    """
    note = job["migrated"]
    then = _as_it_was_read(item, row, note["places"])
    is_same = row["digest"] == then.digest
    # Another PDFium or other fonts give other pixels, so a PDF that predates the job is trusted.
    is_trusted = is_same and any(_predates(page, note["written_ns"]) for _, page in item.media)
    has_pixels, is_kept = "pixel_digest" in row, is_same
    if has_pixels and not is_trusted:
        is_kept = row["pixel_digest"] == pixel_digest_of(then)
    if not is_kept:
        return None
    if then.digest != item.digest:
        warn_once(ASKED_OTHERWISE, job["settings"].get("prompt", ""))
        now = now | ({"pixel_digest": pixel_digest_of(item)} if has_pixels else {})
    return Amendment(now, is_touched=not is_same)


def _model_digests(spec: ModelSpec) -> dict[str, str]:
    """The first left out the weights beside model.safetensors. Only 0.2 had the second."""
    if is_gguf(spec.path):
        return {"model_digest": model_digest(spec)}
    weights = spec.layout.weight_files(spec.path)
    weights = weights[:1] if weights[0].name == "model.safetensors" else weights
    return {
        "model_digest": files_digest(sorted({*small_files(spec), *weights})),
        "token_files_digest": files_digest(token_files(spec)),
    }


def _as_it_was_read(item: BatchItem, row: Row, places: list[str]) -> BatchItem:
    """Only metadata that was spelled exactly so filled a place, and then `text` was no prompt."""
    if not item.given:
        return item
    prompt, metadata = item.given.prompt, dict(item.given.metadata)
    columns = {name: value for name, value in metadata.items() if name in places}
    if item.messages is None and not (prompt or item.media or columns):
        prompt = metadata.pop(next(filter(is_text_column, metadata), ""), None)
    then = replace(item, problem=None, prompt=prompt, columns=columns)
    # A column that the item has gained since its row is a change, whichever release wrote the row.
    return then if metadata.keys() <= row.get("metadata", {}).keys() else item


def _predates(source: object, time_ns: int) -> bool:
    if isinstance(source, PageInFile) and source.drawn_from and isinstance(source.file, Path):
        return source.file.stat().st_mtime_ns < time_ns
    return False
