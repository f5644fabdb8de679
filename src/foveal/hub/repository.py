"""A model's repository on the hub, through the hub's client."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal.errors import ModelError
from foveal.hub import cache


class DownloadError(ModelError):
    reason = ""


@dataclass(frozen=True)
class Repository:
    name: str
    cache_dir: str | None
    token: str | bool | None
    offline: bool = False  # Whatever would need the hub fails.

    def snapshot(self, revision: str | None) -> Path:
        """Has the client cache the revision's commit and its listing, and none of its files."""
        self._require_online()
        from huggingface_hub import snapshot_download
        from tqdm import tqdm

        class NoBar(tqdm):  # type: ignore[misc]
            def __init__(self, *arguments: Any, **keywords: Any) -> None:
                super().__init__(*arguments, **keywords | {"disable": True})

        where = self._where(revision)
        with self._explained(revision), _without_warnings(snapshot_download.__module__):
            folder = Path(snapshot_download(**where, allow_patterns=[], tqdm_class=NoBar))
            if not cache.listing(folder):  # The client falls back on a cached folder in silence.
                raise ConnectionError("the hub cannot be reached, or refuses access")
        return folder

    def download(self, snapshot: Path, names: Iterable[str]) -> None:
        """Fetches those of the files that the commit has and the snapshot lacks.

        The caller's thread does it, where Ctrl-C ends it and the client removes the partial file.
        The client's own pool of threads would first finish every file that it had begun.
        """
        if missing := cache.missing(snapshot, names):
            self._require_online()
            from huggingface_hub import hf_hub_download

            with self._explained(snapshot.name):
                cache.remove_abandoned(snapshot)
                for name in missing:
                    hf_hub_download(filename=name, **self._where(snapshot.name))

    def read_start(self, snapshot: Path, name: str, count: int) -> bytes:
        """The first bytes of a file, which are not cached."""
        from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url, timeout = (
            hf_hub_url(self.name, name, revision=snapshot.name),
            constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )
        headers = build_hf_headers(token=self.token) | {"Range": f"bytes=0-{count - 1}"}
        with (
            self._explained(snapshot.name),
            get_session().stream("GET", url, headers=headers, timeout=timeout) as response,
        ):
            hf_raise_for_status(response)
            return bytes(next(response.iter_bytes(count), b""))  # A mirror may send all the file.

    def _require_online(self) -> None:
        if self.offline:
            raise self._failure("a download is not allowed here; `foveal pull` makes one")

    def _failure(self, reason: str) -> DownloadError:
        failure = DownloadError(
            f"{self.name!r} is not a folder, is not in the cache, and could not be downloaded: "
            f"{reason}"
        )
        failure.reason = reason
        return failure

    def _where(self, revision: str | None) -> dict[str, Any]:
        own = {"repo_id": self.name, "cache_dir": self.cache_dir, "token": self.token}
        return {**own, "revision": revision}

    @contextlib.contextmanager
    def _explained(self, revision: str | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client raises its HTTP library's errors beside its own.
            raise self._failure(_reason(error, revision)) from error


@contextlib.contextmanager
def _without_warnings(module: str) -> Iterator[None]:
    logger = logging.getLogger(module)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _reason(error: Exception, revision: str | None) -> str:
    """Explains a failed download. The client's own error blames the connection for most causes."""
    from huggingface_hub import constants, errors

    is_wrapper = isinstance(error, errors.LocalEntryNotFoundError)
    cause = (error.__cause__ or error) if is_wrapper else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    if isinstance(cause, errors.GatedRepoError):
        return "it is gated. Ask for access on its page, then set HF_TOKEN or run `hf auth login`"
    if status in (401, 403, 404):  # The hub answers alike for private and missing models.
        what = f"the name and the revision {revision!r}" if revision else "the name"
        return f"the hub answered {status}. Check {what}; a private model needs HF_TOKEN"
    return " ".join(str(cause).split()) or type(cause).__name__
