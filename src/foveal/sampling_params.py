"""How a request's tokens are chosen, what they must match, and when it stops."""

import copy
import enum
import reprlib
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from foveal.errors import InputError
from foveal.removed import missing_attribute, refusing_parameters
from foveal.utils import checks

if not TYPE_CHECKING:  # A type checker would take every name for one of this module's.
    __getattr__ = partial(missing_attribute, __name__)

FORMS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
MAX_CHOICES = 16384
MAX_LOGPROB_IDS = 128
MIN_TEMPERATURE = 0.01


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0  # Every step reports everything so far.
    DELTA = 1  # Every step reports what is new.
    FINAL_ONLY = 2


@dataclass
class RepetitionDetectionParams:
    """Ends a choice whose last tokens are one pattern, `min_count` times in a row."""

    max_pattern_size: int = 0  # 0 is off.
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        checks.integer("max_pattern_size", self.max_pattern_size, low=0)
        checks.integer("min_pattern_size", self.min_pattern_size, 0, self.max_pattern_size)
        checks.integer("min_count", self.min_count, low=2 if self.max_pattern_size else 0)


@dataclass
class StructuredOutputsParams:
    """A constraint. Set exactly one of the first six fields; see docs/structured-output.md."""

    json: Any = None  # A JSON schema: a dict, its text, or a pydantic model.
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Any = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        self.json_object = checks.boolean("json_object", self.json_object or False) or None
        given = [form for form in FORMS if getattr(self, form) is not None]
        if len(given) != 1:
            raise InputError(
                f"structured_outputs takes exactly one of {', '.join(FORMS)}, "
                f"but has {' and '.join(given) or 'none'}"
            )
        if hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None:
                checks.string(name, getattr(self, name))
        if self.choice is not None:
            self.choice = [
                checks.string("a choice", c) for c in checks.items("choice", self.choice)
            ]
            if not self.choice:
                raise InputError("choice is empty")
        for name in ("disable_any_whitespace", "disable_additional_properties"):
            checks.boolean(name, getattr(self, name))
        if self.disable_any_whitespace and self.whitespace_pattern:
            raise InputError("whitespace_pattern cannot go with disable_any_whitespace")

    @classmethod
    def from_mapping(cls, name: str, value: object) -> "StructuredOutputsParams":
        given = checks.mapping(name, value, [field.name for field in fields(cls)])
        return cls(**{key: item for key, item in given.items() if item is not None})


@dataclass
class SamplingParams:
    """vLLM's sampling parameters. docs/python.md gives their meanings and their order."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    _: KW_ONLY
    logprob_token_ids: list[int] | None = None  # These are reported instead of the top tokens.
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    repetition_detection: RepetitionDetectionParams | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    extra_args: dict[str, Any] | None = None  # It is declared only to be refused clearly.
    no_repeat_ngram_size: int = 0  # As in transformers, which counts the prompt too. 0 is off.
    prediction: str | None = None  # Text that much of the answer is expected to repeat.
    opening: list[list[int]] | None = None  # The ids that each of the first tokens may have.
    cross_attention: bool = False  # Whether to report where in its audio each token was heard.

    def __post_init__(self) -> None:
        if self.extra_args:
            raise InputError("extra_args is not supported")
        if self.prediction is not None:
            checks.string("prediction", self.prediction)
        self._check_distribution()
        self._check_token_rules()
        self._check_constraint()
        self._check_stopping()
        self._check_reporting()

    @classmethod
    def from_optional(cls, **given: Any) -> "SamplingParams":
        """Like the constructor, but None stands for a field's default."""
        kept = {k: v for k, v in given.items() if v is not None or k == "max_tokens"}
        return cls(**kept)

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def _check_distribution(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_CHOICES)
        self.temperature = checks.number("temperature", self.temperature, 0, 2)
        self.top_p = checks.positive("top_p", self.top_p, high=1)
        self.top_k = checks.integer("top_k", self.top_k, low=-1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            self.seed = None if self.seed == -1 else checks.integer("seed", self.seed)
        if self.temperature > 0:
            self.temperature = max(self.temperature, MIN_TEMPERATURE)
        elif self.n > 1:
            raise InputError(f"n must be 1 when temperature is 0, not {self.n}")
        else:
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0

    def _check_token_rules(self) -> None:
        for name in ("presence_penalty", "frequency_penalty"):
            setattr(self, name, checks.number(name, getattr(self, name), -2, 2))
        self.repetition_penalty = checks.positive("repetition_penalty", self.repetition_penalty)
        self.no_repeat_ngram_size = checks.integer(
            "no_repeat_ngram_size", self.no_repeat_ngram_size, low=0
        )
        self.bad_words = _texts("bad_words", self.bad_words)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise InputError("allowed_token_ids is empty")
        if self.opening is not None:
            self.opening = [_token_ids("opening", x) for x in checks.items("opening", self.opening)]
            if not all(self.opening):
                raise InputError("opening has a token with no id")
            if self.opening and self.structured_outputs:
                raise InputError("opening cannot go with structured_outputs")
        if self.logit_bias is not None:
            biases = checks.mapping("logit_bias", self.logit_bias)
            # JSON can only have strings as keys.
            ids = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in biases]
            values = [checks.number("logit_bias", bias) for bias in biases.values()]
            self.logit_bias = dict(zip(_token_ids("logit_bias", ids), values, strict=True))

    def _check_constraint(self) -> None:
        if isinstance(given := self.structured_outputs, StructuredOutputsParams):
            self.structured_outputs = replace(given)
        elif given is not None:
            name = "structured_outputs"
            self.structured_outputs = StructuredOutputsParams.from_mapping(name, given)

    def _check_stopping(self) -> None:
        if (budget := self.thinking_token_budget) is not None:  # As in vLLM, -1 is no limit.
            budget = checks.integer("thinking_token_budget", budget, low=-1)
            self.thinking_token_budget = None if budget == -1 else budget
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, low=0)
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, low=1)
            checks.integer("min_tokens", self.min_tokens, high=self.max_tokens)
        self.stop = _texts("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        if self.stop and not self.detokenize:
            raise InputError("stop strings need detokenize=True")
        checks.boolean("ignore_eos", self.ignore_eos)
        if not isinstance(self.repetition_detection, RepetitionDetectionParams | None):
            raise InputError("repetition_detection must be a RepetitionDetectionParams")

    def _check_reporting(self) -> None:
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, checks.integer(name, 1 if count is True else count, low=-1))
        if ids := _token_ids("logprob_token_ids", self.logprob_token_ids):
            checks.integer("the length of logprob_token_ids", len(ids), high=MAX_LOGPROB_IDS)
            if self.logprobs not in (None, len(ids)):
                raise InputError("logprobs must be None, or the length of logprob_token_ids")
        self.logprob_token_ids = ids or None
        for name in (
            "detokenize",
            "skip_special_tokens",
            "spaces_between_special_tokens",
            "include_stop_str_in_output",
            "cross_attention",
        ):
            checks.boolean(name, getattr(self, name))
        checks.one_of("output_kind", self.output_kind, list(RequestOutputKind))


SamplingParams.__init__ = refusing_parameters(SamplingParams.__init__)  # type: ignore[method-assign]


def _token_ids(name: str, ids: object) -> list[int]:
    return [checks.integer(f"an id in {name}", id_, low=0) for id_ in checks.items(name, ids)]


def _texts(name: str, texts: object) -> list[str]:
    listed = checks.items(name, texts)
    if not all(isinstance(text, str) and text for text in listed):
        raise InputError(f"{name} must hold non-empty strings, not {reprlib.repr(texts)}")
    return listed
