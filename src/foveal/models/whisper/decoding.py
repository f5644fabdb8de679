"""The format of Whisper's answers: a header of special tokens, and then text with or without times.

    <|startoftranscript|><|en|><|transcribe|><|notimestamps|> Text.<|endoftext|>
    <|startoftranscript|><|en|><|transcribe|><|0.00|> One.<|1.50|><|1.50|> Two.<|3.00|><|endoftext|>

An English-only model has no language and no task in its header.
"""

from collections.abc import Iterable
from itertools import dropwhile

import numpy as np

from foveal.backends.backend import NO_EDITS, LogitEdits
from foveal.errors import ModelError
from foveal.models.base import Decoding
from foveal.models.files import ModelFiles

MULTILINGUAL_TOKENS = 51865  # An English-only vocabulary has one fewer.


def token_id(files: ModelFiles, name: str) -> int:
    if len(ids := files.tokenizer.encode(f"<|{name}|>", False)) != 1:
        raise ModelError(f"the tokenizer lacks Whisper's token <|{name}|>")
    return ids[0]


class Format:
    """Tokens go in this order: text, the end, the header's with the start first, and times."""

    def __init__(self, files: ModelFiles) -> None:
        names = "endoftext", "startoftranscript", "translate", "transcribe", "notimestamps"
        self._end, self._start, *tasks, self._no_times = (token_id(files, n) for n in names)
        self._times = times = range(self._no_times + 1, files.config.width("vocab_size"))
        # Older checkpoints have no generation_config.json, and keep its keys in the config.
        settings = files.config.overridden(files.generation.values)
        is_multilingual = settings.get("is_multilingual", times.stop >= MULTILINGUAL_TOKENS)
        languages = range(self._start + 1, min(tasks))
        self._header = dict.fromkeys(languages, _only(tasks))  # The edits after each token.
        if is_multilingual:
            self._header[self._start] = _only(languages)
        first_times = times[: settings.get("max_initial_timestamp_index", 50) + 1]
        self._first_time = _only(first_times)
        self._time_or_none = _only([self._no_times, *first_times])

        never, not_first = (
            {id_ for id_ in settings.sizes(key, []) if id_ < self._start}
            for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        # The times come last, so that a slice can let the later ones through.
        self._text = _all_but([*never, *range(self._start, times.stop)])
        self._first_text = _all_but([*never | not_first, *range(self._start, times.stop)])

    def __call__(self, token_ids: list[int], prompt_length: int) -> LogitEdits:
        header = token_ids[-token_ids[::-1].index(self._start) - 1 :]
        said = [*dropwhile(range(self._start, self._times.start).__contains__, header)]
        last = header[-len(said) - 1]
        if last == self._no_times:
            return self._text if said else self._first_text
        if said:
            return self._timed(said)
        # A prompt that has a whole header but for <|notimestamps|> asks for times.
        wants_times = len(token_ids) == prompt_length and last != self._start
        return self._header.get(last, self._first_time if wants_times else self._time_or_none)

    def _timed(self, said: list[int]) -> LogitEdits:
        """A time opens and closes each piece of text, and times never go back."""
        times = self._times
        latest = next((id_ for id_ in reversed(said) if id_ in times), times.start - 1)
        if said[-1] not in times:
            count = len(self._text.biased) - (times.stop - 1 - latest)
            banned, bias = self._text.biased[:count], self._text.bias[:count]
            return NO_EDITS._replace(biased=banned, bias=bias, pooled_from=times.start)
        if len(said) == 1 or said[-2] in times:
            return self._text
        return _only([self._end, *range(latest, times.stop)])._replace(pooled_from=times.start)


def read_decoding(files: ModelFiles) -> Decoding:
    """Without a list of alignment heads, the upper half of the layers serve, as in the original."""
    layers, heads = map(files.config.count, ("decoder_layers", "decoder_attention_heads"))
    every = [[layer, head] for layer in range(layers) for head in range(heads)]
    listed = files.generation.get("alignment_heads", list[list[int]]())
    # A distilled or pruned model often keeps the list of the one that it was made from.
    chosen = listed if listed and all(each in every for each in listed) else None
    pairs = chosen or every[layers // 2 * heads :]
    return Decoding(Format(files), [(int(layer), int(head)) for layer, head in pairs])


def _only(ids: Iterable[int]) -> LogitEdits:
    return NO_EDITS._replace(allowed=np.fromiter(ids, np.int32))


def _all_but(ids: list[int]) -> LogitEdits:
    bias = np.full(len(ids), -np.inf, np.float32)
    return NO_EDITS._replace(biased=np.array(ids, np.int32), bias=bias)
