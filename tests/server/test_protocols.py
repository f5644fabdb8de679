"""Responses and Messages, beside the chat that they stand for."""

import base64
import json

import anthropic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from foveal.protocols.errors import APIError
from foveal.protocols.responses.store import ResponseStore, Stored, Turn
from support import checkpoints
from support.agent import ANSWER, ARGUMENTS, TEMPLATE, THOUGHT, last_prompt, running_agent
from support.helpers import picture, saved
from support.servers import running_server, said

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "name": "weather", "parameters": SCHEMA}
ASK = {RESPONSES: {"input": "a"}, MESSAGES: {"messages": said("a"), "max_tokens": 50}}
PNG, PDF = (base64.b64encode(saved(picture(), format_)).decode() for format_ in ("PNG", "PDF"))


@pytest.fixture(scope="module")
def server(agent_folder):
    with running_agent(agent_folder, "--max-body-bytes", "200k") as running:
        yield running
        assert "Traceback" not in running.log


def reply(server, path, **fields):
    status, _, found = server.request(path, ASK.get(path, {}) | fields)
    assert status == 200, found
    return found


def events(server, path, **fields):
    parsed = []
    for event in reply(server, path, stream=True, **fields).split("\n\n")[:-1]:
        name, data = event.split("\n")
        parsed.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {parsed[-1]['type']}"
    return parsed


def test_one_conversation_gives_the_same_tokens_in_all_three(vision_folder, tmp_path):
    longer = {"text_config": checkpoints.TEXT_CONFIG | {"max_position_embeddings": 4096}}
    folder = checkpoints.copy_with(
        vision_folder, tmp_path, config=longer, chat_template={"chat_template": TEMPLATE}
    )
    png, pdf, arguments = (
        f"data:image/png;base64,{PNG}",
        f"data:application/pdf;base64,{PDF}",
        json.dumps(ARGUMENTS),
    )
    about, usual = (
        {"name": "weather", "description": "Tells."},
        {"seed": 3, "temperature": 0.9, "top_k": 50, "ignore_eos": True},
    )
    chat = {
        "tools": [{"type": "function", "function": about | {"parameters": SCHEMA}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            *said(
                [
                    {"type": "image_url", "image_url": {"url": png}},
                    {"type": "file", "file": {"file_data": pdf}},
                    "Where?",
                ]
            ),
            {
                "role": "assistant",
                "reasoning": "Hm.",
                "content": "Wait.",
                "tool_calls": [
                    {"id": "1", "function": {"name": "weather", "arguments": arguments}}
                ],
            },
            {"role": "tool", "tool_call_id": "1", "content": "Warm."},
            *said("So?"),
        ],
    }
    responses = {
        "instructions": "Be brief.",
        "tools": [TOOL | about | {"strict": False}],
        "input": [
            *said(
                [
                    {"type": "input_image", "image_url": png},
                    {"type": "input_file", "file_data": pdf},
                    {"type": "input_text", "text": "Where?"},
                ]
            ),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "1", "name": "weather", "arguments": arguments},
            {"type": "function_call_output", "call_id": "1", "output": "Warm."},
            *said("So?"),
        ],
    }
    cached = {"cache_control": {"type": "ephemeral"}}
    messages = {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: a=1"},
            {"type": "text", "text": "Be brief.", **cached},
        ],
        "tools": [about | {"input_schema": SCHEMA, **cached}],
        "messages": [
            *said(
                [
                    {"type": kind, "source": {"type": "base64", "data": data}}
                    for kind, data in (("image", PNG), ("document", PDF))
                ]
            ),
            *said("Where?"),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "a"},
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "1", "name": "weather", "input": ARGUMENTS},
                ],
            },
            *said(
                [
                    {"type": "tool_result", "tool_use_id": "1", "content": "Warm."},
                    {"type": "text", "text": "So?"},
                ]
            ),
        ],
    }
    with running_server(folder, "--enable-log-requests", "--max-log-len", 9999) as server:
        first = reply(server, CHAT, **chat, **usual, max_tokens=30, logprobs=True)
        [choice], prompt = first["choices"], last_prompt(server)
        second = reply(
            server,
            RESPONSES,
            **responses,
            **usual,
            max_output_tokens=30,
            include=["message.output_text.logprobs"],
        )
        assert last_prompt(server) == prompt
        third = reply(server, MESSAGES, **messages, **usual, max_tokens=30)
        assert last_prompt(server) == prompt
    [part] = second["output"][0]["content"]
    assert part["logprobs"] == choice["logprobs"]["content"]
    assert choice["message"]["content"] == part["text"] == third["content"][0]["text"]
    counts = third["usage"]["input_tokens"] + third["usage"]["cache_read_input_tokens"]
    assert first["usage"]["prompt_tokens"] == second["usage"]["input_tokens"] == counts
    assert (second["status"], third["stop_reason"]) == ("incomplete", "max_tokens")


