"""The client libraries and agent frameworks that people use, each at its defaults."""

import base64
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from support.agent import ANSWER, ARGUMENTS, NAME, THOUGHT, last_prompt, running_agent
from support.helpers import picture, saved
from support.servers import running_server, said

KEY = "sesame"
PNG = saved(picture())
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells the weather.", "parameters": SCHEMA}
DOCUMENTS = [
    "The stock market fell sharply on Monday.",
    "A kitten is sleeping on the sofa.",
    "Paris is the capital of France.",
]


class City(BaseModel):
    name: Literal["Paris"]


def weather(city: str) -> str:
    """Tells the weather."""
    return f"21 degrees in {city}"


@pytest.fixture(scope="module")
def running(agent_folder):
    with running_agent(agent_folder, "--api-key", KEY) as server:
        yield server
        assert "Traceback" not in server.log and "unknown field" not in server.log


@pytest.fixture
def server(running, monkeypatch):
    """Clients find it as they find the makers' own, by these variables."""
    for maker, url in (("OPENAI", f"{running.url}/v1"), ("ANTHROPIC", running.url)):
        monkeypatch.setenv(f"{maker}_BASE_URL", url)
        monkeypatch.setenv(f"{maker}_API_KEY", KEY)
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    return running


def saw_the_image(server):
    return "<image>" in last_prompt(server) and "What is it?" in last_prompt(server)


def saw_the_round_trip(server):
    call = f"weather{json.dumps(ARGUMENTS)}"
    return (
        f"{call}</tool_call><end_of_utterance><|im_start|>tool:21 degrees in Paris"
        in last_prompt(server)
    )


def test_openai_chat(server):
    from openai import OpenAI

    chat = OpenAI().chat.completions
    parts = [
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "text", "text": "What is it?"},
    ]
    with chat.stream(model=NAME, messages=said(parts)) as stream:
        assert stream.get_final_completion().choices[0].message.content == ANSWER
    assert saw_the_image(server)

    ask = {"model": NAME, "tools": [{"type": "function", "function": FUNCTION}]}
    turn = chat.create(messages=said("Paris?"), **ask).choices[0].message
    [call] = turn.tool_calls
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": weather(**json.loads(call.function.arguments)),
    }
    assert (
        chat.create(messages=[*said("Paris?"), turn, result], **ask).choices[0].message.content
        == ANSWER
    )
    assert saw_the_round_trip(server)

    reply = chat.parse(model=NAME, messages=said("Where?"), response_format=City)
    assert reply.choices[0].message.parsed == City(name="Paris")


def test_openai_responses(server):
    from openai import OpenAI

    responses = OpenAI().responses
    parts = [
        {"type": "input_image", "image_url": URL},
        {"type": "input_text", "text": "What is it?"},
    ]
    with responses.stream(model=NAME, input=said(parts)) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == ANSWER
    assert len(deltas) > 1 and saw_the_image(server)

    ask = {"model": NAME, "tools": [{"type": "function", **FUNCTION}]}
    first = responses.create(input="Paris?", **ask)
    thought, call = first.output
    assert thought.content[0].text == THOUGHT
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": weather(**json.loads(call.arguments)),
    }
    prompts = set()
    for history in (
        {"input": [*said("Paris?"), *first.output, result]},
        {"input": [*said("Paris?"), *({"id": item.id} for item in first.output), result]},
        {"input": [result], "previous_response_id": first.id},
    ):
        assert responses.create(**history, **ask).output_text == ANSWER
        prompts.add(last_prompt(server))
    assert len(prompts) == 1 and THOUGHT in prompts.pop() and saw_the_round_trip(server)

    assert responses.parse(model=NAME, input="Where?", text_format=City).output_parsed == City(
        name="Paris"
    )


