"""The bytes behind a URL in a chat message."""

import base64
import os
import reprlib
from pathlib import Path
from urllib.parse import unquote, urlsplit

from foveal.errors import InputError

MAX_FETCH_BYTES = 256 << 20
FETCH_TIMEOUTS = {"image": 5, "video": 30}  # Seconds without a byte.


def read_video_url(url: str, allowed_folder: str) -> bytes | list[bytes]:
    """A video file, or the frames that a `data:video/jpeg` URL lists between commas."""
    header, _, frames = url.partition(",")
    if header.lower() == "data:video/jpeg;base64":
        return [decode_base64(unquote(frame)) for frame in frames.split(",")]
    return read_url(url, allowed_folder, "video")


def read_url(url: str, allowed_folder: str, modality: str = "image") -> bytes:
    scheme = url.partition(":")[0].lower()
    if scheme == "data":
        header, _, payload = url.partition(",")
        if not header.lower().endswith(";base64"):
            raise InputError("a data URL must be in base64")
        return decode_base64(unquote(payload))
    if scheme == "file":
        return _read_file(url, allowed_folder)
    if scheme in ("http", "https"):
        return _fetch(url, modality)
    raise InputError(f"{reprlib.repr(url)} is not an http, https, data or file URL")


def decode_base64(text: str) -> bytes:
    compact = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(compact + "=" * (-len(compact) % 4), validate=True)
    except ValueError as error:
        raise InputError(f"its base64 is invalid: {error}") from error


def _read_file(url: str, allowed_folder: str) -> bytes:
    if not allowed_folder:
        raise InputError("file URLs need allowed_local_media_path")
    try:
        path = Path(unquote(urlsplit(url).path)).resolve()
        if path.is_relative_to(Path(allowed_folder).resolve()):
            return path.read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"{url} cannot be read: {error}") from error
    raise InputError(f"{url} is outside allowed_local_media_path")


def _fetch(url: str, modality: str) -> bytes:
    from http.client import HTTPException
    from urllib.request import Request, urlopen

    try:
        variable = f"VLLM_{modality.upper()}_FETCH_TIMEOUT"
        timeout = float(os.environ.get(variable, FETCH_TIMEOUTS[modality]))
        with urlopen(Request(url, headers={"User-Agent": "foveal"}), timeout=timeout) as response:
            body: bytes = response.read(MAX_FETCH_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(f"{url} could not be fetched: {error}") from error
    if len(body) > MAX_FETCH_BYTES:
        raise InputError(f"{url} is larger than {MAX_FETCH_BYTES >> 20} MiB")
    return body
