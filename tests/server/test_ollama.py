"""Ollama's API through its real clients, on one server of four models."""

import base64
import json
import os
import re
import subprocess
from datetime import UTC, datetime
from functools import partial

import anthropic
import numpy as np
import ollama
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

from foveal.cli import main
from support import ollama_store
from support.agent import ANSWER, ARGUMENTS, THOUGHT, last_prompt
from support.helpers import picture, saved
from support.servers import image_part, running_server, said, wait_until

KEY = "key"
HEADERS = {"Authorization": f"Bearer {KEY}"}
PNG = saved(picture())
GREEDY = {"temperature": 0, "num_predict": 8}
DOCUMENTS = ["the cat sat on the mat", "a dog came in", "rain"]


def weather(city: str) -> str:
    """Tells the weather."""
    return f"Warm in {city}."


@pytest.fixture(scope="module")
def server(agent_folder, text_folder, embedder_folder, reranker_folder, tmp_path_factory):
    folders = [agent_folder, text_folder, embedder_folder, reranker_folder]
    names = ["agent", "text", "embedder", "reranker"]
    models = [
        {"model": str(f), "served-model-name": n} for f, n in zip(folders, names, strict=True)
    ]
    (config := tmp_path_factory.mktemp("ollama") / "config.yaml").write_text(
        json.dumps({"models": models})
    )
    flags = ["--api-key", KEY, "--enable-log-requests", "--max-log-len", 9999]
    with running_server(f"--config={config}", *flags, "--max-body-bytes", "200k") as running:
        running.client.api_key = KEY
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def client(server):
    return ollama.Client(server.url, headers=HEADERS, trust_env=False)


@pytest.fixture
def for_langchain(server):
    return {"base_url": server.url, "client_kwargs": {"headers": HEADERS, "trust_env": False}}


def post(server, route, **fields):
    status, _, reply = server.request(route, fields, HEADERS)
    assert status == 200, reply
    return reply


def ours(server, **fields):
    """The same question through OpenAI's API."""
    return post(server, "/v1/chat/completions", model="text", messages=said("cat"), **fields)


def test_a_streamed_image_question_in_each_client(server, client, for_langchain):
    asked = [{"role": "user", "content": "What?", "images": [PNG]}]
    parts = [image_part(picture()), {"type": "text", "text": "What?"}]
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    blocks = said([{"type": "image", "source": source}, parts[1]])
    claude = anthropic.Anthropic(base_url=server.url, api_key=KEY).messages
    chunks = server.client.chat.completions
    streams = [
        lambda: (line.message.content for line in client.chat("agent", asked, stream=True)),
        lambda: (
            line.response for line in client.generate("agent", "What?", images=[PNG], stream=True)
        ),
        lambda: (c.content for c in ChatOllama(model="agent", **for_langchain).stream(said(parts))),
        lambda: (
            chunk.choices[0].delta.content
            for chunk in chunks.create(model="agent", messages=said(parts), stream=True)
        ),
        lambda: (
            event.delta.text
            for event in claude.create(model="agent", messages=blocks, max_tokens=9, stream=True)
            if event.type == "content_block_delta"
        ),
    ]
    for stream in streams:
        assert [*filter(None, stream())] == ["It is", " sunny."]
        assert last_prompt(server) == "<|im_start|>user:<image>What?<end_of_utterance><SAY>"


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_s_round_trip_with_a_thought(server, client, stream):
    messages = said("Paris?")
    reply = client.chat("agent", messages, tools=[weather], think=True, stream=stream)
    *earlier, last = lines = [*reply] if stream else [reply]
    assert (last.done, last.done_reason) == (True, "stop")
    assert not any(line.done for line in earlier)
    assert "".join(line.message.thinking or "" for line in lines) == THOUGHT
    assert not any(line.message.content for line in lines)
    [call] = calls = [call for line in lines for call in line.message.tool_calls or ()]
    assert (call.function.name, call.function.arguments) == ("weather", ARGUMENTS)
    messages += [
        {"role": "assistant", "thinking": THOUGHT, "tool_calls": calls},
        {"role": "tool", "tool_name": "weather", "content": weather(**ARGUMENTS)},
    ]
    assert client.chat("agent", messages, tools=[weather]).message.content == ANSWER
    called = f'<think>{THOUGHT}</think><tool_call>weather{{"city": "Paris"}}</tool_call>'
    assert f"{called}<end_of_utterance><|im_start|>tool:Warm in Paris." in last_prompt(server)


