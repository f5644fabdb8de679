"""Responses and Messages, beside the chat that they stand for."""

import base64
import json

import anthropic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from support import checkpoints
from support.agent import ANSWER, ARGUMENTS, TEMPLATE, THOUGHT, last_prompt, running_agent
from support.helpers import picture, saved
from support.servers import running_server, said

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "name": "weather", "parameters": SCHEMA}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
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


def namespace(name, *tools, description=""):
    return {"type": "namespace", "name": name, "description": description, "tools": tools}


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


def test_an_item_that_was_forgotten_names_the_way_out(server):
    status, _, found = server.request(RESPONSES, {"input": [{"id": "msg_0_0"}]})
    assert status == 404 and "store: false" in found["error"]["message"]


def test_a_hosted_tool_is_left_out_of_the_prompt_and_the_reply(server):
    found = reply(server, RESPONSES, tools=[TOOL, {"type": "web_search_preview"}])
    assert [tool["name"] for tool in found["tools"]] == ["weather"] == [found["output"][1]["name"]]
    assert "web_search" not in last_prompt(server)
    assert reply(server, MESSAGES, tools=[SEARCH])["content"][0]["text"] == ANSWER
    assert "web_search" not in last_prompt(server)


def test_a_call_goes_out_of_its_namespace_and_comes_back_into_it(server):
    tools = [TOOL, namespace("sky", {"type": "function", "name": "weather"}, description="Above.")]
    choice = {"type": "function", "name": "weather", "namespace": "sky"}
    found = reply(server, RESPONSES, tools=tools, tool_choice=choice)
    call = Response.model_validate(found).output[-1]
    assert (call.namespace, call.name, call.arguments) == ("sky", "weather", "{}")
    assert '"sky__weather", "description": "About the sky tools: Above.' in last_prompt(server)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
    reply(server, RESPONSES, tools=tools, input=[result], previous_response_id=found["id"])
    assert "<tool_call>sky__weather{}" in last_prompt(server)


