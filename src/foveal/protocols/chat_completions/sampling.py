"""From a request's fields to its SamplingParams."""

import re
from typing import Any

from foveal.errors import InputError
from foveal.protocols.bodies import Generation, ResponseFormat, Sampling
from foveal.protocols.errors import APIError
from foveal.requests.builder import RequestBuilder
from foveal.sampling_params import RepetitionDetectionParams, RequestOutputKind, SamplingParams
from foveal.structured_outputs import StructuredOutputsParams
from foveal.utils import checks

# A constraint is the name of the request field that asked for it, and its parameters.
Constraint = tuple[str, StructuredOutputsParams]


def sampling_params(
    body: Generation, builder: RequestBuilder, max_tokens: int | None, /, **settled: Any
) -> SamplingParams:
    """In rising priority, values come from `max_tokens`, the model, the body and `settled`."""
    given = {k: v for k in Sampling.model_fields if (v := getattr(body, k)) not in (None, "", [])}
    if body.allowed_token_ids is not None:
        given["allowed_token_ids"] = body.allowed_token_ids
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