@pytest.mark.parametrize(
    ("fields", "items"),
    [
        (
            {},
            "content_part.added output_text.delta output_text.delta output_text.done "
            "content_part.done",
        ),
        (
            {"tools": [TOOL], "max_output_tokens": 2},
            "content_part.added reasoning_text.delta reasoning_text.done content_part.done",
        ),
        (
            {"tools": [TOOL], "reasoning": {"effort": "high", "summary": "auto"}},
            """reasoning_summary_part.added reasoning_summary_text.delta
            reasoning_summary_text.delta reasoning_summary_text.done reasoning_summary_part.done
            output_item.done output_item.added function_call_arguments.delta
            function_call_arguments.delta function_call_arguments.done""",
        ),
    ],
)
def test_a_response_s_events_are_openai_s_and_add_up_to_it(server, fields, items):
    stream, whole = events(server, RESPONSES, **fields), reply(server, RESPONSES, **fields)
    names = [
        "created",
        "in_progress",
        "output_item.added",
        *items.split(),
        "output_item.done",
        whole["status"],
    ]
    assert [event["type"] for event in stream] == [f"response.{name}" for name in names]
    assert [event["sequence_number"] for event in stream] == [*range(len(stream))]
    TypeAdapter(list[ResponseStreamEvent]).validate_python(stream)
    Response.model_validate(whole)
    last = stream[-1]["response"]
    assert [event["item"] for event in stream if event["type"].endswith("item.done")] == last[
        "output"
    ]
    assert server.request(f"{RESPONSES}/{last['id']}")[2] == last
    ids = {"id": None, "call_id": None}
    assert [item | ids for item in last["output"]] == [item | ids for item in whole["output"]]
    assert bool(whole["usage"]["output_tokens_details"]["reasoning_tokens"]) == ("tools" in fields)


def test_a_conversation_goes_on_from_a_stored_response(server):
    first = reply(server, RESPONSES, input="one", instructions="Be brief.")
    second = reply(server, RESPONSES, input="two", previous_response_id=first["id"])
    assert server.request(f"{RESPONSES}/{first['id']}", method="DELETE")[2]["deleted"]
    third = reply(server, RESPONSES, input="three", previous_response_id=second["id"], store=False)
    turns = f"user:one|assistant:{ANSWER}|user:two|assistant:{ANSWER}|user:three"
    assert (
        last_prompt(server)
        == "".join(f"<|im_start|>{t}<end_of_utterance>" for t in turns.split("|")) + "<SAY>"
    )
    for gone in (first, third):
        status, _, found = server.request(
            RESPONSES, {"input": "a", "previous_response_id": gone["id"]}
        )
        assert (status, found["error"]["param"]) == (404, "previous_response_id")


def test_the_store_counts_a_shared_turn_once_and_forgets_the_least_used():
    store, shared = ResponseStore(100), Turn([], 70)
    for id_ in "abc":
        assert store.add(Stored({"id": id_}, (shared, Turn([], 10))))
    store.get("a")
    assert not store.add(Stored({"id": "huge"}, (Turn([], 101),)))
    assert store.add(Stored({"id": "d"}, (Turn([], 10),)))
    assert [store.get(id_).response["id"] for id_ in "acd"] == [*"acd"]
    with pytest.raises(APIError, match="forgotten"):
        store.get("b")


def test_a_message_s_events_are_anthropic_s(server):
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    stream = events(server, MESSAGES, tools=tools)
    TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(stream)
    kinds = [event.get("delta", {}).get("type", event["type"]) for event in stream]
    assert " ".join(kinds).replace("content_block_", "") == (
        "message_start start thinking_delta thinking_delta signature_delta stop "
        "start input_json_delta input_json_delta stop message_delta message_stop"
    )
    thought, call = anthropic.types.Message.model_validate(
        reply(server, MESSAGES, tools=tools)
    ).content
    assert (thought.thinking, call.input) == (THOUGHT, ARGUMENTS)
    cut = reply(server, MESSAGES, tools=tools, max_tokens=6)
    assert (cut["stop_reason"], cut["content"][1]["input"]) == ("max_tokens", {})
    brief = reply(server, MESSAGES, tools=tools, thinking={"type": "enabled", "budget_tokens": 1})
    assert brief["content"][0]["thinking"] == "I will"
    hidden = reply(
        server, MESSAGES, tools=tools, thinking={"type": "adaptive", "display": "omitted"}
    )
    assert [block["type"] for block in hidden["content"]] == ["tool_use"]


def test_a_stop_sequence_is_named(server):
    found = reply(server, MESSAGES, stop_sequences=["sun"])
    assert (found["content"][0]["text"], found["stop_reason"], found["stop_sequence"]) == (
        "It is ",
        "stop_sequence",
        "sun",
    )


def test_texts_in_files_errors_of_tools_and_a_begun_answer_reach_the_prompt(server):
    text = base64.b64encode("\ufeffcafé".encode()).decode()
    reply(
        server,
        RESPONSES,
        input=said([{"type": "input_file", "file_data": f"data:text/plain;base64,{text}"}]),
    )
    assert "user:café<" in last_prompt(server)
    document = {"type": "document", "title": "Menu. ", "source": {"type": "text", "data": "café"}}
    failed = {"type": "tool_result", "tool_use_id": "1", "content": " down", "is_error": True}
    reply(
        server,
        MESSAGES,
        messages=[*said([failed, document]), {"role": "assistant", "content": "Well"}],
    )
    assert last_prompt(server).endswith(
        "tool:Error: down<end_of_utterance><|im_start|>user:Menu. café"
        "<end_of_utterance><|im_start|>assistant:Well"
    )


