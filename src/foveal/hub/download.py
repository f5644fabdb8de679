"""Resolves a model's name to a local folder or GGUF file, and downloads its files if needed."""

import contextlib
import gc
import glob
import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from foveal.errors import ModelError
from foveal.hub import gguf_names
from foveal.hub.layout import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MISTRAL_CONFIG,
    MISTRAL_TOKENIZER,
    MODULES,
    NAMED_TEMPLATES,
    Layout,
)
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
    MODULES,
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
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
    """Returns a local folder or GGUF file as it is, else the hub's cache, else a download.

    A download has no code. `vet` gets its folder of small files first, and can raise to avoid
    downloading useless weights.
    """
    name, tag = _split_tag(name)
    wants_gguf = bool(tag) or (weights and layout.weights == "gguf")
    if os.path.exists(path := os.path.expanduser(name)):
        return _local(Path(path), tag, wants_gguf, layout)
    if name.endswith(gguf_names.SUFFIX) and not HUB_NAME.fullmatch(name):
        raise ModelError(f"there is no file {name!r}")
    if not HUB_NAME.fullmatch(name):
        raise ModelError(f"{name!r} is neither a folder nor a name on the hub, such as owner/model")
    repository = _Repository(name, cache_dir, token)
    download, cached = repository.download, _cached_snapshot(name, revision or "main", cache_dir)
    if layout.is_adapter(cached) and (cached / ADAPTER_WEIGHTS).is_file():
        return cached
    is_usable = _has_essentials(cached, weights, layout)
    is_named_gguf = name.lower().endswith("gguf") and layout.weights == "auto"
    if wants_gguf or (not is_usable and (is_named_gguf or _gguf_files(cached))):
        return _locate_gguf(repository, cached, revision, tag)
    if is_usable and _missing_files(cached, layout) == []:
        return cached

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
    if weights and layout.is_adapter(folder):
        return download(folder.name, [ADAPTER_WEIGHTS])
    listed = _listed(folder)
    has_gguf, has_own = (any(n.endswith(end) for n in listed) for end in (".gguf", ".safetensors"))
    if has_gguf and not has_own and layout.weights == "auto":
        return _locate_gguf(repository, cached, revision, tag)
    if vet:
        vet(folder)
    for files in layout.weight_choices(folder) if weights else ():
        folder = download(folder.name, [file.name for file in files])
        if (folder / files[0].name).is_file():
            break
    return folder


def locate_adapter(name: str, cache_dir: str | None, token: str | bool | None) -> Path:
    if os.path.isdir(path := os.path.expanduser(name)):
        return Path(path)
    if not HUB_NAME.fullmatch(name):
        raise ModelError(f"the adapter {name[:200]!r} is neither a folder nor a name on the hub")
    files, cached = [ADAPTER_CONFIG, ADAPTER_WEIGHTS], _cached_snapshot(name, "main", cache_dir)
    if all((cached / file).is_file() for file in files):
        return cached
    return _Repository(name, cache_dir, token).download(None, files)


def is_local(name: str) -> bool:
    return os.path.exists(os.path.expanduser(_split_tag(name)[0]))


def _split_tag(name: str) -> tuple[str, str | None]:
    """As in owner/model:Q4_K_M."""
    place, _, tag = name.rpartition(":")
    has_tag = place and "/" not in tag and not os.path.exists(os.path.expanduser(name))
    return (place, tag) if has_tag else (name, None)


def _local(path: Path, tag: str | None, wants_gguf: bool, layout: Layout) -> Path:
    if path.is_dir():
        names = _gguf_files(path)
        if wants_gguf or (names and not any(path.glob("*.safetensors"))):
            return path / gguf_names.choose_model(names, tag, str(path))
        return path
    if (
        tag
        or path.suffix in (".json", ".safetensors", ".bin")
        or layout.weights not in ("auto", "gguf")
    ):
        raise ModelError(
            f"{str(path)!r} is a file; name the folder with the config and the safetensors"
        )
    return path


def _gguf_files(folder: Path) -> list[str]:
    """A split model may be in a folder of its own."""
    files = [*folder.glob("*.gguf"), *folder.glob("*/*-of-*.gguf")]
    return [file.relative_to(folder).as_posix() for file in files]


def _locate_gguf(
    repository: "_Repository", cached: Path, revision: str | None, tag: str | None
) -> Path:
    """Downloads one mmproj and one quantization, which comes last to show that all is there."""

    def choose(names: list[str]) -> list[str]:
        model = gguf_names.choose_model(names, tag, repository.name, gguf_names.USUAL_TAG)
        return gguf_names.parts_of(model)

    with contextlib.suppress(ModelError):
        parts = choose(names := _listed(cached) or _gguf_files(cached))
        if all((cached / part).is_file() for part in parts):
            if (towers := gguf_names.mmprojs(names)) and not gguf_names.mmprojs(
                _gguf_files(cached)
            ):
                with contextlib.suppress(ModelError):  # Text needs no mmproj.
                    repository.download(cached.name, [glob.escape(towers[0])])
            return cached / parts[0]
    parts = choose(names := repository.files(revision))
    for files in filter(None, (gguf_names.mmprojs(names)[:1], parts)):
        folder = repository.download(revision, [*map(glob.escape, files)])
    return folder / parts[0]


@dataclass(frozen=True)
class _Repository:
    name: str
    cache_dir: str | None
    token: str | bool | None

    def files(self, revision: str | None) -> list[str]:
        from huggingface_hub import list_repo_files

        with self._explained(revision):
            return list_repo_files(self.name, revision=revision, token=self.token)

    def download(self, revision: str | None, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        with self._explained(revision):
            folder = snapshot_download(
                self.name,
                revision=revision,
                cache_dir=self.cache_dir,
                token=self.token,
                allow_patterns=patterns,
            )
        gc.collect()  # The client leaves its progress bars open, to redraw over later output.
        return Path(folder)

    @contextlib.contextmanager
    def _explained(self, revision: str | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client raises its HTTP library's errors beside its own.
            raise ModelError(
                f"{self.name!r} is not a folder, is not in the cache, and could not be downloaded: "
                f"{_reason(error, revision)}"
            ) from error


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
    if not (names := _listed(snapshot)):
        return None
    patterns = [*SMALL_FILES, *layout.older_tokenizer_files(snapshot)]
    return [
        name
        for name in names
        if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)
        and not (snapshot / name).is_file()
    ]


def _listed(snapshot: Path) -> list[str]:
    listing = snapshot.parents[1] / "trees" / f"{snapshot.name}.json"
    return [*Settings.read(listing, required=False).section("files").values]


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