def test_a_tool_s_round_trip_in_langchain(server, for_langchain):
    model = ChatOllama(model="agent", reasoning=True, validate_model_on_init=True, **for_langchain)
    model, messages = model.bind_tools([own := tool(weather)]), [HumanMessage("Paris?")]
    messages.append(reply := model.invoke(messages))
    assert reply.additional_kwargs["reasoning_content"] == THOUGHT
    assert reply.usage_metadata["output_tokens"] == 9
    assert model.invoke([*messages, *map(own.invoke, reply.tool_calls)]).content == ANSWER
    assert "tool:Warm in Paris." in last_prompt(server)


def test_a_tool_s_round_trip_in_openai_s_and_anthropic_s_clients(server):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    ask = partial(server.client.chat.completions.create, model="agent", tools=tools)
    [call] = (turn := ask(messages=said("Paris?")).choices[0].message).tool_calls
    told = weather(**json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": told}
    assert ask(messages=[*said("Paris?"), turn, result]).choices[0].message.content == ANSWER
    assert "tool:Warm in Paris." in last_prompt(server)

    create = anthropic.Anthropic(base_url=server.url, api_key=KEY).messages.create
    tools = [{"name": "weather", "input_schema": schema}]
    ask = partial(create, model="agent", tools=tools, max_tokens=20)
    *_, use = blocks = ask(messages=said("Where?")).content
    result = {"type": "tool_result", "tool_use_id": use.id, "content": weather(**use.input)}
    turns = [*said("Where?"), {"role": "assistant", "content": blocks}, *said([result])]
    assert ask(messages=turns).content[0].text == ANSWER
    assert re.search(r"Where\?.*tool:Warm in Paris", last_prompt(server), re.S)


def test_a_call_that_is_cut_off_is_text_and_no_call(client):
    reply = client.chat("agent", said("a"), tools=[weather], options={"num_predict": 6})
    assert (reply.done_reason, reply.message.tool_calls) == ("length", None)
    assert reply.message.content == 'weather{"ci'


def test_a_retrieval_with_three_models(server, client, for_langchain):
    theirs = server.client.embeddings.create(model="embedder", input=DOCUMENTS)
    expected = np.array([entry.embedding for entry in theirs.data])
    reply = client.embed("embedder", DOCUMENTS)
    np.testing.assert_allclose(
        reply.embeddings, expected / np.linalg.norm(expected, axis=1)[:, None], 0, 1e-6
    )
    assert reply.prompt_eval_count == theirs.usage.prompt_tokens
    older = np.array(client.embeddings("embedder", DOCUMENTS[0]).embedding)
    np.testing.assert_allclose(older / np.linalg.norm(older), reply.embeddings[0], 0, 1e-6)
    assert len(client.embed("embedder", "cat", dimensions=8).embeddings[0]) == 8

    store = InMemoryVectorStore.from_texts(
        DOCUMENTS, OllamaEmbeddings(model="embedder", **for_langchain)
    )
    found = [each.page_content for each in store.similarity_search(DOCUMENTS[1], k=2)]
    assert found[0] == DOCUMENTS[1]
    [best] = post(server, "/v1/rerank", model="reranker", query="dog", documents=found, top_n=1)[
        "results"
    ]
    assert OllamaLLM(model="agent", **for_langchain).invoke(found[best["index"]]) == ANSWER
    assert found[best["index"]] in last_prompt(server)


def test_a_long_text_is_cut_as_ollama_cuts_it_unless_that_is_off(client):
    long = "cat " * 5000
    assert client.embed("embedder", long).embeddings
    with pytest.raises(ollama.ResponseError, match="tokens"):
        client.embed("embedder", long, truncate=False)


def test_options_are_those_of_a_chat(server, client):
    same = {"seed": 3, "temperature": 1.3, "top_k": 90, "top_p": 0.95, "min_p": 0.001}
    same |= {"presence_penalty": 0.5, "frequency_penalty": 0.5}
    hints = {"num_ctx": 4, "num_gpu": 0, "use_mmap": True, "mirostat": 0, "repeat_last_n": -1}
    options = same | hints | {"num_predict": 20, "repeat_penalty": 1.5}
    reply = client.chat("text", said("cat"), options=options, logprobs=True, top_logprobs=2)
    expected = ours(server, **same, max_tokens=20, repetition_penalty=1.5, logprobs=True)
    [choice], usage = expected["choices"], expected["usage"]
    assert reply.message.content == choice["message"]["content"]
    assert [e.logprob for e in reply.logprobs] == [
        e["logprob"] for e in choice["logprobs"]["content"]
    ]
    assert {len(entry.top_logprobs) for entry in reply.logprobs} == {2}
    assert (reply.prompt_eval_count, reply.eval_count) == (usage["prompt_tokens"], 20)
    assert reply.total_duration > reply.prompt_eval_duration + reply.eval_duration > 0

    usual = ours(server, seed=3, max_tokens=20, temperature=0.8, top_k=40, top_p=0.9)
    options = {"seed": 3, "num_predict": 20, "repeat_penalty": 1.5, "repeat_last_n": 0}
    text = client.generate("text", "cat", options=options).response
    assert text == usual["choices"][0]["message"]["content"]


def test_a_stop_may_be_a_text_or_a_token(client):
    assert client.chat("agent", said("a"), options={"stop": ["sun"]}).message.content == "It is "
    options = {"stop": ["<image>"], "logit_bias": {"5": 100}, "num_predict": 5}
    special = client.generate("agent", "a", options=options | {"stop": []}, logprobs=True)
    options["stop"] = [special.logprobs[0].token]
    reply = client.generate("agent", "a", options=options)
    assert (special.response, special.eval_count) == ("", 5)
    assert (reply.done_reason, reply.eval_count) == ("stop", 1)


def test_a_format_holds(client):
    schema = {"properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
    reply = client.chat("text", said("a"), format={"type": "object"} | schema, options={"seed": 0})
    assert json.loads(reply.message.content) == {"a": 1}
    assert client.generate("text", "a", format="json", options=GREEDY).response.startswith("{")


def test_generate_s_prompts(server, client):
    raw = client.generate("text", "cat", raw=True, options={"temperature": 0, "num_predict": 40})
    fields = {"model": "text", "prompt": "cat", "temperature": 0, "max_tokens": 40}
    assert raw.response == post(server, "/v1/completions", **fields)["choices"][0]["text"]
    first = client.generate("text", "cat", system="Be brief.", options=GREEDY)
    assert "Be brief." in last_prompt(server)
    assert len(first.context) == first.prompt_eval_count + first.eval_count
    alone, second = (
        client.generate("text", "dog", context=c, options=GREEDY) for c in (None, first.context)
    )
    assert (
        second.context[: -second.eval_count] == first.context + alone.context[: -alone.eval_count]
    )


def test_a_last_message_of_the_assistant_s_goes_on(server, client):
    client.chat("text", [*said("a"), {"role": "Assistant", "content": "The"}], options=GREEDY)
    assert last_prompt(server).endswith("assistant\nThe")


def test_think_false_ends_a_thought_that_the_template_cannot_switch_off(client):
    assert not client.chat("agent", said("a"), tools=[weather], think=False).message.thinking


def test_a_stream_is_lines_of_json_and_is_the_default(server):
    _, headers, text = server.request("/api/generate", {"model": "agent", "prompt": "a"}, HEADERS)
    assert headers["content-type"] == "application/x-ndjson"
    *lines, last = map(json.loads, text.removesuffix("\n").split("\n"))
    assert [sorted(line) for line in lines] == [["created_at", "done", "model", "response"]] * 2
    assert (last["response"], last["done"], last["eval_count"]) == ("", True, 3)


@pytest.mark.parametrize(
    ("route", "fields", "status", "cause"),
    [
        ("chat", {"model": "agnet"}, 404, "'agnet' does not exist.* Did you mean 'agent'"),
        ("show", {"model": "../text"}, 404, "does not exist"),
        ("chat", {"model": "embedder"}, 400, "embed"),
        ("embed", {"input": "a"}, 400, "embed"),
        ("chat", {"think": True}, 400, "'text' does not support thinking"),
        ("chat", {"think": "hard"}, 400, "think"),
        ("chat", {"format": "yaml"}, 400, "format"),
        ("chat", {"format": {"type": "dog"}}, 400, "format"),
        ("chat", {"keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"options": {"mirostat": 2}}, 400, "mirostat=2 is not supported"),
        ("chat", {"options": {"typical_p": 0.5}}, 400, "typical_p=0.5 is not supported"),
        ("chat", {"options": {"repeat_penalty": 2, "repeat_last_n": 9}}, 400, "repeat_last_n=9"),
        ("chat", {"options": {"temperature": "hot"}}, 400, "temperature"),
        ("chat", {"options": {"n": 2}}, 400, "n must be 1"),
        ("chat", {"messages": said("a " * 9000), "truncate": True}, 400, "maximum context"),
        ("chat", {"messages": said("a" * 200_001)}, 413, "max_body_bytes"),
        ("generate", {"images": ["AAAA"]}, 400, "takes no image"),
        ("generate", {"model": "agent", "images": ["AAAA"]}, 400, "image"),
        ("generate", {"suffix": "b"}, 400, "suffix is not supported"),
        ("generate", {"template": "{{ .Prompt }}"}, 400, "template is not supported"),
        ("generate", {"raw": True, "system": "b"}, 400, "cannot have system"),
        ("generate", {"context": [10**9]}, 400, "token id"),
        ("pull", {}, 501, "foveal pull"),
    ],
)
def test_a_refusal_has_ollama_s_shape_and_names_its_cause(server, route, fields, status, cause):
    usual = {"chat": {"messages": said("a")}, "generate": {"prompt": "a"}}.get(route, {})
    found, _, reply = server.request(f"/api/{route}", {"model": "text"} | usual | fields, HEADERS)
    assert (found, [*reply]) == (status, ["error"])
    assert re.search(cause, reply["error"])


def test_the_key_guards_every_route(server):
    stranger = ollama.Client(server.url, headers={"Authorization": "Bearer no"}, trust_env=False)
    for ask in (stranger.list, stranger.ps, lambda: stranger.chat("text", said("a"))):
        with pytest.raises(ollama.ResponseError, match=r"key.*401"):
            ask()


def test_the_models_are_listed_and_shown(server, client, text_folder):
    listed = {entry.model: entry for entry in client.list().models}
    assert [*listed] == ["agent", "text", "embedder", "reranker"]
    assert listed["text"].size == sum(file.stat().st_size for file in text_folder.iterdir())
    assert len({entry.digest for entry in listed.values()}) == 4
    assert {name: client.show(f"{name}:latest").capabilities for name in listed} == {
        "agent": ["completion", "vision", "tools", "thinking"],
        "text": ["completion"],
        "embedder": ["embedding", "rerank"],
        "reranker": ["rerank"],
    }
    shown = post(server, "/api/show", model="", name="text")
    assert shown["model_info"]["llama.context_length"] == 1024
    assert re.fullmatch(
        r"\d+\.\d+\.\d+", server.request("/api/version", None, HEADERS)[2]["version"]
    )


def test_keep_alive_loads_keeps_and_unloads(server, client, capsys):
    def seconds_left():
        running = {entry.model: entry.expires_at for entry in client.ps().models}
        return "text" in running and (running["text"] - datetime.now(UTC)).total_seconds()

    assert client.generate("text", keep_alive="2h").done_reason == "load"
    assert seconds_left() == pytest.approx(7200, abs=100)
    assert main(["ps", "--url", server.url, "--api-key", KEY]) == 0
    assert re.search(r"\ntext +[\d.]+ [MG]B +CPU +1,024 +in 1\d\d min", capsys.readouterr().out)
    client.chat("text", said("a"), options=GREEDY, keep_alive=-1)
    assert seconds_left() > 1e9
    assert client.chat("text", keep_alive=0).done_reason == "unload"
    assert not seconds_left()
    loads = server.log.count("loaded text")
    assert client.generate("text", keep_alive="0s").done_reason == "unload"
    assert server.log.count("loaded text") == loads
    assert client.generate("text", "a", options=GREEDY, keep_alive=0).load_duration > 1e6
    wait_until(lambda: not seconds_left())


@pytest.mark.slow
@ollama_store.needs_program
def test_ollama_s_command_line(agent_folder, text_folder, tmp_path):
    picture().save(photo := tmp_path / "photo.png")
    models = [{"model": str(agent_folder), "served-model-name": "agent"}, str(text_folder)]
    (config := tmp_path / "config.yaml").write_text(json.dumps({"models": models}))
    with running_server(f"--config={config}", "--keep-alive=-1") as server:

        def run(*words):
            own = {"OLLAMA_HOST": server.url, "HOME": str(tmp_path), "PATH": os.environ["PATH"]}
            command = [ollama_store.PROGRAM, *words]
            return subprocess.check_output(command, env=own, stdin=subprocess.DEVNULL, text=True)

        assert run("run", "agent", f"What is in {photo} ?").strip() == ANSWER
        assert re.search(r"\nagent +[0-9a-f]{12} ", run("list"))
        assert re.search(r"100% CPU +4096 +Forever", run("ps"))
        assert re.search(r"context length +4096.*vision", run("show", "agent"), re.S)
        run("stop", "agent")
        assert "agent" not in run("ps")
