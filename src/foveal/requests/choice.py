"""One of a request's `n` answers: its text, its logprobs, and when it ends."""

from collections.abc import Collection

from foveal.constraints.grammars import Matcher
from foveal.outputs import CompletionOutput, FinishReason, Logprobs
from foveal.prompts.tokenizer import Tokenizer
from foveal.requests.detokenizer import Detokenizer, overlap
from foveal.sampling_params import SamplingParams
from foveal.scheduler.sequence import Sequence
from foveal.utils.arrays import Floats


class Choice:
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        params: SamplingParams,
        tokenizer: Tokenizer,
        eos_ids: Collection[int],
        max_tokens: int,
        matcher: Matcher | None = None,
    ) -> None:
        self.index = index
        self.sequence = sequence
        self.matcher = matcher
        self.last_token_ts: float | None = None
        self.finish_reason: FinishReason | None = None
        self.cross_attention: Floats | None = None
        self._params = params
        self._eos_ids = eos_ids
        self._max_tokens = max_tokens
        self._detokenizer = Detokenizer(
            tokenizer,
            sequence.token_ids,
            params.skip_special_tokens,
            params.spaces_between_special_tokens,
        )
        self._stop_strings = list(params.stop or ())
        self._stop_reason: int | str | None = None
        self._text = ""
        self._token_ids: list[int] = []
        self._logprobs: list[Logprobs] = []
        self._cumulative_logprob = 0.0
        self._reported_characters = 0
        self._reported_tokens = 0

    @property
    def num_tokens(self) -> int:
        return len(self._token_ids)

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - len(self._token_ids)

    @property
    def draft_room(self) -> int:
        return self.tokens_left - 1 if self.num_tokens else 0

    def append(self, token: int, logprobs: Logprobs | None) -> None:
        params = self._params
        if self.matcher:
            self.matcher.advance(token)
            if self.matcher.failed:
                self.finish("error")
                return
        self.sequence.token_ids.append(token)
        self._token_ids.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs)
            self._cumulative_logprob += logprobs[token].logprob

        stopped = token in self._eos_ids or token in (params.stop_token_ids or ())
        if params.detokenize and (not stopped or params.include_stop_str_in_output):
            self._add_text(self._detokenizer.push(token))
        if self.finish_reason:
            return
        if stopped:
            self._stop_reason = None if token in self._eos_ids else token
            self.finish("stop")
        elif self.matcher and self.matcher.complete:
            self.finish("stop")
        elif len(self._token_ids) >= self._max_tokens:
            self.finish("length")
        elif params.repetition_detection and self._is_repeating():
            self.finish("repetition")

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self._add_text(self._detokenizer.flush())

    def output(self, delta: bool) -> CompletionOutput:
        first_character = self._reported_characters if delta else 0
        first_token = self._reported_tokens if delta else 0
        self._reported_characters = len(self._text) - self._held_back()
        self._reported_tokens = len(self._token_ids)
        scored = self._params.logprobs is not None or self._params.logprob_token_ids
        return CompletionOutput(
            self.index,
            self._text[first_character : self._reported_characters],
            self._token_ids[first_token:],
            self._cumulative_logprob if scored else None,
            self._logprobs[first_token:] if scored else None,
            self.finish_reason,
            self._stop_reason,
            self.cross_attention,
        )

    def _add_text(self, text: str) -> None:
        """Ends the choice if the text completes a stop string. The one that ends first wins."""
        old = len(self._text)
        self._text += text
        if not self._stop_strings or len(self._token_ids) <= self._params.min_tokens:
            return
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stop_strings
            if (start := self._text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start, self._stop_reason = min(matches)
            self._text = self._text[: end if self._params.include_stop_str_in_output else start]
            self.finish_reason = "stop"

    def _held_back(self) -> int:
        """How much of the text's end could still turn out to begin a stop string."""
        if not self._stop_strings or self.finish_reason or self._params.include_stop_str_in_output:
            return 0
        return max(overlap(self._text, stop) for stop in self._stop_strings)

    def _is_repeating(self) -> bool:
        rule, ids = self._params.repetition_detection, self._token_ids
        if rule is None or not rule.max_pattern_size or len(ids) < self._params.min_tokens:
            return False
        longest = min(rule.max_pattern_size, len(ids) // rule.min_count)
        return any(
            ids[-size * rule.min_count :] == ids[-size:] * rule.min_count
            for size in range(max(1, rule.min_pattern_size), longest + 1)
            if ids[-1] == ids[-1 - size]
        )
