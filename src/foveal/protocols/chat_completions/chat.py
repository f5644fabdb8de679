"""/v1/chat/completions, and what its tools and tool_choice mean for the answer."""

import secrets
import string
from dataclasses import asdict, replace
from typing import Any

from pydantic_core import to_json

from foveal.constraints.reasoning import ANY_TEXT
from foveal.constraints.translation import lark_schema
from foveal.errors import InputError
from foveal.outputs import CompletionOutput, RequestOutput
from foveal.parsers.calls import CallFormat, HermesFormat
from foveal.parsers.reader import Call, Piece
from foveal.parsers.splitter import Splitter, hides_markers
from foveal.prompts.processor import Prompt
from foveal.protocols.bodies import ChatBody, Function, Tool, Tools, ToolSubset
from foveal.protocols.chat_completions.choices import (
    Choice,
    Choices,
    Constraint,
    constraint,
    sampling_params,
)
from foveal.protocols.conversations import budget_of_effort, prepare_chat
from foveal.protocols.errors import APIError
from foveal.protocols.served import ServedModel
from foveal.sampling_params import StructuredOutputsParams
from foveal.serving.pools import pool_of_chat


class Chat(Choices):
    ID_PREFIX = "chatcmpl"
    OBJECT, CHUNK_OBJECT = "chat.completion", "chat.completion.chunk"
    SPLITS_EVERY_THOUGHT = False  # Otherwise the family or reasoning_parser must ask for that.
    body: ChatBody

    def __init__(self, served: ServedModel, body: ChatBody, request_id: str | None) -> None:
        super().__init__(served, body, request_id)
        builder = served.client.builder
        grammars = builder.rules.grammars
        self._reasoning = grammars.thinking if self.SPLITS_EVERY_THOUGHT else grammars.reasoning
        self._splitters: dict[int, Splitter] = {}
        self._calls, asked = _plan_tools(served, body, constraint(body))
        if body.tool_choice == "none" and served.options.exclude_tools_when_tool_choice_none:
            body.tools = None
        self.prepares = [self._prepare]
        self.pool = pool_of_chat(body.messages)

        if body.top_logprobs and not body.logprobs:
            raise APIError("top_logprobs needs logprobs", "top_logprobs")
        settled: dict[str, Any] = {"logprobs": body.top_logprobs if body.logprobs else None}
        if asked:
            self.constraint_field, settled["structured_outputs"] = asked
        if (
            body.thinking_token_budget is None
            and (tokens := budget_of_effort(served, body)) is not None
        ):
            settled["thinking_token_budget"] = tokens
        if hides_markers(self.tokenizer, self._reasoning, self._calls):
            settled["skip_special_tokens"] = False
        try:
            self.params = sampling_params(body, builder, None, **settled)
        except InputError as error:
            error.param = "top_logprobs" if error.param == "logprobs" else error.param
            raise

    def opening(self, index: int) -> Choice | None:
        if index in self._splitters:
            return None
        role = {"role": "assistant", "content": ""}
        return {"index": index, "delta": role, "logprobs": None, "finish_reason": None}

    def choice(self, index: int, output: RequestOutput, delta: CompletionOutput) -> Choice:
        body, reason, is_first = self.body, delta.finish_reason, index not in self._splitters
        if is_first:
            self._splitters[index] = Splitter.after(
                output.prompt_token_ids, self._reasoning, self._calls
            )
        is_cut = reason not in (None, "stop") or isinstance(delta.stop_reason, str)
        piece = self._splitters[index].feed(delta.text, reason is not None, is_cut)
        if is_first and body.echo:
            piece.content = self._last_text() + piece.content
        # As in OpenAI's API, a call that the request named ends like any answer.
        is_named, has_calls = isinstance(body.tool_choice, Tool), self._splitters[index].has_calls
        has_chosen = has_calls and reason == "stop" and not is_named
        choice: dict[str, Any] = {
            "index": index,
            "delta" if body.stream else "message": self._message(piece),
            "logprobs": None,
            "finish_reason": "tool_calls" if has_chosen else reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if body.return_token_ids else None,
        }
        if delta.logprobs is not None:
            choice["logprobs"] = self.logprobs.for_chat(delta.logprobs, self.params)
        return choice

    def about_prompt(self, output: RequestOutput) -> dict[str, Any]:
        fields: dict[str, Any] = {"prompt_logprobs": None, "prompt_token_ids": None}
        if output.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self.logprobs.for_prompt(output.prompt_logprobs)
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if output.media:
            fields["media"] = [asdict(report) for report in output.media]
        return fields

    def _prepare(self) -> Prompt:
        prompt = prepare_chat(self._served, self.body, self._served.client.builder.prompts)
        return replace(prompt, is_split=bool(self._reasoning))

    def _message(self, piece: Piece) -> dict[str, Any]:
        body = self.body
        reasoning = piece.reasoning if body.include_reasoning else ""
        calls = [call for call in piece.calls if body.parallel_tool_calls or not call.index]
        message: dict[str, Any] = {}
        if piece.content or not (calls or piece.reasoning):
            message["content"] = piece.content
        if reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [_as_json(call, body.stream) for call in calls]
        if body.stream:
            return message
        return {
            "role": "assistant",
            **dict.fromkeys(("content", "refusal", "annotations", "audio", "function_call")),
            "reasoning": None,
            "tool_calls": [],
            **message,
        }

    def _last_text(self) -> str:
        """Returns what `echo` repeats: the message that the answer continues, if there is one."""
        last = self.body.messages[-1]
        if self.body.add_generation_prompt and last["role"] != "assistant":
            return ""
        content = last.get("content") or ""
        if isinstance(content, str):
            return content
        texts = (part if isinstance(part, str) else part.get("text") for part in content)
        return "".join(text for text in texts if isinstance(text, str))


