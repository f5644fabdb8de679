"""Turns a sequence's sampling parameters and history into the draw of its next token."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from foveal.backends.ops import Draw, LogitEdits
from foveal.sampling_params import SamplingParams

MAX_BIAS = 100.0


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so no batching or retry can change it."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


class Sampler:
    """Holds no state of its own: everything follows from the tokens so far."""

    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        prompt_length: int,
        stop_ids: Collection[int],
        bad_words: Sequence[list[int]],
    ) -> None:
        self._params = params
        self._seed = seed
        self._prompt_length = prompt_length
        self._stop_ids = stop_ids
        self._bad_words = bad_words
        allowed = params.allowed_token_ids
        self._allowed = None if allowed is None else np.unique(np.array(allowed, np.int32))
        biases = (params.logit_bias or {}).items()
        self._bias = {id_: min(max(bias, -MAX_BIAS), MAX_BIAS) for id_, bias in biases}

    def draw(self, choice: int, token_ids: list[int]) -> Draw:
        p = self._params
        point = uniform(self._seed, choice, len(token_ids)) if p.temperature else 0.0
        top_k = min(max(p.top_k, 0), 2**31)
        return Draw(p.temperature, p.min_p, top_k, p.top_p, point, self._edits(token_ids))

    def _edits(self, token_ids: list[int]) -> LogitEdits | None:
        p = self._params
        too_short = len(token_ids) - self._prompt_length < p.min_tokens
        repeats = p.repetition_penalty != 1
        counts = bool(p.frequency_penalty or p.presence_penalty)
        restricted = self._allowed is not None or self._bad_words or too_short
        if not (restricted or self._bias or repeats or counts):
            return None

        output = token_ids[self._prompt_length :]
        banned = [
            word[-1]
            for word in self._bad_words
            if len(word) == 1 or output[1 - len(word) :] == word[:-1]
        ]
        if too_short:
            banned += self._stop_ids
        bias = self._bias | dict.fromkeys(banned, -np.inf)
        seen = Counter(output if counts else ())
        return LogitEdits(
            allowed=self._allowed,
            biased=np.fromiter(bias, np.int32),
            bias=np.fromiter(bias.values(), np.float32),
            repeated=np.fromiter(set(token_ids if repeats else ()), np.int32),
            repetition_penalty=p.repetition_penalty,
            penalized=np.fromiter(seen, np.int32),
            penalty=np.fromiter(
                (n * p.frequency_penalty + p.presence_penalty for n in seen.values()), np.float32
            ),
        )
