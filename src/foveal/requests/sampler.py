"""Turns a sequence's sampling parameters and history into the draw of its next token."""

import copy
import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import numpy as np

from foveal.backends.backend import NO_EDITS, Draw, LogitEdits
from foveal.constraints.reasoning import ThinkingBudget
from foveal.sampling_params import SamplingParams

MAX_BIAS = 100.0


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so no batching or retry can change it."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def _only(token_ids: list[int]) -> LogitEdits:
    return NO_EDITS._replace(allowed=np.unique(np.array(token_ids, np.int32)))


def _repeats(token_ids: list[int], size: int) -> list[int]:
    """The tokens that would complete a run of `size` which these tokens have already."""
    ids = np.array(token_ids, np.int32)
    starts = np.arange(max(0, len(ids) - size + 1))
    for offset in reversed(range(size - 1)):
        if not len(starts):
            break
        starts = starts[ids[starts + offset] == ids[offset - size + 1]]
    repeats: list[int] = ids[starts + size - 1].tolist() if len(starts) else []
    return repeats


class _History:
    """The distinct tokens of one choice, kept up to date so that a step need not read them all."""

    def __init__(self, prompt_ids: frozenset[int], length: int) -> None:
        self._prompt_ids, self.length = prompt_ids, length
        self.repeated = array("i", prompt_ids)  # The tokens of the prompt and of the output.
        self.answered, self.counts = array("i"), array("i")  # The output's, and how often.
        self._places: dict[int, int] = {}  # Each token's index in those two.

    def extend(self, token_ids: Iterable[int]) -> None:
        for token in token_ids:
            if token not in self._places:
                self._places[token] = len(self.answered)
                self.answered.append(token)
                self.counts.append(0)
                if token not in self._prompt_ids:
                    self.repeated.append(token)
            self.counts[self._places[token]] += 1
            self.length += 1

    def copy(self) -> "_History":
        twin = copy.copy(self)
        twin.repeated, twin.answered, twin.counts = (
            self.repeated[:],
            self.answered[:],
            self.counts[:],
        )
        twin._places = self._places.copy()
        return twin


class Sampler:
    """A draw follows from the tokens so far, so asking for it again gives the same one."""

    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        prompt_ids: list[int],
        stop_ids: Collection[int],
        bad_words: Sequence[list[int]],
        thinking: ThinkingBudget | None = None,
        format_edits: Callable[[list[int], int], LogitEdits] | None = None,
    ) -> None:
        """The model's `format_edits` give way to a request that says which tokens may come."""
        self._thinking = thinking
        self._params = p = params
        self._seed = seed
        self._prompt_length = len(prompt_ids)
        self._stop_ids = stop_ids
        self._bad_words = bad_words
        self._opening = [*map(_only, p.opening or ())]
        self._allowed = _only(p.allowed_token_ids) if p.allowed_token_ids else None
        self._format_edits = None if p.structured_outputs else format_edits
        biases = (params.logit_bias or {}).items()
        self._bias = {id_: min(max(bias, -MAX_BIAS), MAX_BIAS) for id_, bias in biases}
        self._repeats = p.repetition_penalty != 1
        self._counts = bool(p.frequency_penalty or p.presence_penalty)
        self._top_k = min(max(p.top_k, 0), 2**31)
        rules = thinking, bad_words, biases, p.min_tokens, p.no_repeat_ngram_size
        limits = self._opening, self._allowed, self._format_edits
        self._may_edit = any((*rules, *limits, self._repeats, self._counts))
        distinct = frozenset(prompt_ids if self._repeats else ())
        self._histories = defaultdict[int, _History](partial(_History, distinct, len(prompt_ids)))

    def draws(self, choice: int, token_ids: list[int], drafts: list[int]) -> list[Draw]:
        """The draw after the last token, and the one after each draft token."""
        history = None
        if self._repeats or self._counts:
            history = self._histories[choice]
            history.extend(token_ids[history.length :])
        draws = [self._draw(choice, token_ids, history)]
        if drafts:
            token_ids, history = token_ids.copy(), history and history.copy()
        for draft in drafts:
            token_ids.append(draft)
            if history:
                history.extend([draft])
            draws.append(self._draw(choice, token_ids, history))
        return draws

    def _draw(self, choice: int, token_ids: list[int], history: _History | None) -> Draw:
        p = self._params
        point = uniform(self._seed, choice, len(token_ids)) if p.temperature else 0.0
        edits = self._edits(token_ids, history) if self._may_edit else None
        return Draw(p.temperature, p.min_p, self._top_k, p.top_p, point, edits)

    def _edits(self, token_ids: list[int], history: _History | None) -> LogitEdits | None:
        p, answered = self._params, len(token_ids) - self._prompt_length
        if self._thinking and (forced := self._thinking.forced(token_ids)) is not None:
            return _only([forced])
        too_short = answered < p.min_tokens
        banned = _repeats(token_ids, p.no_repeat_ngram_size) if p.no_repeat_ngram_size else []
        limit = self._opening[answered] if answered < len(self._opening) else self._allowed
        if self._format_edits and not limit:
            limit = self._format_edits(token_ids, self._prompt_length)
        if not (banned or self._bad_words or too_short or self._bias or history):
            return limit
        banned += [
            word[-1]
            for word in self._bad_words
            if len(word) == 1
            or (len(word) <= answered + 1 and token_ids[1 - len(word) :] == word[:-1])
        ]
        if too_short:
            banned += self._stop_ids
        edits = (limit or NO_EDITS)._replace(repetition_penalty=p.repetition_penalty)
        if bias := self._bias | dict.fromkeys(banned + edits.biased.tolist(), -np.inf):
            edits = edits._replace(
                biased=np.fromiter(bias, np.int32), bias=np.fromiter(bias.values(), np.float32)
            )
        if history and self._repeats:
            edits = edits._replace(repeated=np.array(history.repeated))
        if history and self._counts:
            penalty = np.array(history.counts) * float(p.frequency_penalty) + p.presence_penalty
            edits = edits._replace(
                penalized=np.array(history.answered), penalty=penalty.astype(np.float32)
            )
        return edits
