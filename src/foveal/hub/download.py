"""Resolves a model's name to a local folder, and downloads its files if needed."""

import contextlib
import gc
import logging
import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path

from foveal.errors import ModelError
from foveal.hub.layout import MISTRAL_CONFIG, MISTRAL_TOKENIZER, NAMED_TEMPLATES, Layout
from foveal.hub.settings import Settings

logger = logging.getLogger("foveal")

SMALL_FILES = [
    "*config.json",
    "*.index.json",
    "chat_template.*",
    NAMED_TEMPLATES,
    "tokenizer.json",
    MISTRAL_CONFIG,
    MISTRAL_TOKENIZER,
]
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(
    name: str,
    revision: str | None = None,
    cache_dir: str | None = None,
    token: str | bool | None = None,
    weights: bool = True,
    layout: Layout = Layout(),  # noqa: B008
    vet: Callable[[Path], object] | None = None,
) -> Path:
    """Returns a local folder as it is, else the hub's cache, else a download, which has no code.

    `vet` gets the folder of small files first, and can raise to avoid downloading useless weights.
    """
    if os.path.isdir(path := os.path.expanduser(name)):
        return Path(path)
    if os.path.isfile(path):
        raise ModelError(f"{name!r} is a file; name the folder with the config and the safetensors")
    if not HUB_NAME.fullmatch(name):
        raise ModelError(f"{name!r} is neither a folder nor a name on the hub, such as owner/model")
    cached = _cached_snapshot(name, revision or "main", cache_dir)
    is_usable = _has_essentials(cached, weights, layout)
    if is_usable and _missing_files(cached, layout) == []:
        return cached

    def download(commit: str | None, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(
                name, revision=commit, cache_dir=cache_dir, token=token, allow_patterns=patterns
            )
        except Exception as error:  # The client raises its HTTP library's errors beside its own.
            raise ModelError(
                f"{name!r} is not a folder, is not in the cache, and could not be downloaded: "
                f"{_reason(error, commit)}"
            ) from error
        gc.collect()  # The client leaves its progress bars open, to redraw over later output.
        return Path(folder)

    def small_files(commit: str | None) -> Path:
        folder = download(commit, SMALL_FILES)
        # Later downloads name the commit, since a branch may move in between.
        older = layout.older_tokenizer_files(folder)
        return download(folder.name, older) if older else folder

    if is_usable:  # Complete the cached commit, so that no weights are downloaded again.
        with contextlib.suppress(ModelError):
            small_files(cached.name)
        if (missing := _missing_files(cached, layout)) != []:
            logger.warning(
                "the cached copy of %s %s, and the hub cannot be reached. "
                "Without such files, prompts and sampling defaults may differ from the model's",
                name,
                f"lacks {', '.join(missing)}" if missing else "may lack some small files",
            )
        return cached
    folder = small_files(revision)
    if vet:
        vet(folder)
    for files in layout.weight_choices(folder) if weights else ():
        folder = download(folder.name, [file.name for file in files])
        if (folder / files[0].name).is_file():
            break
    return folder


def _cached_snapshot(name: str, revision: str, cache_dir: str | None) -> Path:
    """Finds the folder from the cache's documented layout. The hub's client is slow to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(os.path.expanduser(cache_dir or HF_HUB_CACHE))
    repository = cache / f"models--{name.replace('/', '--')}"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return repository / "snapshots" / commit


def _has_essentials(snapshot: Path, weights: bool, layout: Layout) -> bool:
    if not weights:
        return layout.tokenizer_file(snapshot).is_file()
    return all(map(Path.is_file, [layout.config_file(snapshot), *layout.weight_files(snapshot)]))


def _missing_files(snapshot: Path, layout: Layout) -> list[str] | None:
    """Lists the small files that a snapshot lacks, as when another library downloaded it.

    The hub's client keeps a list of each commit's files. Without that list, this returns None.
    """
    listing = snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
    if not (names := Settings.read(listing, required=False).section("files").values):
        return None
    patterns = [*SMALL_FILES, *layout.older_tokenizer_files(snapshot)]
    return [
        name
        for name in names
        if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)
        and not (snapshot / name).is_file()
    ]


def _reason(error: Exception, revision: str | None) -> str:
    """Explains a failed download. The client's own error blames the connection for most causes."""
    from huggingface_hub import errors

    is_wrapper = isinstance(error, errors.LocalEntryNotFoundError)
    cause = (error.__cause__ or error) if is_wrapper else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(cause, errors.GatedRepoError):
        return "it is gated. Ask for access on its page, then set HF_TOKEN or run `hf auth login`"
    if status in (401, 403, 404):  # The hub answers alike for private and missing models.
        what = f"the name and the revision {revision!r}" if revision else "the name"
        return f"the hub answered {status}. Check {what}; a private model needs HF_TOKEN"
    return " ".join(str(cause).split()) or type(cause).__name__
