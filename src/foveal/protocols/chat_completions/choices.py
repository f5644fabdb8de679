"""What chat and completions share: their SamplingParams, and their choices as a reply or chunks."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, ClassVar, TypeAlias

from foveal.errors import InputError
from foveal.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from foveal.prompts.tokenizer import Tokenizer
from foveal.protocols.bodies import Generation, ResponseFormat, Sampling, StreamOptions
from foveal.protocols.endpoint import Endpoint, place_of
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel
from foveal.requests.builder import RequestBuilder
from foveal.sampling_params import (
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from foveal.utils import checks

Choice: TypeAlias = dict[str, Any]

# vLLM's non-streaming replies always have these fields.
NULL_FIELDS = dict.fromkeys(("service_tier", "system_fingerprint", "kv_transfer_params"))
FLOOR = -9999.0  # JSON has no infinity.
# A constraint is the name of the request field that asked for it, and its parameters.
Constraint = tuple[str, StructuredOutputsParams]


class Choices(Endpoint):
    """A whole reply is built like a stream's chunk, from one large delta."""

    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    body: Generation
    params: SamplingParams
    constraint_field: str | None = None
    only_reads = False  # It asks for no token. The engine must sample one, which is dropped.

    def __init__(self, served: ServedModel, body: Generation, request_id: str | None) -> None:
        served.client.builder.require_generation()
        if body.stream_options and not body.stream:
            raise APIError("stream_options needs stream", "stream_options")
        super().__init__(served, body, request_id)
        self.is_streamed = body.stream
        self._stream_options = body.stream_options or StreamOptions()
        if served.options.enable_force_include_usage:
            self._stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        self._seen: dict[int, RequestOutput] = {}  # The latest output of each prompt.
        self._completion_tokens = 0  # This covers the choices that have been written so far.
        self.tokenizer = served.client.prompts.tokenizer
        as_ids, usually = body.return_tokens_as_token_ids, served.options.return_tokens_as_token_ids
        self.logprobs = LogprobWriter(self.tokenizer, usually if as_ids is None else as_ids)

    @abstractmethod
    def choice(self, index: int, output: RequestOutput, delta: CompletionOutput) -> Choice:
        """Builds the entry of `choices` for a delta. In a stream, each gets its own chunk."""

    def opening(self, index: int) -> Choice | None:
        """Returns what a stream must send before this choice's next delta, if anything."""
        return None

    def about_prompt(self, output: RequestOutput) -> dict[str, Any]:
        """Returns the fields about the prompt that go in a reply, or in the first chunk."""
        return {}

    def blamed(self, error: Exception) -> Exception:
        """Rewords a constraint's error to name the field that the client sent."""
        if isinstance(error, InputError) and error.param == "structured_outputs":
            return APIError(f"{self.constraint_field}: {error}", self.constraint_field)
        return error

    def last_chunks(self) -> Iterable[dict[str, Any]]:
        has_usage = self._stream_options.include_usage
        return [self._frame(self.CHUNK_OBJECT, [], with_usage=True)] if has_usage else []

    def reply(self, outputs: Sequence[RequestOutput]) -> dict[str, Any]:
        choices = [choice for output in outputs for choice in self._choices(output)]
        choices.sort(key=lambda choice: choice["index"])
        frame = self._frame(self.OBJECT, choices, with_usage=True)
        return frame | NULL_FIELDS | self.about_prompt(outputs[0])

    def chunks(self, output: RequestOutput) -> Iterator[dict[str, Any]]:
        asked = self._stream_options
        counts_always = bool(asked.include_usage and asked.continuous_usage_stats)
        about_prompt = {} if self._seen else self.about_prompt(output)
        for choice in self._choices(output):
            chunk = self._frame(self.CHUNK_OBJECT, [choice], counts_always)
            if asked.include_usage:  # OpenAI's chunks have the key, with null until the last.
                chunk.setdefault("usage", None)
            yield chunk | about_prompt
            about_prompt = {}

    def _choices(self, output: RequestOutput) -> Iterator[Choice]:
        """Yields an output's choices, and adds each one's tokens to the usage as it goes."""
        place = place_of(output)
        self._seen[place] = output
        if any(delta.finish_reason == "error" for delta in output.outputs):
            raise self._no_token()
        for delta in output.outputs:
            index = place * self.params.n + delta.index
            if self.body.stream and (opening := self.opening(index)):
                yield opening
            if self.only_reads:
                delta = CompletionOutput(delta.index, "", [], None, [], "length")
            self._completion_tokens += len(delta.token_ids)
            yield self.choice(index, output, delta)

    def _no_token(self) -> APIError:
        rules = ("allowed_token_ids", "bad_words")
        field = self.constraint_field or next((r for r in rules if getattr(self.params, r)), None)
        if field:
            return APIError(
                f"{field} left no token to choose, or grew too complex to follow", field
            )
        return APIError("the model's logits are not finite", status=500)

    def _frame(self, kind: str, choices: list[Any], with_usage: bool) -> dict[str, Any]:
        frame = {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }
        return frame | {"usage": self.usage()} if with_usage else frame

    def usage(self) -> dict[str, Any]:
        outputs = self._seen.values()
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        completion = self._completion_tokens
        cached = {"cached_tokens": sum(output.num_cached_tokens for output in outputs)}
        usage: dict[str, Any] = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": cached if self._served.shows_cache else None,
        }
        if self.body.prediction:
            usage["completion_tokens_details"] = {
                name: sum(getattr(output.metrics, name) for output in outputs)
                for name in ("accepted_prediction_tokens", "rejected_prediction_tokens")
            }
        return usage


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, as_ids: bool) -> None:
        self._bytes = tokenizer.token_bytes
        self._as_ids = as_ids
        self._spelled: dict[int, dict[str, Any]] = {}  # A cache, since long replies repeat tokens.

    def for_chat(self, rows: Iterable[Logprobs], params: SamplingParams) -> dict[str, Any]:
        def entry(token: int, scored: Logprob) -> dict[str, Any]:
            if token not in self._spelled:
                # `bytes` is exact even where a token is part of a character, and its text U+FFFD.
                self._spelled[token] = {"token": self._name(token), "bytes": (*self._bytes(token),)}
            return self._spelled[token] | {"logprob": _floored(scored)}

        def listed(row: Logprobs) -> list[dict[str, Any]]:
            if params.logprob_token_ids:
                return [entry(*item) for item in row.items()]
            ranked = sorted(row.items(), key=lambda item: item[1].rank or 0)
            return [entry(*item) for item in ranked[: params.logprobs]]

        chosen = ((next(iter(row.items())), row) for row in rows)
        return {"content": [entry(*item) | {"top_logprobs": listed(r)} for item, r in chosen]}

    def for_completion(
        self, ids: Sequence[int], rows: Sequence[Logprobs | None], offset: int
    ) -> tuple[dict[str, Any], int]:
        """Returns a completion's `logprobs`, and the text offset of the next token."""
        names = [self._name(token) for token in ids]
        *offsets, end = accumulate(map(len, names), initial=offset)
        chosen = (row and _floored(row[token]) for token, row in zip(ids, rows, strict=True))
        return {
            "tokens": names,
            "token_logprobs": list(chosen),
            "top_logprobs": [row and self._by_name(row) for row in rows],
            "text_offset": offsets,
        }, end

    def for_prompt(self, rows: Iterable[Logprobs | None]) -> list[Any]:
        def entry(scored: Logprob) -> dict[str, Any]:
            spelled = {"rank": scored.rank, "decoded_token": scored.decoded_token}
            return {"logprob": _floored(scored), **spelled}

        return [row and {token: entry(scored) for token, scored in row.items()} for row in rows]

    def _by_name(self, row: Logprobs) -> dict[str, float]:
        """Keys a row by token text. If several tokens have the same text, the first one wins."""
        named: dict[str, float] = {}
        for token, scored in row.items():
            named.setdefault(self._name(token), _floored(scored))
        return named

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._bytes(token).decode(errors="replace")


