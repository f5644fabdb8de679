"""From a model's name to a folder with its files."""

import gc
import os
import re
from collections.abc import Callable
from pathlib import Path

from foveal.errors import ModelError
from foveal.weights.layout import MISTRAL_CONFIG, MISTRAL_TOKENIZER, Layout
from foveal.weights.settings import Settings

SMALL_FILES = [
    "*config.json",
    "*.index.json",
    "chat_template.*",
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
    """A local folder as it is, else the hub's cache, else a download. No code is fetched.

    `vet` sees the small files first, and can raise to spare a download of useless weights.
    """
    if os.path.isdir(path := os.path.expanduser(name)):
        return Path(path)
    if os.path.isfile(path):
        raise ModelError(f"{name!r} is a file; name the folder with the config and the safetensors")
    if not HUB_NAME.fullmatch(name):
        raise ModelError(f"{name!r} is neither a folder nor a name on the hub, such as owner/model")
    cached = _cached_snapshot(name, revision or "main", cache_dir)
    if _is_complete(cached, weights, layout):
        return cached
    # The weights come last, so a snapshot that has them has everything.
    folder = _download(name, revision, cache_dir, token, SMALL_FILES)
    if vet:
        vet(folder)
    for files in layout.weight_choices(folder) if weights else ():
        # By commit, since a branch may have moved on from the small files.
        folder = _download(name, folder.name, cache_dir, token, [file.name for file in files])
        if (folder / files[0].name).is_file():
            break
    return folder


def _cached_snapshot(name: str, revision: str, cache_dir: str | None) -> Path:
    """Reads the cache's documented layout. Importing the hub's client takes far longer."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = Path(os.path.expanduser(cache_dir or HF_HUB_CACHE))
    repository = cache / f"models--{name.replace('/', '--')}"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return repository / "snapshots" / commit


def _is_complete(snapshot: Path, weights: bool, layout: Layout) -> bool:
    """Another library may have fetched just the files that it needed."""
    needed = [layout.tokenizer_file(snapshot)]
    if needed[0].name != MISTRAL_TOKENIZER:  # It names the end token, and may hold the template.
        needed.append(snapshot / "tokenizer_config.json")
    if weights:
        needed += [layout.config_file(snapshot), *layout.weight_files(snapshot)]
        sees = "vision_config" in Settings.read(snapshot / "config.json", required=False).values
        has_image_settings = needed[0].name == MISTRAL_TOKENIZER
        if sees and not (has_image_settings or any(snapshot.glob("*processor_config.json"))):
            return False
    return all(path.is_file() for path in needed)


def _download(
    name: str,
    revision: str | None,
    cache_dir: str | None,
    token: str | bool | None,
    patterns: list[str],
) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            name, revision=revision, cache_dir=cache_dir, token=token, allow_patterns=patterns
        )
    except Exception as error:  # The client raises its HTTP library's errors beside its own.
        reason = _reason(error, revision)
        raise ModelError(
            f"{name!r} is not a folder, is not in the cache, and could not be downloaded: {reason}"
        ) from error
    gc.collect()  # The client leaves its progress bars open, to redraw over later output.
    return Path(folder)


def _reason(error: Exception, revision: str | None) -> str:
    """The client wraps most failures in one about its cache, which blames the connection."""
    from huggingface_hub import errors

    is_wrapper = isinstance(error, errors.LocalEntryNotFoundError)
    cause = (error.__cause__ or error) if is_wrapper else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(cause, errors.GatedRepoError):
        return "it is gated. Ask for access on its page, then set HF_TOKEN or run `hf auth login`"
    if status in (401, 403, 404):  # The hub does not tell a private model from none.
        what = f"the name and the revision {revision!r}" if revision else "the name"
        return f"the hub answered {status}. Check {what}; a private model needs HF_TOKEN"
    return " ".join(str(cause).split()) or type(cause).__name__