def _as_json(call: Call, is_streamed: bool) -> dict[str, Any]:
    place = {"index": call.index} if is_streamed else {}
    if not call.name:
        return place | {"function": {"arguments": call.arguments}}
    # Mistral's models accept no other kind of id when it comes back.
    id_ = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    function = {"name": call.name, "arguments": call.arguments}
    return place | {"id": id_, "type": "function", "function": function}


def _plan_tools(
    served: ServedModel, body: ChatBody, content: Constraint | None
) -> tuple[CallFormat | None, Constraint | None]:
    """Returns the format of the answer's calls, if it may have any, and its constraint."""
    choice = body.tool_choice or "auto"
    if not body.tools and choice not in ("none", "auto"):
        raise APIError("tool_choice needs tools", "tool_choice")
    functions = [tool.function for tool in Tools.parse(to_json({"tools": body.tools or []})).tools]
    if choice == "none" or not functions:
        return None, content

    builder = served.client.builder
    options = dict(builder.rules.grammars.defaults)
    calls, otherwise = (served.calls or HermesFormat)(builder.prompts.tokenizer, functions), None
    is_subset = isinstance(choice, ToolSubset)
    if isinstance(choice, ToolSubset):
        functions, choice = _named(functions, choice.allowed_tools.tools), choice.allowed_tools.mode
    if isinstance(choice, Tool):
        functions = _named(functions, [choice])
    elif choice == "auto":
        _require_auto(served)
        if not (content or is_subset or any(function.strict for function in functions)):
            return calls, None
        otherwise = _as_term(content, options) if content else ANY_TEXT
    if content and not otherwise:
        raise APIError(f"{content[0]} has no use, since tool_choice forces a call", content[0])
    is_parallel = body.parallel_tool_calls and not isinstance(choice, Tool)
    try:
        grammar = calls.grammar(functions, is_parallel, otherwise, **options)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise APIError(f"a tool's parameters cannot be compiled: {error}", "tools") from None
    return calls, ("tools", StructuredOutputsParams(grammar=grammar))


def _named(functions: list[Function], chosen: list[Tool]) -> list[Function]:
    if not (names := {tool.function.name for tool in chosen}):
        raise APIError('tool_choice allows no tool; "none" asks for that', "tool_choice")
    if unknown := names - {function.name for function in functions}:
        raise APIError(f"tool_choice names {min(unknown)!r}, not a tool", "tool_choice")
    return [function for function in functions if function.name in names]


def _require_auto(served: ServedModel) -> None:
    if not served.options.enable_auto_tool_choice:
        raise APIError("tool_choice auto is off on this server", "tool_choice")
    if served.calls is None:
        raise APIError(
            "this model writes its calls in a format that Foveal does not know, so tool_choice "
            "can be required or a name, but not auto. Or its chat template takes no tools",
            "tool_choice",
        )


def _as_term(content: Constraint, options: dict[str, bool]) -> str:
    field, asked = content
    if asked.json is None and not asked.json_object:
        raise APIError(f"beside tools, {field} can ask only for JSON", field)
    given = {name: value for name, value in asdict(asked).items() if value}
    try:
        return lark_schema(
            {"type": "object"} if asked.json is None else asked.json, **options | given
        )
    except (ValueError, RecursionError) as error:
        raise APIError(f"{field}: {error}", field) from None
