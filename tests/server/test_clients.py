"""Requests as other languages' clients send them, and as clients of other servers spell them."""

import http.client
import json
import os
import shutil
import subprocess

import pytest

from foveal import LLM, run_batch
from support import checkpoints
from support.helpers import generate, greedy, picture, user
from support.servers import image_part, running_server, said

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
ASK = {"messages": said("The cat"), "max_tokens": 12, "temperature": 0}
SCHEMA = {"const": {"a": 1}}
AS_SCHEMA = {"structured_outputs": {"json": SCHEMA}}

JAVA = """
import java.net.URI;
import java.net.http.*;

class Main {
    public static void main(String[] words) throws Exception {
        var client = HttpClient.newHttpClient();
        var body = HttpRequest.BodyPublishers.ofString(words[1]);
        var request = HttpRequest.newBuilder(URI.create(words[0])).POST(body).build();
        client.send(request, HttpResponse.BodyHandlers.ofString());
        System.out.print(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""
GO = """
package main

import ("io"; "net/http"; "os"; "strings")

func main() {
    body := io.MultiReader(strings.NewReader(os.Args[2]))  // Of unknown length, so it is chunked.
    reply, _ := http.Post(os.Args[1], "application/json", body)
    io.Copy(os.Stdout, reply.Body)
}
"""
NODE = """
const [url, body] = process.argv.slice(1);
fetch(url, {method: "POST", body}).then(reply => reply.text()).then(console.log);
"""
PROGRAMS = {
    "java": ["java", "Main.java"],
    "go": ["go", "run", "main.go"],
    "node": ["node", "-e", NODE],
    "curl": ["curl", "-s"],
    "curl, offering HTTP/2": ["curl", "-s", "--http2"],
    "curl, expecting 100": ["curl", "-s", "-H", "Expect: 100-continue"],
}


@pytest.fixture(scope="module")
def server(vision_folder):
    cap = ["--override-generation-config", '{"max_new_tokens": 20}']
    with running_server(vision_folder, *cap) as running:
        yield running
        assert "Traceback" not in running.log and "pgrade" not in running.log


def reply(server, fields=None, path=CHAT, **more):
    status, _, found = server.request(path, (ASK if path == CHAT else {}) | (fields or {}) | more)
    assert status == 200, found
    return found


def test_a_request_that_offers_an_upgrade_keeps_its_body(server):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAEAAEAA",
    }
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    for _ in range(2):
        connection.request("POST", CHAT, json.dumps(ASK), offer)
        assert json.load(connection.getresponse())["choices"] == reply(server)["choices"]
    connection.close()


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_client_s_defaults_get_the_answer(server, tmp_path, name):
    if not shutil.which((program := PROGRAMS[name])[0]):
        pytest.skip(f"there is no {program[0]}")
    (tmp_path / "Main.java").write_text(JAVA)
    (tmp_path / "main.go").write_text(GO)
    words = [server.url + CHAT, *["-d"] * name.startswith("curl"), json.dumps(ASK)]
    direct = os.environ | {"no_proxy": "127.0.0.1", "JAVA_TOOL_OPTIONS": ""}
    printed = subprocess.check_output([*program, *words], cwd=tmp_path, env=direct)
    assert json.loads(printed)["choices"] == reply(server)["choices"]


def test_half_an_emoji_is_a_replacement_character(server):
    def tokens(text):
        return reply(server, messages=said(text), return_token_ids=True)["prompt_token_ids"]

    assert tokens("\ude00😀 \\ud83d \ud83d") == tokens("\ufffd😀 \\ud83d \ufffd")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, AS_SCHEMA),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, AS_SCHEMA),
        ({"json_schema": SCHEMA}, AS_SCHEMA),
        ({"format": SCHEMA}, AS_SCHEMA),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        ({"grammar": 'root ::= "a"'}, {"structured_outputs": {"regex": "a"}}),
        ({"ebnf": 'root ::= "a"'}, {"structured_outputs": {"regex": "a"}}),
        ({"regex": "a"}, {"structured_outputs": {"regex": "a"}}),
        ({"n_predict": 2, "max_tokens": None}, {"max_tokens": 2}),
        ({"options": {"num_predict": 2}, "max_tokens": None}, {"max_tokens": 2}),
        ({"extra_body": {"repeat_penalty": 9, "n_predict": -1}}, {"repetition_penalty": 9}),
        ({"do_sample": False, "temperature": 2, "max_tokens": 2}, {"max_tokens": 2}),
    ],
)
def test_another_server_s_field_is_honoured(server, theirs, ours):
    choices = reply(server, theirs)["choices"]
    assert choices == reply(server, ours)["choices"] != reply(server)["choices"]


def test_another_server_s_field_that_asks_for_nothing_passes(server):
    idle = {"mirostat": 0, "typical_p": 1.0, "repeat_last_n": 64, "grammar": "", "think": False}
    idle |= {"best_of": 1, "guided_json": None}
    assert reply(server, idle)["choices"] == reply(server)["choices"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"options": {"typical_p": 0.5}}, "typical_p"),
        (CHAT, {"system": "Be brief."}, "system"),
        (CHAT, {"n_predict": 3}, "max_tokens"),
        (CHAT, {"think": True, "reasoning_effort": "low"}, "reasoning_effort"),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking"),
        (CHAT, {"response_format": {"type": "json_object", "regex": "a"}}, "response_format"),
        (CHAT, {"response_format": {"type": "text", "schema": SCHEMA}}, "response_format"),
        (CHAT, {"logprob_token_ids": [70]}, "logprob_token_ids"),
        (CHAT, {"logprob_token_ids": [10**6], "logprobs": True}, "logprob_token_ids"),
        (CHAT, {"prompt": "a"}, "prompt"),
        (COMPLETE, {"prompt": "a", "messages": None, "tools": [{}]}, "tools"),
    ],
)
def test_a_field_that_is_not_honoured_is_refused(server, path, fields, param):
    status, _, found = server.request(path, ASK | fields)
    assert (status, found["error"]["param"]) == (400, param)


def test_named_tokens_get_their_logprobs(server, vision_folder):
    llm, ids = LLM(vision_folder, max_logprobs=-1), [70, 3, 200]
    rows = generate(llm, "The cat", greedy(3, logprobs=-1)).outputs[0].logprobs
    expected = [{id_: row[id_] for id_ in [next(iter(row)), *ids]} for row in rows]
    assert (
        generate(llm, "The cat", greedy(3, logprob_token_ids=ids)).outputs[0].logprobs == expected
    )

    ask = {"logprob_token_ids": ids, "return_tokens_as_token_ids": True, "ignore_eos": True}
    by_name = [{f"token_id:{id_}": s.logprob for id_, s in row.items()} for row in expected]
    found = reply(server, ask, COMPLETE, prompt="The cat", logprobs=1, max_tokens=3, temperature=0)
    assert found["choices"][0]["logprobs"]["top_logprobs"] == by_name
    for entry in reply(server, ask, logprobs=True)["choices"][0]["logprobs"]["content"]:
        listed = {top["token"] for top in entry["top_logprobs"]}
        assert listed == {entry["token"], *(f"token_id:{id_}" for id_ in ids)}


def test_the_operator_s_max_new_tokens_is_a_cap_and_the_model_s_a_default(
    server, text_folder, tmp_path
):
    long = {"max_tokens": 50, "ignore_eos": True}
    assert reply(server, long)["usage"]["completion_tokens"] == 20
    assert reply(server, long, COMPLETE, prompt="a")["usage"]["completion_tokens"] == 20
    folder = checkpoints.copy_with(text_folder, tmp_path, generation_config={"max_new_tokens": 20})
    request = {"custom_id": "a", "url": CHAT, "body": ASK | long}
    for options, length in (({}, 50), ({"generation_config": folder}, 20)):
        [row] = run_batch(folder, [request], **options)
        assert row["response"]["body"]["usage"]["completion_tokens"] == length


def test_fields_that_were_not_asked_for_are_null_as_in_vllm(server):
    chat, completion = reply(server), reply(server, path=COMPLETE, prompt="a")["choices"][0]
    assert chat["prompt_logprobs"] is chat["prompt_token_ids"] is None
    assert chat["choices"][0]["token_ids"] is chat["choices"][0]["message"]["refusal"] is None
    assert completion["prompt_logprobs"] is completion["token_ids"] is None


def test_continuous_usage_counts_the_tokens_that_have_been_sent(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    text = reply(
        server, n=3, temperature=1, stream=True, stream_options=options, return_token_ids=True
    )
    sent = 0
    for event in text.split("\n\n")[:-2]:
        chunk = json.loads(event.removeprefix("data: "))
        sent += sum(len(choice.get("token_ids") or ()) for choice in chunk["choices"])
        assert chunk["usage"]["completion_tokens"] == sent
    assert sent > 3


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": said("a " * 2000)}),
        (CHAT, {"messages": user(*[image_part(picture())] * 20)}),
        (COMPLETE, {"prompt": [70] * 1024}),
    ],
)
def test_an_overflow_has_the_words_that_clients_look_for(server, path, body):
    status, _, found = server.request(path, body)
    assert status == 400
    assert "This model's maximum context length is 1024 tokens" in found["error"]["message"]
