"""What the model and the engine's options mean for every request."""

from dataclasses import dataclass, field, replace

from foveal.constraints.grammars import Grammars, Matcher
from foveal.constraints.reasoning import ThinkingBudget
from foveal.errors import InputError
from foveal.models.base import Decoding
from foveal.prompts.processor import Prompt
from foveal.prompts.tokenizer import Tokenizer
from foveal.sampling_params import SamplingParams
from foveal.utils import checks

PREDICTED_CHARACTERS = 16  # For each token.
LISTS_OF_IDS = "stop_token_ids", "allowed_token_ids", "logit_bias", "logprob_token_ids"


@dataclass(frozen=True)
class Rules:
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    vocab_size: int
    max_length: int
    max_logprobs: int
    grammars: Grammars
    decoding: Decoding = field(default_factory=Decoding)

    def checked(self, params: SamplingParams) -> SamplingParams:
        """Returns a checked copy, since the caller can change its own fields at any time."""
        if not isinstance(params, SamplingParams):
            raise InputError(f"expected SamplingParams, not {type(params).__name__}")
        params = replace(params)
        if params.logprob_token_ids:
            params.logprobs = None  # This would be their count, which max_logprobs does not bound.
        listed = [(name, getattr(params, name)) for name in LISTS_OF_IDS]
        for name, ids in listed + [("opening", each) for each in params.opening or ()]:
            if (largest := max(ids or [0])) >= self.vocab_size:
                raise InputError(f"{name} has id {largest}, beyond the {self.vocab_size} tokens")
        if params.cross_attention and not self.decoding.alignment_heads:
            raise InputError("cross_attention needs an encoder-decoder, such as Whisper")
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
        """Tokenizes each word as it is spelled at the start of a text, and after a space."""
        words = (word.lstrip() or word for word in params.bad_words or ())
        spellings = (self.tokenizer.encode(s + word, False) for word in words for s in ("", " "))
        return [ids for ids in spellings if ids and max(ids) < self.vocab_size]

    def prediction(self, params: SamplingParams, max_tokens: int) -> list[int]:
        """It can only save time, so what lies far beyond the longest answer is not read."""
        text = params.prediction and params.prediction[: PREDICTED_CHARACTERS * (max_tokens + 256)]
        with checks.about("prediction"):
            ids = self.tokenizer.encode(text, False) if text else []
        return [id_ for id_ in ids if id_ < self.vocab_size]

    def matcher(self, params: SamplingParams, prompt: Prompt) -> Matcher | None:
        if not (constraint := params.structured_outputs):
            return None
        may_think = prompt.is_split or params.thinking_token_budget is not None
        return self.grammars.matcher(constraint, prompt.token_ids, may_think, prompt.cache_salt)

    def thinking_budget(self, params: SamplingParams, prompt: Prompt) -> ThinkingBudget | None:
        tokens = params.thinking_token_budget
        return None if tokens is None else self.grammars.budget(tokens, prompt.token_ids)
