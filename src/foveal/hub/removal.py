"""Deletes a model from the hub's cache. The hub's client knows which files are shared."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from foveal.errors import ModelError
from foveal.hub import cache, names, stores

REMEDIES = {stores.OLLAMA: "`ollama rm` deletes it", stores.LM_STUDIO: "delete it there"}


class Removal(NamedTuple):
    name: str
    cache_dir: str | None

    @classmethod
    def of(cls, asked: str, cache_dir: str | None) -> "Removal":
        """Refuses to guess which of a repository's models is meant."""
        models = {model.name: model for model in stores.stored_models(cache_dir)}
        known = {*models, *cache.repositories(cache_dir)}
        if not (name := names.match(asked, known)):
            raise ModelError(f"{asked!r} is not in the cache{names.did_you_mean(asked, known)}")
        if name in models and (store := models[name].store) != stores.HUB:
            raise ModelError(f"{name} belongs to {store}; {REMEDIES[store]}")
        inside = [model.name for model in stores.in_hub(name, cache_dir)]
        if name not in inside and len(inside) > 1:
            raise ModelError(f"{name} holds several models; name one of {', '.join(inside)}")
        return cls(name, cache_dir)

    def carry_out(self) -> int:
        """Returns the bytes that are freed."""
        repository = self.name.partition(":")[0]
        main = cache.find_snapshot(repository, None, self.cache_dir)
        models = {m.name: m.files for m in stores.in_hub(repository, self.cache_dir)}
        snapshots, own = [*main.parent.glob("*/")], models.pop(self.name, None)
        if own and (models or self.name != repository):
            files = [file.relative_to(main) for file in {*own}.difference(*models.values())]
            apart = [_set_apart(snapshot, files) for snapshot in snapshots]
            is_last = not any(file.is_file() for each in snapshots for file in each.rglob("*"))
            snapshots = apart + snapshots * is_last
        return _delete(main.parent.parent, snapshots)


def _set_apart(snapshot: Path, files: list[Path]) -> Path:
    """The client deletes only whole revisions, so these files become one."""
    (apart := snapshot.with_name(f"{snapshot.name}-deleted")).mkdir(exist_ok=True)
    for file in files:
        if (snapshot / file).is_file():
            (apart / file).parent.mkdir(parents=True, exist_ok=True)
            (snapshot / file).replace(apart / file)
    return apart


def _delete(repository: Path, snapshots: list[Path]) -> int:
    from huggingface_hub import scan_cache_dir

    scan = scan_cache_dir(repository.parent)
    # Another repository may have the same commit, and the client would go by that alone.
    own = frozenset(each for each in scan.repos if each.repo_path.name == repository.name)
    if own and snapshots:
        deletion = replace(scan, repos=own).delete_revisions(*(each.name for each in snapshots))
        deletion.execute()
        if left := [*filter(Path.exists, snapshots)]:  # The client only logs a failure.
            raise ModelError(f"{left[0]} could not be deleted")
        return deletion.expected_freed_size
    # The client passes over a repository that is empty or damaged.
    is_whole = {*snapshots} >= {*repository.glob("snapshots/*/")}
    folders = [*filter(Path.exists, [repository] if is_whole else snapshots)]
    size = sum(file.lstat().st_size for folder in folders for file in folder.rglob("*"))
    for folder in folders:
        shutil.rmtree(folder)
    return size
