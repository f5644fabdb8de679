"""Splits a streamed answer into reasoning, content and tool calls, however it is chunked."""

from collections.abc import Sequence
from contextlib import suppress

from foveal.constraints.reasoning import HARMONY, THINK, Markers, Reasoning, Thought
from foveal.parsers.calls.base import CallFormat
from foveal.parsers.calls.harmony import read_messages
from foveal.parsers.reader import SPACE, Call, Cut, Parser, Piece, Reader
from foveal.prompts.tokenizer import Tokenizer


def hides_markers(
    tokenizer: Tokenizer, reasoning: Reasoning | None, calls: CallFormat | None
) -> bool:
    """Whether skipping special tokens would take away what a splitter looks for."""
    markers = [calls.opener, *calls.other_markers] if calls else []
    markers += [reasoning.markers.close] if reasoning else []
    return not set(markers).isdisjoint(tokenizer.all_special_tokens)


class Splitter:
    """Parses one answer, chunk by chunk. Whitespace next to a marker is dropped with it."""

    def __init__(
        self, thought: Thought, calls: CallFormat | None, markers: Markers = THINK
    ) -> None:
        self._reader = Reader()
        self._parser = self._parse(thought, calls, markers)

    @classmethod
    def after(
        cls, prompt_ids: Sequence[int], reasoning: Reasoning | None, calls: CallFormat | None = None
    ) -> "Splitter":
        return (
            cls(reasoning.thought(prompt_ids), calls, reasoning.markers)
            if reasoning
            else cls("closed", calls)
        )

    @property
    def has_calls(self) -> bool:
        return self._reader.calls > 0

    def feed(self, text: str, is_last: bool, is_cut: bool = False) -> Piece:
        """Parses the next chunk. If the answer `is_cut` short, a partial last marker is dropped."""
        reader = self._reader
        reader.text += text
        reader.is_last, reader.is_cut, reader.piece = is_last, is_last and is_cut, Piece()
        with suppress(Cut):
            next(self._parser, None)
        return reader.piece

    def _parse(self, thought: Thought, calls: CallFormat | None, markers: Markers) -> Parser[None]:
        reader = self._reader
        if markers is HARMONY:
            return (yield from read_messages(reader, thought, takes_calls=calls is not None))
        if thought == "open" or (thought == "possible" and (yield from self._opens(markers))):
            yield from reader.run(SPACE)
            ends = (markers.close, calls.opener) if calls and calls.opener else (markers.close,)
            if (yield from reader.until(ends, reader.reasoning)) in ends[1:] and calls:
                yield from self._end_thought(calls, markers)
            else:
                yield from reader.accept(markers.close)
                yield from reader.run(SPACE)
            if markers.around_answer and (yield from reader.accept(markers.around_answer[0])):
                yield from reader.until(markers.around_answer[1:], reader.content)
                yield from reader.accept(*markers.around_answer[1:])
        yield from calls.read(reader) if calls else reader.until((), reader.content)

    def _end_thought(self, calls: CallFormat, markers: Markers) -> Parser[None]:
        """Reads the rest of a thought that has a call's opener in it.

        A model may make its calls before it closes the thought. If they are the last thing in the
        whole answer, they are calls. Otherwise it only thought of them.
        """
        reader, parts = self._reader, list[str]()
        try:
            yield from reader.until((markers.close,), parts.append)
            yield from reader.accept(markers.close)
            yield from reader.run(SPACE)
        except Cut:
            reader.reasoning("".join(parts))
            raise
        thought, found = "".join(parts), list[Call]()
        while reader.at == len(reader.text) and not reader.is_cut and calls.opener in thought:
            before, opener, rest = thought.rpartition(calls.opener)
            piece = Splitter("closed", calls).feed(opener + rest, is_last=True)
            if piece.content or not piece.calls:
                break
            thought, found = before.rstrip(), piece.calls + found
        reader.reasoning(thought)
        for call in found:
            reader.call(call.name)
            reader.arguments(call.arguments)

    def _opens(self, markers: Markers) -> Parser[bool]:
        reader = self._reader
        if (yield from reader.run(SPACE)) and reader.is_last and reader.at == len(reader.text):
            reader.at = 0  # An answer of whitespace alone is content, even if it was cut.
            return False
        reader.at = 0
        return bool((yield from reader.accept(markers.open)))