def test_a_custom_tool_takes_plain_text(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: CITY"}
    custom = {"type": "custom", "name": "weather", "format": grammar}
    asked = [{"type": "additional_tools", "tools": [namespace("functions", custom)]}, *said("a")]
    stream = events(server, RESPONSES, input=asked)
    assert "start: CITY" in last_prompt(server)
    *_, delta, done, item, _ = TypeAdapter(list[ResponseStreamEvent]).validate_python(stream)
    assert (item.item.type, item.item.name) == ("custom_tool_call", "weather")
    assert delta.delta == done.input == item.item.input == "Paris"
    assert not any("function_call" in event["type"] for event in stream)
    result = {"type": "custom_tool_call_output", "call_id": item.item.call_id, "output": "Sun"}
    reply(server, RESPONSES, input=[*asked, stream[-2]["item"], result])
    assert 'weather{"input": "Paris"}' in last_prompt(server) and "tool:Sun" in last_prompt(server)


def test_a_custom_tool_s_regex_is_enforced(server):
    format_ = {"type": "grammar", "syntax": "regex", "definition": "Oslo|Bern"}
    tool = {"type": "custom", "name": "weather"}
    found = reply(server, RESPONSES, tools=[tool | {"format": format_}], tool_choice=tool)
    assert found["output"][-1]["input"] in ("Oslo", "Bern")


@pytest.mark.parametrize(("level", "words"), [("low", "short"), ("high", "detailed")])
def test_verbosity_is_told_to_the_model(server, level, words):
    found = reply(server, RESPONSES, instructions="Be kind.", text={"verbosity": level})
    prompt = last_prompt(server)
    assert found["text"]["verbosity"] == level
    assert prompt.index("Be kind.") < prompt.index(words) < prompt.index("user:a")
    reply(
        server,
        CHAT,
        messages=[{"role": "system", "content": "Be kind."}, *said("a")],
        verbosity=level,
    )
    assert last_prompt(server) == prompt


def test_input_tokens_are_those_of_the_response(server):
    fields = {"tools": [TOOL], "instructions": "Be brief."}
    counted = reply(server, f"{RESPONSES}/input_tokens", **ASK[RESPONSES], **fields)
    used = reply(server, RESPONSES, **fields)["usage"]["input_tokens"]
    assert counted == {"object": "response.input_tokens", "input_tokens": used}


def test_a_deferred_tool_is_offered_from_its_reference_to_its_removal(server):
    tools = [{"name": "find"}, {"name": "weather", "description": "Tells.", "defer_loading": True}]
    use = {"type": "tool_use", "id": "1", "name": "find", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    searched = [
        *said("a"),
        {"role": "assistant", "content": [use]},
        *said([{"type": "tool_result", "tool_use_id": "1", "content": found}]),
    ]
    named = {"type": "tool_reference", "name": "weather"}
    added, removed = (
        {"role": "system", "content": [{"type": kind, "tool": named}]}
        for kind in ("tool_addition", "tool_removal")
    )
    for messages, is_offered in (
        (said("a"), False),
        (searched, True),
        ([*said("a"), added], True),
        ([*searched, removed], False),
    ):
        reply(server, MESSAGES, tools=tools, messages=messages)
        assert ("Tells." in last_prompt(server)) == is_offered


def test_a_search_result_reaches_the_model_whole(server):
    text = [{"type": "text", "text": "Rain."}, {"type": "text", "text": "Wind."}]
    block = {"type": "search_result", "source": "b.txt", "title": "Oslo", "content": text}
    reply(server, MESSAGES, messages=said([block]))
    assert "Oslo\nSource: b.txt\nRain.\nWind." in last_prompt(server)


def test_a_system_message_is_cleared_when_it_says_so(server):
    note = {"role": "system", "content": "Note", "clear_at": "next_user_message"}
    for later, is_shown in ([], True), ([{"role": "assistant", "content": "b"}, *said("c")], False):
        reply(server, MESSAGES, messages=[*said("a"), note, *later])
        assert ("Note" in last_prompt(server)) == is_shown


def test_no_tokens_at_all_only_fills_the_cache(server):
    messages = said("Warm this up. " * 9)
    found = reply(server, MESSAGES, messages=messages, max_tokens=0)
    assert (found["content"], found["stop_reason"]) == ([], "max_tokens")
    assert found["usage"]["output_tokens"] == 0
    kinds = [event["type"] for event in events(server, MESSAGES, max_tokens=0)]
    assert kinds == ["message_start", "message_delta", "message_stop"]
    assert reply(server, MESSAGES, messages=messages)["usage"]["cache_read_input_tokens"] >= 16


@pytest.mark.parametrize(
    ("most", "reason"), [(2, "max_tokens"), (9, "model_context_window_exceeded")]
)
def test_a_full_context_is_told_from_max_tokens(server, most, reason):
    def count(text):
        return reply(server, f"{MESSAGES}/count_tokens", messages=said(text))["input_tokens"]

    messages = said("!" * (4096 - 2 - count("!") + 1))
    found = reply(server, MESSAGES, messages=messages, max_tokens=most)
    assert (found["usage"]["output_tokens"], found["stop_reason"]) == (2, reason)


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
        ({"tools": [{"type": "local_shell"}]}, "tools", "'local_shell' is not supported"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "hosted"),
        (
            {"tools": [TOOL | {"name": "a__b"}, namespace("a", TOOL | {"name": "b"})]},
            "tools",
            "two",
        ),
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
        ({"text": {"verbosity": "curt"}}, "text.verbosity", "'low', 'medium' or 'high'"),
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
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, 400, "invalid_request", "hosted"),
        ({"messages": said("!" * 5000)}, 400, "invalid_request", " tokens > 4096 maximum"),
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
    last = events(server, path, allowed_token_ids=[70], regex="x")[-1]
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
