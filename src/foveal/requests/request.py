"""A request in flight: makes its sequences' chunks, and gathers their results."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from foveal.lora.request import LoRARequest
from foveal.outputs import FinishReason, Logprob, Logprobs, RequestMetrics, RequestOutput
from foveal.prompts.processor import Prompt
from foveal.requests.choice import Choice
from foveal.requests.observer import Observer
from foveal.requests.proposer import NgramProposer
from foveal.requests.rules import Rules
from foveal.requests.sampler import Sampler
from foveal.sampling_params import RequestOutputKind, SamplingParams
from foveal.scheduler.kv_cache import blocks_for
from foveal.scheduler.sequence import Sequence
from foveal.weights.adapter import Adapter
from foveal.worker.chunk import Chunk, ChunkResult, TokenScore
from foveal.worker.embeddings import Embedded


class Arrival(NamedTuple):
    order: tuple[int, int]  # The request's priority, and then its number.
    seed: int
    time: float


class Request:
    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        rules: Rules,
        arrival: Arrival,
        lora: LoRARequest | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        self.id = request_id
        self.adapter, self._lora = adapter, lora
        self.prompt = prompt
        self.observer = Observer()
        self.on_first_token: Callable[[], object] = bool
        self._params = params
        self._tokenizer = rules.tokenizer
        self._metrics = RequestMetrics(arrival.time, queued_ts=time.monotonic())
        self._media = [placeholder.report for placeholder in prompt.media]
        self._num_cached_tokens = 0
        self._changed: dict[int, Choice] = {}
        self._prompt_logprobs: list[Logprobs | None] | None = None
        self._prompt_reported = False

        length = len(prompt.token_ids)
        eos_ids = frozenset[int]() if params.ignore_eos else rules.eos_ids
        stop_ids = eos_ids.union(params.stop_token_ids or ())
        self._sampler = Sampler(
            params,
            arrival.seed,
            prompt.token_ids,
            stop_ids,
            rules.bad_word_ids(params),
            rules.thinking_budget(params, prompt),
        )
        max_tokens = min(params.max_tokens or rules.max_length, rules.max_length - length)
        start = rules.matcher(params, prompt)
        self.choices = []
        for i in range(params.n):
            sequence = Sequence(
                list(prompt.token_ids), prompt.media, prompt.cache_salt, (*arrival.order, i)
            )
            sequence.adapter = adapter.key if adapter else ""
            matcher = start.copy() if start else None
            proposer = NgramProposer(rules.speculation) if rules.speculation else None
            self.choices.append(
                Choice(i, sequence, params, rules.tokenizer, eos_ids, max_tokens, matcher, proposer)
            )
        if params.prompt_logprobs is not None:
            # The cache holds no logits, so the first choice computes the whole prompt.
            self._prompt_logprobs = [None]
            self.choices[0].sequence.reads_cache = False

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    @property
    def is_streaming(self) -> bool:
        """Whether somebody has had a token, and is waiting for the next."""
        streams = self._params.output_kind is not RequestOutputKind.FINAL_ONLY
        return streams and self._metrics.num_generation_tokens > 0

    def has_item(self, key: str) -> bool:
        return any(placeholder.key == key for placeholder in self.prompt.media)

    def chunk(self, choice: Choice, count: int, drafts: list[int]) -> Chunk:
        """`drafts` follow the sequence's last token."""
        self._metrics.scheduled_ts = self._metrics.scheduled_ts or time.monotonic()
        sequence = choice.sequence
        start, end = sequence.num_computed, sequence.num_computed + count
        blocks = blocks_for(end + len(drafts))
        tables = [table[:blocks] for table in sequence.tables]
        chunk = Chunk(
            sequence.token_ids[start:end] + drafts,
            start,
            tables,
            sequence.state,
            dict(sequence.saves),
        )
        if self.prompt.positions:
            chunk.positions = self.prompt.positions[start : end + len(drafts)]
        if start < len(self.prompt.token_ids):
            chunk.embeddings = self._embeddings(start, end)
        if end == len(sequence.token_ids):
            chunk.draws = self._sampler.draws(choice.index, sequence.token_ids, drafts)
            chunk.scored_ids = self._params.logprob_token_ids or []
            chunk.top_logprobs = 0 if chunk.scored_ids else self._params.logprobs
            chunk.allowed = choice.matcher.allowed() if choice.matcher else None
        if not sequence.reads_cache:
            chunk.following_ids = self.prompt.token_ids[start + 1 : end + 1]
            chunk.top_prompt_logprobs = self._params.prompt_logprobs or 0
        return chunk

    def accept(self, choice: Choice, chunk: Chunk, result: ChunkResult) -> int:
        """Takes tokens up to the first that differs from its draft. Returns the drafts kept."""
        if result.prompt_scores and self._prompt_logprobs:
            # After a preemption, this writes the same values over those that were there.
            self._prompt_logprobs[chunk.start + 1 :] = map(self._logprobs, result.prompt_scores)
        if not result.tokens:
            return 0
        sequence = choice.sequence
        sequence.reads_cache = True
        if choice.index == 0 and not choice.num_tokens:
            self._num_cached_tokens = sequence.num_cached
        self._changed[choice.index] = choice
        drafts = chunk.token_ids[len(chunk.token_ids) - len(chunk.draws) + 1 :]
        for accepted, token in enumerate(result.tokens):
            if token < 0:
                choice.finish("error")
            else:
                score = result.scores.get(accepted)
                choice.append(token, self._logprobs(score) if score else None)
                self._count_token(choice)
            if choice.finish_reason or drafts[accepted : accepted + 1] != [token]:
                break
        if drafts:
            self.observer.draft(len(drafts), accepted)
        self._count_end(choice)
        return accepted

    def abort(self, choice: Choice, reason: FinishReason) -> None:
        choice.finish(reason)
        self._changed[choice.index] = choice
        self._count_end(choice)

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
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=[choice.output(delta) for choice in choices],
            finished=finished,
            metrics=replace(self._metrics),
            num_cached_tokens=self._num_cached_tokens,
            lora_request=self._lora,
            media=self._media,
        )

    def _count_token(self, choice: Choice) -> None:
        metrics, now = self._metrics, time.monotonic()
        metrics.last_token_ts = now
        metrics.num_generation_tokens += 1
        if metrics.num_generation_tokens == 1:
            self.on_first_token()
            metrics.first_token_ts = now
            metrics.first_token_latency = time.time() - metrics.arrival_time
            length = len(self.prompt.token_ids)
            self.observer.first_token(metrics, length, choice.sequence.num_cached)
        self.observer.token(choice.last_token_ts and now - choice.last_token_ts)
        choice.last_token_ts = now

    def _count_end(self, choice: Choice) -> None:
        if reason := choice.finish_reason:
            length = len(self.prompt.token_ids)
            self.observer.finish(reason, self._metrics, length, choice.num_tokens)

    def _embeddings(self, start: int, end: int) -> list[Embedded]:
        """The images' embeddings for tokens `start` to `end`, which may cut through an image."""
        pieces = []
        for image in self.prompt.media:
            if image.start < end and start < image.end:
                positions = np.flatnonzero(image.is_embedding).astype(np.int32) + image.start
                first, last = np.searchsorted(positions, [start, end])
                pieces.append(Embedded(positions[first:last] - start, image.key, int(first)))
        return pieces

    def _logprobs(self, score: TokenScore) -> Logprobs:
        def entry(token: int, logprob: float, rank: int) -> Logprob:
            text = self._tokenizer.decode(token) if self._params.detokenize else None
            return Logprob(logprob, rank, text)

        logprobs = {score.token: entry(score.token, score.logprob, score.rank)}
        for rank, (token, logprob) in enumerate(score.top, start=1):
            if token != score.token:
                logprobs[token] = entry(token, logprob, rank)
        for other in score.others:
            logprobs[other.token] = entry(other.token, other.logprob, other.rank)
        return logprobs