def test_fields_that_mean_nothing_to_the_model_are_accepted(text_folder):
    cached = {"cache_control": {"type": "ephemeral"}}
    idle = {"store": True, "metadata": {"a": "b"}, "include": ["reasoning.encrypted_content"]}
    usual, tool = (
        {"max_tokens": 5, "temperature": 0, "tool_choice": "none"},
        {"function": {"name": "f"}},
    )
    with running_server(text_folder) as server:
        plain = reply(server, CHAT, messages=said("a"), tools=[tool], **usual)
        hinted = said([{"type": "text", "text": "a", **cached}])
        found = reply(
            server,
            CHAT,
            messages=hinted,
            tools=[tool | cached],
            reasoning_effort="low",
            **usual,
            **idle,
            **cached,
        )
        assert found["choices"] == plain["choices"]
        reply(
            server,
            RESPONSES,
            reasoning={"effort": "low", "summary": "auto"},
            max_output_tokens=2,
            prompt_cache_key="a",
            **idle,
        )
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        reply(
            server,
            MESSAGES,
            thinking={"type": "enabled", "budget_tokens": 1024},
            context_management=edits,
            **cached,
        )
        assert "unknown field" not in server.log


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools", "'web_search' is not supported"),
        ({"tools": [TOOL], "tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"input": [{"type": "computer_call"}]}, "input", "computer_call"),
        ({"input": said([{"type": "input_image", "file_id": "a"}])}, "input", "file_id"),
        (
            {"input": said([{"type": "input_image", "image_url": "data:;base64,AAAA"}])},
            "input",
            "image",
        ),
        ({"input": []}, "input", "at least one"),
        ({"input": 3}, "input", "string"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "a"}, "conversation", "previous_response_id"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "a"}}}},
            "text.format",
            "text.format",
        ),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "not supported"),
        ({"messages": said("a")}, None, "no field messages"),
        ({"n": 2}, "n", "must be 1"),
        ({"temperature": 3}, "temperature", "at most 2"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_response_request_names_its_field(server, fields, param, words, stream):
    status, _, found = server.request(RESPONSES, ASK[RESPONSES] | fields | {"stream": stream})
    assert (status, found["error"]["param"]) == (400, param) and words in found["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"max_tokens": None}, 400, "invalid_request", "max_tokens"),
        (
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            400,
            "invalid_request",
            "bash_20250124",
        ),
        ({"messages": said([{"type": "search_result"}])}, 400, "invalid_request", "search_result"),
        (
            {"messages": said([{"type": "thinking"}])},
            400,
            "invalid_request",
            "cannot have a thinking",
        ),
        (
            {"messages": said("a " * 5000), "stream": True},
            400,
            "invalid_request",
            "maximum context",
        ),
        ({"mcp_servers": [{}]}, 400, "invalid_request", "mcp_servers"),
        ({"context_management": {"edits": [{"type": "a"}]}}, 400, "invalid_request", "keep all"),
        ({"model": "claude"}, 404, "not_found", "this server has 'agent'"),
    ],
)
def test_a_bad_message_request_gets_anthropic_s_error(server, fields, status, kind, words):
    found = server.request(MESSAGES, ASK[MESSAGES] | fields)
    error = anthropic.types.ErrorResponse.model_validate(found[2]).error
    assert (found[0], error.type) == (status, f"{kind}_error") and words in error.message


@pytest.mark.parametrize("path", ASK)
def test_a_stream_that_fails_ends_with_its_protocol_s_error(server, path):
    last = events(server, path, allowed_token_ids=[70], guided_regex="x")[-1]
    assert last["type"] == "error" and "no token to choose" in last["error"]["message"]


def test_the_key_and_the_limits_guard_every_route(agent_folder):
    with running_server(agent_folder, "--api-key", "sesame", "--max-body-bytes", 99) as server:
        paths = server.request("/openapi.json", headers={"x-api-key": "sesame"})[2]["paths"]
        posted = [path for path in paths if "post" in paths[path]]
        assert {
            RESPONSES,
            f"{MESSAGES}/count_tokens",
            "/v1/embeddings",
            "/rerank",
            "/invocations",
        } < {*posted}
        for path in posted:
            for key, status, kind in (
                ("open", 401, "authentication_error"),
                ("sesame", 413, "request_too_large"),
            ):
                found = server.request(path, {"input": "a" * 99}, {"x-api-key": key})
                assert found[0] == status
                assert not path.startswith(MESSAGES) or found[2]["error"]["type"] == kind
        for path in ("/docs", "/tokenizer_info", f"{RESPONSES}/a"):
            assert server.request(path)[0] == 401