def test_anthropic(server):
    from anthropic import Anthropic

    messages, ask = Anthropic().messages, {"model": NAME, "max_tokens": 99}
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": BASE64},
    }
    question = said([image, {"type": "text", "text": "What is it?"}])
    with messages.stream(messages=question, **ask) as stream:
        assert "".join(stream.text_stream) == ANSWER
        usage = stream.get_final_message().usage
    assert saw_the_image(server)
    counted = messages.count_tokens(model=NAME, messages=question).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens

    tools = [{"name": "weather", "input_schema": SCHEMA}]
    with messages.stream(messages=said("Paris?"), tools=tools, **ask) as stream:
        first = stream.get_final_message()
    thought, call = first.content
    assert (first.stop_reason, thought.thinking) == ("tool_use", THOUGHT)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    history = [*said("Paris?"), {"role": "assistant", "content": first.content}, *said([result])]
    assert messages.create(messages=history, tools=tools, **ask).content[0].text == ANSWER
    assert THOUGHT in last_prompt(server) and saw_the_round_trip(server)

    assert messages.parse(messages=said("Where?"), output_format=City, **ask).parsed_output == City(
        name="Paris"
    )


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(server, provider):
    from pydantic_ai import Agent, BinaryContent

    def weather(city: Literal["Paris"]) -> str:
        """Its tools are strict, and their grammar has no place for the script's tokens."""
        return f"21 degrees in {city}"

    model = f"{provider}:{NAME}"
    stream = Agent(model).run_stream_sync(
        [BinaryContent(PNG, media_type="image/png"), "What is it?"]
    )
    assert "".join(stream.stream_text(delta=True)) == ANSWER and saw_the_image(server)
    assert Agent(model, tools=[weather]).run_sync("Paris?").output == ANSWER
    assert saw_the_round_trip(server)
    assert Agent(model, output_type=City).run_sync("Where?").output == City(name="Paris")


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_langchain(server, protocol):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    if protocol == "messages":
        model = ChatAnthropic(model=NAME)
    else:
        model = ChatOpenAI(
            model=NAME, **({"use_responses_api": True} if protocol == "responses" else {})
        )
    image = {"type": "image", "base64": BASE64, "mime_type": "image/png"}
    chunks = model.stream(said([image, {"type": "text", "text": "What is it?"}]))
    assert "".join(chunk.text for chunk in chunks) == ANSWER and saw_the_image(server)

    with_tools = model.bind_tools([function := tool(weather)])
    turn = with_tools.invoke("Paris?")
    results = [*map(function.invoke, turn.tool_calls)]
    assert with_tools.invoke([*said("Paris?"), turn, *results]).text == ANSWER
    assert saw_the_round_trip(server)
    assert model.with_structured_output(City).invoke("Where?") == City(name="Paris")


@pytest.mark.parametrize("provider", ["hosted_vllm", "openai", "openai/responses", "anthropic"])
def test_litellm(server, provider):
    import litellm

    base = server.url + "/v1" * (provider != "anthropic")
    ask = {"model": f"{provider}/{NAME}", "api_base": base, "api_key": KEY}
    parts = [
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "text", "text": "What is it?"},
    ]
    chunks = litellm.completion(messages=said(parts), stream=True, **ask)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    assert saw_the_image(server)

    tools = [{"type": "function", "function": FUNCTION}]
    turn = litellm.completion(messages=said("Paris?"), tools=tools, **ask).choices[0].message
    [call] = turn.tool_calls
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": weather(**json.loads(call.function.arguments)),
    }
    reply = litellm.completion(messages=[*said("Paris?"), turn, result], tools=tools, **ask)
    assert reply.choices[0].message.content == ANSWER and saw_the_round_trip(server)

    reply = litellm.completion(messages=said("Where?"), response_format=City, **ask)
    assert City.model_validate_json(reply.choices[0].message.content) == City(name="Paris")


@pytest.mark.real
def test_a_retrieval_with_embeddings_and_reranking(monkeypatch):
    import litellm
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings
    from pydantic_ai import Embedder

    # litellm has a copy of OpenAI's vocabulary, which LangChain and the server would download.
    vocabularies = Path(find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(vocabularies))
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    name, query = "sentence-transformers/all-MiniLM-L6-v2", "Where is the cat?"
    with running_server(name) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", base := f"{server.url}/v1")
        vectors = [
            row.embedding
            for row in server.client.embeddings.create(model=name, input=DOCUMENTS).data
        ]
        store = InMemoryVectorStore.from_texts(DOCUMENTS, OpenAIEmbeddings(model=name))
        assert [entry["vector"] for entry in store.store.values()] == vectors
        found = [document.page_content for document in store.similarity_search(query, k=2)]
        assert found[0] == DOCUMENTS[1]
        reply = litellm.embedding(f"hosted_vllm/{name}", DOCUMENTS, api_base=base)
        assert [row["embedding"] for row in reply.data] == vectors
        assert Embedder(f"openai:{name}").embed_documents_sync(DOCUMENTS).embeddings == vectors
        status, _, refusal = server.request("/v1/embeddings", {"input": [64, 64, 64, 64]})
        assert status == 400 and "check_embedding_ctx_length" in refusal["error"]["message"]

    with running_server(name := "cross-encoder/ms-marco-MiniLM-L6-v2") as server:
        for provider in ("hosted_vllm", "cohere"):
            reply = litellm.rerank(
                f"{provider}/{name}",
                query,
                found[::-1],
                top_n=1,
                api_base=server.url,
                api_key="none",
            )
            assert [result["index"] for result in reply.results] == [1]
