"""The model of `foveal chat --url`, which is behind any server with OpenAI's API."""

import base64
import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from foveal.errors import FovealError, InputError
from foveal.media.kinds import has_pages


class RemoteModel:
    def __init__(
        self, url: str, name: str | None, key: str | None, sampling: dict[str, Any]
    ) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise InputError(f"--url must start with http:// or https://, unlike {url!r}")
        self._url, self._key = url.rstrip("/"), key or os.environ.get("VLLM_API_KEY")
        with self._explained():
            self._url += "" if urlsplit(self._url).path else "/v1"
            with self._open("/models") as reply:
                first = json.load(reply)["data"][0]["id"]
        self._fields = {"model": name or first, "stream": True, **sampling}

    def __call__(self, messages: list[Any]) -> Generator[tuple[str, str, str | None], None, None]:
        body, reason = self._fields | {"messages": [*map(_as_json, messages)]}, None
        with self._explained(), self._open("/chat/completions", body) as reply:
            for line in reply:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    if "error" in (chunk := json.loads(line[5:])):
                        raise FovealError(f"the server failed: {_message(chunk)}")
                    for choice in chunk["choices"]:
                        delta, reason = choice["delta"], choice.get("finish_reason")
                        thought = delta.get("reasoning") or delta.get("reasoning_content")
                        yield thought or "", delta.get("content") or "", reason
        if reason is None:
            raise FovealError("the server ended the answer before its end")

    def _open(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self._url + path, data, {"Content-Type": "application/json"}
        )
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        return urllib.request.urlopen(request)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FovealError:
            raise
        except urllib.error.HTTPError as error:
            cause = "it needs the right --api-key" if error.code == 401 else error.reason
            with error, suppress(ValueError, LookupError, TypeError):
                cause = _message(json.load(error))
            raise FovealError(f"{self._url} answered {error.code}: {cause}") from None
        except (OSError, http.client.HTTPException) as error:
            raise FovealError(
                f"{self._url} cannot be reached: {getattr(error, 'reason', error)}"
            ) from None
        except (ValueError, LookupError, TypeError) as error:
            raise FovealError(f"{self._url} does not speak OpenAI's API: {error!r}") from None


def _message(body: Any) -> str:
    """A server's words must not drive the terminal."""
    return repr(str(body["error"]["message"]))[1:-1]


def _as_json(message: dict[str, Any]) -> dict[str, Any]:
    def part(given: dict[str, Any]) -> dict[str, Any]:
        if given["type"] == "text":
            return given
        if given["type"] == "video":
            return {"type": "video_url", "video_url": {"url": _url("video/mp4", given["video"])}}
        if has_pages(data := given["file"]["file_data"]):
            name = os.path.basename(given["file"]["filename"])
            return {
                "type": "file",
                "file": {"filename": name, "file_data": _url("application/pdf", data)},
            }
        return {"type": "image_url", "image_url": {"url": _url("image/jpeg", data)}}

    content = message["content"]
    return message if isinstance(content, str) else message | {"content": [*map(part, content)]}


def _url(usual_type: str, data: bytes) -> str:
    """Servers know a file by its content, and ask only for a type of the right kind."""
    return f"data:{usual_type};base64,{base64.b64encode(data).decode()}"
