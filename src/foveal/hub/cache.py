"""The hub's cache, read by its documented layout. The hub's client is slow to import."""

import os
from collections.abc import Iterable
from pathlib import Path

from foveal.hub.settings import Settings


def root(cache_dir: str | None) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(os.path.expanduser(cache_dir or HF_HUB_CACHE))


def repositories(cache_dir: str | None) -> list[str]:
    return ["/".join(folder.name.split("--")[1:]) for folder in root(cache_dir).glob("models--*")]


def find_snapshot(name: str, revision: str | None, cache_dir: str | None) -> Path:
    """The folder of a revision's files, which need not exist."""
    repository, revision = (
        root(cache_dir) / f"models--{name.replace('/', '--')}",
        revision or "main",
    )
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return repository / "snapshots" / commit


def listing(snapshot: Path) -> dict[str, int]:
    """The size of each file of the commit. It is empty unless the client has kept a list."""
    path = snapshot.parent.parent / "trees" / f"{snapshot.name}.json"
    if snapshot.parent.name != "snapshots":
        return {}
    files = Settings.read(path, required=False).section("files")
    return {name: files.section(name).get("size", 0) for name in files.values}


def missing(snapshot: Path, names: Iterable[str]) -> dict[str, int]:
    """The sizes of those of the files that the commit has and the snapshot lacks."""
    sizes = listing(snapshot)
    return {n: sizes[n] for n in names if n in sizes and not (snapshot / n).is_file()}


def has(file: Path) -> bool:
    """Whether a file at a folder's top exists, or is in its commit and yet to be downloaded."""
    return file.is_file() or file.name in listing(file.parent)


def may_lack(snapshot: Path, name: str) -> bool:
    """Whether a snapshot with no listing may lack a file that its commit has.

    The client marks each file that it asked for in vain. Only a download of all the small files
    brings `.gitattributes`, since no library asks for it by name.
    """
    mark = snapshot.parent.parent / ".no_exist" / snapshot.name / name
    return not any(map(Path.is_file, [snapshot / name, mark, snapshot / ".gitattributes"]))


def gguf_files(folder: Path) -> list[str]:
    """A split model may be in a folder of its own."""
    files = [*folder.glob("*.gguf"), *folder.glob("*/*-of-*.gguf")]
    return [file.relative_to(folder).as_posix() for file in files]


def remove_abandoned(snapshot: Path) -> None:
    """Deletes the partial files of downloads that were killed, which the client never reuses."""
    from filelock import FileLock, Timeout

    repository = snapshot.parent.parent
    for partial in repository.glob("blobs/*.*.incomplete"):
        lock = repository.parent / ".locks" / repository.name / f"{partial.name.split('.')[0]}.lock"
        try:
            with FileLock(lock, timeout=0):
                partial.unlink(missing_ok=True)
        except (Timeout, PermissionError):  # It is still being written, or is another user's.
            continue