def _floored(scored: Logprob) -> float:
    return scored.logprob if scored.logprob > FLOOR else FLOOR


def sampling_params(
    body: Generation, builder: RequestBuilder, max_tokens: int | None, /, **settled: Any
) -> SamplingParams:
    """In rising priority, values come from `max_tokens`, the model, the body and `settled`."""
    given = {k: v for k in Sampling.model_fields if (v := getattr(body, k)) not in (None, "", [])}
    if body.allowed_token_ids is not None:
        given["allowed_token_ids"] = body.allowed_token_ids
    if body.prediction:
        given["prediction"] = body.prediction.text
    if body.max_completion_tokens:
        given["max_tokens"] = body.max_completion_tokens
    if body.logprob_token_ids:
        if settled["logprobs"] is None:
            raise APIError("logprob_token_ids needs logprobs", "logprob_token_ids")
        settled["logprobs"] = None  # The listed ids are reported instead of the likeliest tokens.
    kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
    try:
        if body.repetition_detection is not None:
            keys = ("max_pattern_size", "min_pattern_size", "min_count")
            rule = checks.mapping("repetition_detection", body.repetition_detection, keys)
            with checks.about("repetition_detection"):
                given["repetition_detection"] = RepetitionDetectionParams(**rule)
        chosen = {"max_tokens": max_tokens, **builder.sampling_defaults, **given, **settled}
        if cap := builder.max_tokens_cap:
            chosen["max_tokens"] = min(chosen["max_tokens"], cap)
        return builder.rules.checked(SamplingParams(**chosen, output_kind=kind))
    except InputError as error:
        # These messages name their field early, so the first field name in one is its `param`.
        words = re.findall(r"\w+", str(error))
        error.param = error.param or next((w for w in words if w in type(body).model_fields), None)
        raise


