"""One request of a benchmark, whichever dataset it comes from."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Media(NamedTuple):
    modality: str  # image or video
    url: str


@dataclass(frozen=True)
class Sample:
    prompt: str
    output_tokens: int
    media: Sequence[Media] = ()

    def messages(self) -> list[Any]:
        """A conversation of one turn. As in vLLM, the media follow the text."""
        parts = [{"type": f"{kind}_url", f"{kind}_url": {"url": url}} for kind, url in self.media]
        return [{"role": "user", "content": [{"type": "text", "text": self.prompt}, *parts]}]


def data_url(mime_type: str, *files: bytes) -> str:
    """Several files are the frames of a video."""
    return f"data:{mime_type};base64," + ",".join(base64.b64encode(f).decode() for f in files)
