"""The models on this machine: in the hub's cache, and where Ollama and LM Studio keep theirs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, starmap
from pathlib import Path
from typing import NamedTuple

from foveal.errors import ModelError
from foveal.hub import cache, gguf_names, names, ollama
from foveal.hub.settings import Settings

HUB, OLLAMA, LM_STUDIO = "hub", "Ollama", "LM Studio"
LM_STUDIO_HOMES = ("~/.lmstudio", "~/.cache/lm-studio")


class StoredModel(NamedTuple):
    name: str
    path: Path  # A folder, a GGUF file, or one of Ollama's manifests.
    store: str
    files: tuple[Path, ...]
    size: int
    modified: float


def stored_models(cache_dir: str | None = None) -> list[StoredModel]:
    """Where two stores have one name, the hub's cache wins."""
    cached = (in_hub(name, cache_dir) for name in cache.repositories(cache_dir))
    models = _by_name(chain(*cached, _in_ollama(), _in_lm_studio()))
    return sorted(models.values(), key=lambda model: model.name.lower())


def find_elsewhere(name: str, cache_dir: str | None) -> Path | None:
    """Another program's copy of a model that the hub's cache lacks."""
    others = _by_name(chain(_in_ollama(), _in_lm_studio()))
    if not (found := names.match(name, others, any_tag=False)):
        return None
    cached = _by_name(in_hub(name.partition(":")[0], cache_dir))
    return None if names.match(name, cached, any_tag=False) else others[found].path


def at_path(name: str, path: Path) -> StoredModel:
    """A model that was named by its path, or has been located."""
    if path.is_dir():
        return _stored(name, path, "", (f for f in path.glob("*") if f.suffix != gguf_names.SUFFIX))
    if ollama.is_manifest(path):
        return _of_manifest(name, path)
    return _stored(name, path, "", map(path.with_name, gguf_names.parts_of(path.name)))


def _by_name(models: Iterable[StoredModel]) -> dict[str, StoredModel]:
    return {model.name: model for model in reversed([*models])}


def in_hub(name: str, cache_dir: str | None) -> Iterator[StoredModel]:
    with suppress(OSError, ModelError):  # It may be another user's, or be changing.
        if (folder := cache.find_snapshot(name, None, cache_dir)).is_dir():
            yield from (ggufs := [*_ggufs(name, folder, HUB)])
            if not ggufs or any(folder.glob("*.safetensors")):
                files = (file for file in folder.rglob("*") if file.suffix != gguf_names.SUFFIX)
                yield _stored(name, folder, HUB, files)


def _in_ollama() -> Iterator[StoredModel]:
    return starmap(_of_manifest, ollama.manifests())


def _of_manifest(name: str, path: Path) -> StoredModel:
    files = [path]
    with suppress(ModelError):  # It is listed, and to open it tells what is wrong.
        files += ollama.Manifest(path).files
    return _stored(name, path, OLLAMA, files)


def _in_lm_studio() -> Iterator[StoredModel]:
    for home in map(Path, map(os.path.expanduser, LM_STUDIO_HOMES)):
        with suppress(OSError, ModelError):
            settings = Settings.read(home / "settings.json", required=False)
            for folder in Path(settings.get("downloadsFolder", "") or home / "models").glob("*/*"):
                yield from _ggufs(f"{folder.parent.name}/{folder.name}", folder, LM_STUDIO)


def _ggufs(repository: str, folder: Path, store: str) -> Iterator[StoredModel]:
    present = cache.gguf_files(folder)
    for model in gguf_names.models(present):
        tag = gguf_names.tag_of(model, {*present, *cache.listing(folder)})
        files = [*gguf_names.parts_of(model), *gguf_names.mmprojs(present, model)[:1]]
        yield _stored(f"{repository}:{tag}", folder / model, store, map(folder.joinpath, files))


def _stored(name: str, path: Path, store: str, files: Iterable[Path]) -> StoredModel:
    states = {file: file.stat() for file in sorted(files) if os.path.isfile(file)}
    size = sum(state.st_size for state in states.values())
    modified = max((state.st_mtime for state in states.values()), default=0.0)
    return StoredModel(name, path, store, (*states,), size, modified)
