"""From a model's name to a folder with its files."""

import gc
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
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return folder
    if folder.is_file() or not HUB_NAME.fullmatch(name):
        raise ModelError(f"{name!r} is neither a folder nor the name of a model on the hub")
    cached = _cached_snapshot(name, revision or "main", cache_dir)
    if _is_complete(cached, weights, layout):
        return cached
    # The weights come last, so a snapshot that has them has everything.
    folder = _download(name, revision, cache_dir, token, SMALL_FILES)
    if vet:
        vet(folder)
    for files in layout.weight_choices(folder) if weights else ():
        folder = _download(name, revision, cache_dir, token, [path.name for path in files])
        if (folder / files[0].name).is_file():
            break
    return folder


def _cached_snapshot(name: str, revision: str, cache_dir: str | None) -> Path:
    """Reads the cache's documented layout. Importing the hub's client takes far longer."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(cache_dir or HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return repository / "snapshots" / commit


def _is_complete(snapshot: Path, weights: bool, layout: Layout) -> bool:
    """Another library may have fetched just the files that it needed."""
    needed = [layout.tokenizer_file(snapshot)]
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
        reason = " ".join(str(error).split())
        raise ModelError(
            f"{name!r} is not a folder, is not in the cache, and could not be downloaded: {reason}"
        ) from error
    gc.collect()  # The client leaves its progress bars open, to redraw over later output.
    return Path(folder)
