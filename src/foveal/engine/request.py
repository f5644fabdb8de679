"""A request in flight: makes its sequences' chunks, and gathers their results."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from foveal.arrays import Floats, Indices
from foveal.engine.choice import Choice
from foveal.engine.sequence import Sequence
from foveal.errors import InputError
from foveal.outputs import Logprob, Logprobs, RequestMetrics, RequestOutput
from foveal.prompts.processor import Prompt
from foveal.prompts.tokenizer import Tokenizer
from foveal.runner.runner import Chunk, ChunkResult, TokenScore
from foveal.runner.sampler import Sampler
from foveal.sampling_params import RequestOutputKind, SamplingParams


@dataclass(frozen=True)
class Rules:
    """What the model and the engine's options mean for every request."""

    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    vocab_size: int
    max_length: int
    max_logprobs: int

    def checked(self, params: SamplingParams) -> SamplingParams:
        """A private copy, checked again: the caller may have changed fields, or may yet."""
        if not isinstance(params, SamplingParams):
            raise InputError(f"expected SamplingParams, not {type(params).__name__}")
        params = replace(params)
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            if (largest := max(getattr(params, name) or [0])) >= self.vocab_size:
                raise InputError(f"{name} has id {largest}, beyond the {self.vocab_size} tokens")
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name)) is not None:
                count = self.vocab_size if count == -1 else min(count, self.vocab_size)
                if 0 <= self.max_logprobs < count:
                    raise InputError(
                        f"{name} asks for {count}; max_logprobs is {self.max_logprobs}"
                    )
                setattr(params, name, count)
        self.bad_word_ids(params)
        return params

    def bad_word_ids(self, params: SamplingParams) -> list[list[int]]:
        """Each word as it is spelled at the start of a text, and after a space."""
        words = (word.lstrip() or word for word in params.bad_words or ())
        spellings = (self.tokenizer.encode(s + word, False) for word in words for s in ("", " "))
        return [ids for ids in spellings if ids and max(ids) < self.vocab_size]


class Request:
    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        rules: Rules,
        seed: int,
        order: tuple[int, int],
    ) -> None:
        self.id = request_id
        self._prompt = prompt
        self._params = params
        self._tokenizer = rules.tokenizer
        self._metrics = RequestMetrics(arrival_time=time.time(), queued_ts=time.monotonic())
        self._num_cached_tokens = 0
        self._changed: dict[int, Choice] = {}
        self._prompt_logprobs: list[Logprobs | None] | None = None
        self._prompt_reported = False

        length = len(prompt.token_ids)
        eos_ids = frozenset[int]() if params.ignore_eos else rules.eos_ids
        stop_ids = eos_ids.union(params.stop_token_ids or ())
        self._sampler = Sampler(params, seed, length, stop_ids, rules.bad_word_ids(params))
        max_tokens = min(params.max_tokens or rules.max_length, rules.max_length - length)
        self.choices = []
        for i in range(params.n):
            sequence = Sequence(
                list(prompt.token_ids), prompt.media, prompt.cache_salt, (*order, i)
            )
            self.choices.append(Choice(i, sequence, params, rules.tokenizer, eos_ids, max_tokens))
        if params.prompt_logprobs is not None:
            # The cache holds no logits, so the first choice computes the whole prompt.
            self._prompt_logprobs = [None]
            self.choices[0].sequence.reads_cache = False

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def chunk(self, choice: Choice, count: int, embeddings: Mapping[str, Floats]) -> Chunk:
        sequence = choice.sequence
        start, end = sequence.num_computed, sequence.num_computed + count
        chunk = Chunk(sequence.token_ids[start:end], start, sequence.block_ids)
        if self._prompt.positions:
            chunk.positions = self._prompt.positions[start:end]
        if start < len(self._prompt.token_ids):
            chunk.embeddings = self._embeddings(start, end, embeddings)
        if end == len(sequence.token_ids):
            chunk.draw = self._sampler.draw(choice.index, sequence.token_ids)
            chunk.top_logprobs = self._params.logprobs
        if not sequence.reads_cache:
            chunk.following_ids = self._prompt.token_ids[start + 1 : end + 1]
            chunk.top_prompt_logprobs = self._params.prompt_logprobs or 0
        return chunk

    def accept(self, choice: Choice, chunk: Chunk, result: ChunkResult) -> None:
        if result.prompt_scores and self._prompt_logprobs:
            # After a preemption, this writes the same values over those that were there.
            self._prompt_logprobs[chunk.start + 1 :] = map(self._logprobs, result.prompt_scores)
        if result.token is None:
            return
        sequence = choice.sequence
        sequence.reads_cache = True
        if choice.index == 0 and len(sequence.token_ids) == len(self._prompt.token_ids):
            self._num_cached_tokens = sequence.num_cached
        self._changed[choice.index] = choice
        if result.token < 0:
            choice.finish("error")
            return
        choice.append(result.token, self._logprobs(result.score) if result.score else None)
        metrics = self._metrics
        metrics.last_token_ts = time.monotonic()
        metrics.num_generation_tokens += 1
        if metrics.num_generation_tokens == 1:
            metrics.first_token_ts = metrics.last_token_ts
            metrics.first_token_latency = metrics.first_token_ts - metrics.queued_ts

    def abort(self, choice: Choice) -> None:
        choice.finish("abort")
        self._changed[choice.index] = choice

    def take_output(self) -> RequestOutput | None:
        """What there is to report since the last call, in the form that `output_kind` asks."""
        kind, finished = self._params.output_kind, self.finished
        if not self._changed or (kind is RequestOutputKind.FINAL_ONLY and not finished):
            return None
        delta = kind is RequestOutputKind.DELTA
        choices = [self._changed[i] for i in sorted(self._changed)] if delta else self.choices
        self._changed.clear()
        prompt_logprobs = None
        if self.choices[0].sequence.reads_cache and not (delta and self._prompt_reported):
            prompt_logprobs, self._prompt_reported = self._prompt_logprobs, True
        return RequestOutput(
            request_id=self.id,
            prompt=self._prompt.text,
            prompt_token_ids=self._prompt.token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=[choice.output(delta) for choice in choices],
            finished=finished,
            metrics=replace(self._metrics),
            num_cached_tokens=self._num_cached_tokens,
        )

    def _embeddings(
        self, start: int, end: int, encoded: Mapping[str, Floats]
    ) -> list[tuple[Indices, Floats]]:
        """The images' embeddings for tokens `start` to `end`, which may cut through an image."""
        pieces = []
        for image in self._prompt.media:
            if image.start < end and start < image.end:
                positions = np.flatnonzero(image.is_embedding).astype(np.int32) + image.start
                first, last = np.searchsorted(positions, [start, end])
                pieces.append((positions[first:last] - start, encoded[image.key][first:last]))
        return pieces

    def _logprobs(self, score: TokenScore) -> Logprobs:
        def entry(token: int, logprob: float, rank: int) -> Logprob:
            text = self._tokenizer.decode(token) if self._params.detokenize else None
            return Logprob(logprob, rank, text)

        logprobs = {score.token: entry(score.token, score.logprob, score.rank)}
        for rank, (token, logprob) in enumerate(score.top, start=1):
            if token != score.token:
                logprobs[token] = entry(token, logprob, rank)
        return logprobs
