"""Splits a streamed answer into reasoning, content and tool calls, however it is chunked."""

from dataclasses import dataclass, field

from foveal.constraints.reasoning import CLOSE, OPEN, Thought
from foveal.parsers.tool_calls import Call, CallFormat
from foveal.requests.detokenizer import overlap


@dataclass
class Piece:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class Splitter:
    """Parses one answer, chunk by chunk. Whitespace next to a marker is dropped with it."""

    def __init__(self, thought: Thought, calls: CallFormat | None) -> None:
        self._thought = thought
        self._calls = calls
        self._held = ""
        self._trims = thought == "open"  # A marker came last, so leading whitespace is dropped.

    def feed(self, text: str, is_last: bool, is_cut: bool = False) -> Piece:
        """Parses the next chunk. If the answer `is_cut` short, a partial last marker is dropped."""
        is_whole = is_last and not is_cut
        self._held += text
        piece = Piece()
        if self._thought == "possible":
            start = self._held.lstrip()
            if start.startswith(OPEN):
                self._thought, self._held, self._trims = "open", start.removeprefix(OPEN), True
            elif is_whole or (is_last and not start) or not OPEN.startswith(start):
                self._thought = "closed"
        if self._thought == "open":
            piece.reasoning = self._take_up_to(CLOSE, is_whole)
            if (rest := self._held.lstrip()).startswith(CLOSE):
                self._thought, self._held, self._trims = "closed", rest.removeprefix(CLOSE), True
        if self._thought == "closed":
            piece.content = self._take_up_to(self._calls.opener if self._calls else "", is_whole)
            # A call can be recognized only once it is whole, so calls come with the last piece.
            for part in self._calls.read(self._held, is_cut) if self._calls and is_last else ():
                if isinstance(part, str):
                    piece.content += part
                else:
                    piece.calls.append(part)
        return piece

    def _take_up_to(self, marker: str, is_whole: bool) -> str:
        """Takes the held text that is sure to precede the marker and its leading whitespace."""
        text = self._held.lstrip() if self._trims else self._held
        self._trims = self._trims and not text
        if marker and (end := text.find(marker)) >= 0:
            taken = text[:end].rstrip()
        elif marker and not is_whole:
            taken = text[: len(text) - overlap(text, marker)].rstrip()
        else:
            taken = text
        self._held = text[len(taken) :]
        return taken