def constraint(body: Generation) -> Constraint | None:
    forms = {"json_schema": "json", "regex": "regex", "grammar": "grammar"}
    asked: dict[str, dict[str, Any]] = {
        field: {form: value}
        for field, form in forms.items()
        if (value := getattr(body, field)) is not None
    }
    if body.response_format and (form := _from_format(body.response_format)):
        asked["response_format"] = form
    settings: dict[str, Any] = {}
    if body.structured_outputs is not None:
        # Beside another constraint, structured_outputs may hold only settings, such as whitespace.
        if asked and all(k.startswith(("disable", "whitespace")) for k in body.structured_outputs):
            settings = body.structured_outputs
        else:
            asked["structured_outputs"] = body.structured_outputs
    if len(asked) > 1:
        raise APIError(f"{' and '.join(asked)} cannot go together", next(iter(asked)))
    for field, form in asked.items():
        with checks.about(field):
            return field, StructuredOutputsParams.from_mapping(field, settings | form)
    return None


def _from_format(format_: ResponseFormat) -> dict[str, Any] | None:
    others = {name: value for name, value in (format_.model_extra or {}).items() if value}
    if format_.type == "structural_tag":
        return {"structural_tag": others}
    if unknown := others.keys() - {"name", "description", "strict"}:
        raise APIError(f"response_format does not support {min(unknown)[:80]!r}", "response_format")
    schema = format_.json_schema.schema_ if format_.json_schema else format_.schema_
    if format_.schema_ not in (None, schema):
        raise APIError("response_format has two different schemas", "response_format")
    if format_.type == "text" and schema:
        raise APIError("response_format of type text has no use for a schema", "response_format")
    if format_.type == "text":
        return None
    if format_.type == "json_object" and not schema:
        return {"json_object": True}
    if schema is None:
        raise APIError(
            'response_format of that type needs "json_schema": {"schema": ...}', "response_format"
        )
    return {"json": schema}
