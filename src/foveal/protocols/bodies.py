"""The request bodies. Only their types are checked here; the engine checks their values."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from foveal.media.limits import JSON_VALUES
from foveal.protocols import dialects
from foveal.protocols.errors import APIError
from foveal.utils.json_text import without_half_pairs
from foveal.utils.notices import warn_once

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # Otherwise each bad entry makes an error.
Text = Annotated[str, Field(max_length=1024)]
Texts = Annotated[list[Text], Field(max_length=256)]

MAX_PROBLEMS = 10_000
MAX_MESSAGE = 500  # pydantic quotes a value that it does not know.


class Envelope(BaseModel):
    """The body of any protocol. A null field counts as absent."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    model: str | None = None

    @classmethod
    def parse(cls, text: bytes | bytearray) -> Self:
        # Two bytes of JSON can parse to a hundred, so a quick upper bound on values comes first.
        if len(text) > (most := JSON_VALUES.value) and sum(map(text.count, b",[{")) > most:
            excess = f"the body has over {most} commas and brackets, the {JSON_VALUES.variable}"
            raise APIError(excess, status=413)
        try:
            return cls.model_validate_json(text.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            is_invalid = error.error_count() == 1 and error.errors()[0]["type"] == "json_invalid"
            if not is_invalid or (whole := without_half_pairs(text)) == text:
                raise _explained(error) from None
        return cls.parse(whole)

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _explained(error) from None

    @model_validator(mode="before")
    @classmethod
    def _normalized(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return cls.in_our_terms({k: v for k, v in data.items() if v is not None})

    @classmethod
    def in_our_terms(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return fields


class Body(Envelope):
    """A body in the style of OpenAI's completions, which other servers have dialects of."""

    @classmethod
    def in_our_terms(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return dialects.translated(fields)

    @model_validator(mode="after")
    def _vet_other_fields(self) -> Self:
        """Clients send fields that are meant for other servers, so an unknown one only warns."""
        for name, value in (self.model_extra or {}).items():
            dialects.require_nothing_asked(name, value, isinstance(self, Generation))
            if name not in dialects.REFUSED and name not in dialects.HARMLESS:
                warn_once("a request has the unknown field %a, which is ignored", name)
        return self


def _explained(error: ValidationError) -> APIError:
    if error.error_count() > MAX_PROBLEMS:
        return APIError(f"the body has {error.error_count()} invalid values")
    problems = error.errors(include_url=False, include_input=False)
    # Each member of a union reports an error. The deepest one is the most informative.
    field = problems[0]["loc"][:1]
    problem = max(
        (p for p in problems if p["loc"][:1] == field),
        key=lambda p: (len(p["loc"]), not p["type"].endswith("_type")),
    )
    path = ".".join(str(p) for p in problem["loc"] if not _names_a_type(p)) or "the body"
    return APIError(f"{path}: {problem['msg'][:MAX_MESSAGE]}", str(field[0]) if field else None)


def _names_a_type(step: str | int) -> bool:
    return isinstance(step, str) and ("[" in step or step[:1].isupper() or step.endswith("str"))


class Part(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class StreamOptions(Part):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Part):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")  # llama.cpp puts it here.


class Function(Part):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class ToolSubset(Part):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class TextPart(Part):
    type: Literal["text"]
    text: str


class Prediction(Part):
    type: Literal["content"]
    content: str | Items[TextPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class Sampling(Part):
    """The fields that go to SamplingParams as they are."""

    n: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: Items[int] | None = None
    bad_words: Texts | None = None
    stop: Text | Texts | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=4096)] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    thinking_token_budget: int | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: Items[int] | None = None


class Prompting(Body):
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: Text = ""

    @property
    def tokenization(self) -> dict[str, Any]:
        names = {"add_special_tokens", "truncate_prompt_tokens"}
        return self.model_dump(include=names, exclude_none=True)


class Conversation(Prompting):
    messages: Items[dict[str, Any]]
    tools: Items[dict[str, Any]] | None = None  # Plain dicts keep the key order for templates.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    documents: Items[dict[str, str]] | None = None
    reasoning_effort: str | None = None
    verbosity: Literal["low", "medium", "high"] = "medium"
    mm_processor_kwargs: dict[str, Any] = {}
    media_io_kwargs: dict[str, Any] | None = None
    max_image_tokens: Annotated[int, Field(ge=1)] | None = None


class Queued(Prompting):
    priority: int = 0
    request_id: Text | None = None


class Generation(Queued, Sampling):
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    repetition_detection: dict[str, int] | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    structured_outputs: dict[str, Any] | None = None
    # These are llama.cpp's and SGLang's constraints.
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None


class CompletionBody(Generation):
    prompt: str | Items[int] | Items[str] | Items[Items[int]] = Field(union_mode="smart")
    logprobs: Annotated[int, Field(ge=-1)] | None = None


class ChatBody(Conversation, Generation):
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=-1)] = 0
    tool_choice: Literal["none", "auto", "required"] | Tool | ToolSubset | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


class Tools(Body):
    tools: Annotated[list[Tool], Field(max_length=1024)]


class TokenizeBody(Conversation):
    messages: Items[dict[str, Any]] = []
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Items[Annotated[int, Field(ge=0)]]
