"""The published SmolLM2 and SmolVLM behind a real server, through OpenAI's client."""

import pydantic
import pytest
from PIL import Image

from foveal import LLM
from support.helpers import EXAMPLES, chat, greedy, user
from support.servers import both_ways, image_part, running_server, said

pytestmark = pytest.mark.real

LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CITY = {"properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "parameters": CITY | {"additionalProperties": False}}
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(scope="module")
def client():
    with running_server(LM) as server:
        yield server.client


@pytest.mark.slow
def test_two_ranks_see_the_cat():
    flags = ["-tp", 2, "--trust-remote-code", "--mm_encoder_tp_mode", "data"]
    with running_server(VLM, *flags, "--max-image-tokens", 200) as server:
        messages = user(image_part(Image.open(EXAMPLES / "cat.jpg")), "What animal is this?")
        [choice] = both_ways(server.client, messages=messages, max_tokens=12)
    assert "cat" in choice["content"].lower()


def test_a_stop_string_that_spans_tokens(client):
    ask = {"model": LM, "messages": said("What is the capital of France?"), "max_tokens": 20}
    [whole] = both_ways(client, **ask)
    assert (
        whole["content"]
        == chat(LLM(LM), ask["messages"], greedy(20, ignore_eos=False)).outputs[0].text
    )
    [cut] = both_ways(client, **ask, stop=["nce is Pa", "of Spain"])
    assert (cut["content"], cut["reason"]) == ("The capital of Fra", "stop")


def test_characters_that_span_tokens(client):
    ask = {"messages": said("Repeat this: 東京🙂"), "logprobs": True, "max_tokens": 30}
    [choice] = both_ways(client, **ask, extra_body={"structured_outputs": {"choice": ["東京🙂"]}})
    assert choice["content"] == "東京🙂"
    assert b"".join(bytes(entry.bytes) for entry in choice["logprobs"]) == "東京🙂".encode()
    assert len(choice["logprobs"]) > 3
    [cut] = both_ways(
        client, **ask | {"max_tokens": 1}, extra_body={"structured_outputs": {"choice": ["🙂"]}}
    )
    assert cut["content"] == "\ufffd"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": WEATHER}])
def test_a_tool_call(client, choice):
    ask = {"messages": said("What is the weather in Paris?"), "tools": TOOLS, "max_tokens": 60}
    [answer] = both_ways(client, **ask, tool_choice=choice, parallel_tool_calls=False)
    assert answer["calls"] == [("get_weather", {"city": "Paris"})]


def test_the_client_parses_a_pydantic_model(client):
    class Capital(pydantic.BaseModel):
        country: str
        capital: str

    question = said("Give the country France and its capital, as JSON.")
    reply = client.chat.completions.parse(
        model=LM, messages=question, response_format=Capital, temperature=0, max_tokens=60
    )
    assert reply.choices[0].message.parsed.capital == "Paris"


@pytest.mark.slow
def test_a_photo_over_http_is_llm_s_photo():
    photo, question = Image.open(EXAMPLES / "cat.jpg"), "What animal is this?"
    params = greedy(12, ignore_eos=False, logprobs=0)
    [expected] = chat(LLM(VLM, max_image_tokens=256), user(photo, question), params).outputs
    with running_server(VLM) as server:
        messages = user(image_part(photo, detail="low"), question)
        [choice] = both_ways(server.client, messages=messages, max_tokens=12, logprobs=True)
    assert "cat" in choice["content"].lower()
    assert choice["content"] == expected.text
    assert sum(entry.logprob for entry in choice["logprobs"]) == expected.cumulative_logprob
