"""Predicted outputs, and streams whose steps bring several tokens."""

import json

import pytest

from foveal import LLM, InputError, SamplingParams, run_batch
from support.agent import ANSWER, ARGUMENTS, NAME, THOUGHT, running_agent
from support.engines import counting
from support.helpers import answer, generate, greedy
from support.scripted import save_reciter
from support.servers import said

WORDS = [f" word{number}" for number in range(40)]
# A word is missing, one is added and one is wrong.
PREDICTION = "".join([*WORDS[:10], *WORDS[11:20], "The cat", *WORDS[20:30], "?", *WORDS[31:]])
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return save_reciter(tmp_path_factory.mktemp("reciter"), [["<go>", *WORDS]])


@pytest.fixture(scope="module")
def server(agent_folder):
    with running_agent(agent_folder, "--speculative-config", '{"method": "auto"}') as running:
        yield running


def test_a_prediction_saves_steps_and_changes_nothing(reciter):
    outputs, steps = [], []
    for prediction in (None, PREDICTION):
        llm, counts = counting(LLM(reciter))
        outputs.append(
            generate(
                llm,
                "<go>",
                SamplingParams(temperature=0, max_tokens=50, logprobs=1, prediction=prediction),
            )
        )
        steps.append(counts.steps)
    assert answer(outputs[0]) == answer(outputs[1])
    assert outputs[1].outputs[0].text == "".join(WORDS)
    assert steps[0] == 41 > 2.5 * steps[1]
    assert outputs[1].metrics.accepted_prediction_tokens == counts.accepted
    assert outputs[1].metrics.rejected_prediction_tokens == counts.drafted - counts.accepted > 0


@pytest.mark.parametrize(
    "content", [PREDICTION, [{"type": "text", "text": t} for t in (PREDICTION[:9], PREDICTION[9:])]]
)
def test_usage_counts_the_prediction_s_tokens(reciter, content):
    body = {"messages": said("<go>"), "temperature": 0}
    lines = [
        {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body | more}
        for name, more in (
            ("a", {"prediction": {"type": "content", "content": content}}),
            ("b", {}),
        )
    ]
    rows = {row["custom_id"]: row["response"]["body"]["usage"] for row in run_batch(reciter, lines)}
    details = rows["a"]["completion_tokens_details"]
    assert details["accepted_prediction_tokens"] > 20 and details["rejected_prediction_tokens"] > 0
    assert rows["a"]["completion_tokens"] == rows["b"]["completion_tokens"]
    assert "completion_tokens_details" not in rows["b"]


def test_only_the_start_of_a_huge_prediction_is_read(llm, monkeypatch):
    lengths, tokenizer = [], llm.get_tokenizer()
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda t, *a, **k: lengths.append(len(t)) or encode(t, *a, **k)
    )
    generate(llm, "cat", greedy(4, prediction="cat " * 10**6))
    assert 1000 < max(lengths) < 10_000


@pytest.mark.parametrize("prediction", [5, ["a"], "\ud800"])
def test_a_prediction_that_is_no_text_is_refused(llm, prediction):
    with pytest.raises(InputError) as refusal:
        generate(llm, "cat", greedy(prediction=prediction))
    assert "prediction" in f"{refusal.value.param}: {refusal.value}"


@pytest.mark.parametrize("prediction", ["a", {"type": "file", "content": "a"}, {"type": "content"}])
def test_a_malformed_prediction_gets_a_400(server, prediction):
    body = {"messages": said("a"), "prediction": prediction}
    status, _, reply = server.request("/v1/chat/completions", body)
    assert status == 400 and "prediction" in reply["error"]["message"]


def test_openai_s_client_reads_repeated_streams_and_a_prediction_s_usage(server):
    for _ in range(5):
        with server.client.chat.completions.stream(
            model=NAME, messages=said("a"), tools=TOOLS, temperature=0
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        assert (message.reasoning, json.loads(message.tool_calls[0].function.arguments)) == (
            THOUGHT,
            ARGUMENTS,
        )
    prediction = {"type": "content", "content": ANSWER}
    reply = server.client.chat.completions.create(
        model=NAME, messages=said("a"), prediction=prediction, temperature=0
    )
    details = reply.usage.completion_tokens_details
    assert (reply.choices[0].message.content, details.rejected_prediction_tokens) == (ANSWER, 0)
