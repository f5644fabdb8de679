"""From a model's name to a folder with its files."""

import gc
import re
from collections.abc import Callable
from pathlib import Path

from foveal.errors import ModelError
from foveal.weights.checkpoint import weight_files
from foveal.weights.settings import Settings

SMALL_FILES = ["*config.json", "*.index.json", "chat_template.*", "tokenizer.json"]
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(
    name: str,
    revision: str | None = None,
    cache_dir: str | None = None,
    token: str | bool | None = None,
    weights: bool = True,
    vet: Callable[[Path], object] | None = None,
) -> Path:
    """A local folder as it is, else the hub's cache, else a download. No code is fetched.

    `vet` sees the small files first, and can raise to spare a download of useless weights.
    """
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return folder
    if folder.is_file() or not HUB_NAME.fullmatch(name):
        raise ModelError(f"{name!r} is neither a folder nor the name of a model on the hub")
    cached = _cached_snapshot(name, revision or "main", cache_dir)
    if _is_complete(cached, weights):
        return cached
    # The weights come last, so a snapshot that has them has everything.
    folder = _download(name, revision, cache_dir, token, SMALL_FILES)
    if vet:
        vet(folder)
    if weights:
        shards = [str(path.relative_to(folder)) for path in weight_files(folder)]
        folder = _download(name, revision, cache_dir, token, shards)
    return folder


def _cached_snapshot(name: str, revision: str, cache_dir: str | None) -> Path:
    """Reads the cache's documented layout. Importing the hub's client takes far longer."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(cache_dir or HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return repository / "snapshots" / commit


def _is_complete(snapshot: Path, weights: bool) -> bool:
    """Another library may have fetched just the files that it needed."""
    needed = [snapshot / "tokenizer.json"]
    if weights:
        needed += [snapshot / "config.json", *weight_files(snapshot)]
        sees = "vision_config" in Settings.read(snapshot / "config.json", required=False).values
        if sees and not any(snapshot.glob("*processor_config.json")):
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
        reason = " ".join(str(error).split())
        raise ModelError(
            f"{name!r} is not a folder, is not in the cache, and could not be downloaded: {reason}"
        ) from error
    gc.collect()  # The client leaves its progress bars open, to redraw over later output.
    return Path(folder)
