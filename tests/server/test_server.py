"""The generating routes of a real server process, through OpenAI's client."""

import base64
import io
import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from openai.types import completion_create_params as completion_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_params

import foveal
from foveal import LLM, SamplingParams
from foveal.protocols.bodies import ChatBody, CompletionBody
from foveal.protocols.dialects import HARMLESS, REFUSED
from foveal.removed import REMEDIES
from foveal.version import COMMIT
from support import checkpoints
from support.engines import client_of, engine_of
from support.helpers import chat, generate, greedy, picture, token_ids, user
from support.servers import both_ways, image_part, running_server, said

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
NO_END = {"ignore_eos": True}

# OpenAI's client calls its completions route so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def server(vision_folder):
    flags = ["--served_model_name", "tiny", "alias", "--enable-mm-embeds", "--max-body-bytes", "1M"]
    with running_server(vision_folder, *flags) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def vlm(vision_folder):
    return LLM(vision_folder)


def test_a_chat_is_llm_s_chat_to_the_bit(server, vlm):
    params = SamplingParams(n=3, seed=5, max_tokens=30, top_k=50, logprobs=2, ignore_eos=True)
    expected = chat(vlm, user(picture(), "What?"), params).outputs
    choices = both_ways(
        server.client,
        messages=user(image_part(picture()), "What?"),
        n=3,
        seed=5,
        temperature=1,
        max_completion_tokens=30,
        logprobs=True,
        top_logprobs=2,
        extra_body={"top_k": 50} | NO_END,
    )
    special = {token.encode() for token in vlm.get_tokenizer().all_special_tokens}
    for choice, theirs in zip(choices, expected, strict=True):
        assert (choice["content"], choice["reason"]) == (theirs.text, "length")
        rows = zip(theirs.token_ids, theirs.logprobs, choice["logprobs"], strict=True)
        for token, row, entry in rows:
            assert entry.logprob == row[token].logprob
            best = sorted((scored.logprob for scored in row.values()), reverse=True)[:2]
            assert [top.logprob for top in entry.top_logprobs] == best
        spelled = [bytes(entry.bytes) for entry in choice["logprobs"]]
        text = b"".join(piece for piece in spelled if piece not in special)
        assert text.decode(errors="replace") == theirs.text


def test_concurrent_requests_get_the_answers_that_they_get_alone(server, vlm):
    prompts = [token_ids(5 + 9 * seed, seed) for seed in range(24)]

    def ask(prompt):
        chunks = server.client.completions.create(
            model="tiny", prompt=prompt, temperature=0, stream=True, extra_body=NO_END
        )
        return "".join(chunk.choices[0].text for chunk in chunks)

    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(ask, prompts))
    assert texts == [generate(vlm, prompt, greedy(16)).outputs[0].text for prompt in prompts]


def test_a_stream_has_vllm_s_shape(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": said("a"), "max_tokens": 3, "stream": True, "stream_options": options}
    status, headers, text = server.request(CHAT, body | NO_END, {"X-Request-Id": "mine"})
    *events, done, rest = text.split("\n\n")
    assert (status, headers.get_content_type()) == (200, "text/event-stream")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert {(c["id"], c["object"], c["model"]) for c in chunks} == {
        ("chatcmpl-mine", "chat.completion.chunk", "tiny")
    }
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    # The role's chunk has a token behind it already, so it cannot flatter the time to the first.
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 3, 3]
    assert chunks[-2]["choices"][0]["finish_reason"] == "length"


def test_a_chat_fills_the_context_and_a_completion_has_16_tokens(server):
    usage = server.request(CHAT, {"messages": said("a " * 450)} | NO_END)[2]["usage"]
    assert usage["total_tokens"] == 1024
    usage = server.request(COMPLETE, {"prompt": "a", "max_tokens": None} | NO_END)[2]["usage"]
    assert usage["completion_tokens"] == 16


def test_cached_tokens_are_counted_and_a_salt_keeps_them_apart(server):
    def cached(**fields):
        reply = server.request(CHAT, {"messages": said("zq" * 40), "max_tokens": 1} | fields)[2]
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="other")] == [0, 80, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_each_of_several_prompts(server, vlm, stream):
    prompts = ["The cat sat", "A dog"]
    reply = server.client.completions.create(
        model="alias",
        prompt=prompts,
        n=2,
        seed=1,
        max_tokens=3,
        echo=True,
        logprobs=1,
        stream=stream,
        extra_body=NO_END,
    )
    pieces = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    params = SamplingParams(n=2, seed=1, max_tokens=3, logprobs=1, prompt_logprobs=1, **NO_END)
    for index in range(4):
        output = generate(vlm, prompts[index // 2], params)
        own, theirs = [p for p in pieces if p.index == index], output.outputs[index % 2]
        assert "".join(piece.text for piece in own) == output.prompt + theirs.text
        ids, rows = (
            output.prompt_token_ids + theirs.token_ids,
            output.prompt_logprobs + theirs.logprobs,
        )
        expected = [row and row[token].logprob for token, row in zip(ids, rows, strict=True)]
        assert [x for piece in own for x in piece.logprobs.token_logprobs] == expected
        lengths = [len(token) for piece in own for token in piece.logprobs.tokens]
        offsets = [x for piece in own for x in piece.logprobs.text_offset]
        assert offsets == np.cumsum([0, *lengths[:-1]]).tolist()


def test_echo_with_no_tokens_only_scores_the_prompt(server):
    body = {"prompt": [60, 61, 62], "echo": True, "logprobs": 0, "max_tokens": 0}
    reply = server.request(COMPLETE, body | {"return_tokens_as_token_ids": True})[2]
    assert reply["choices"][0]["logprobs"]["tokens"] == [f"token_id:{n}" for n in (60, 61, 62)]
    assert reply["usage"]["completion_tokens"] == 0


def test_a_chat_s_echo_repeats_the_message_that_it_continues(server):
    body = {
        "messages": [*said("a"), {"role": "assistant", "content": "So far"}],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "max_tokens": 4,
        "temperature": 0,
    }
    plain, echoed = (server.request(CHAT, body | {"echo": echo})[2] for echo in (False, True))
    assert echoed["choices"][0]["message"]["content"] == (
        "So far" + plain["choices"][0]["message"]["content"]
    )


def test_a_banned_token_s_logprob_is_floored(server):
    [choice] = both_ways(
        server.client,
        messages=said("a"),
        logprobs=True,
        top_logprobs=3,
        extra_body={"structured_outputs": {"choice": ["z"]}},
    )
    assert [top.logprob for top in choice["logprobs"][0].top_logprobs] == [0, -9999, -9999]


@pytest.mark.parametrize("writer", [np.save, lambda f, x: torch.save(torch.from_numpy(x), f)])
def test_embeddings_give_their_image_s_answer(server, vlm, writer):
    one_view = {"do_image_splitting": False}
    expected = chat(vlm, user(picture(), "?"), greedy(9), mm_processor_kwargs=one_view)
    prompt = client_of(vlm).prompts.from_chat(
        user(picture(), "?"), foveal.prompts.chat.ChatOptions(), one_view
    )
    writer(file := io.BytesIO(), engine_of(vlm).embeddings(prompt.media[0]))
    part = {"type": "image_embeds", "image_embeds": base64.b64encode(file.getvalue()).decode()}
    [choice] = both_ways(server.client, messages=user(part, "?"), max_tokens=9, extra_body=NO_END)
    assert choice["content"] == expected.outputs[0].text


def test_a_video_part_takes_media_io_kwargs(family):
    frames = ",".join(
        image_part(picture(56, 56, seed))["image_url"]["url"].partition(",")[2] for seed in range(8)
    )
    part = {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}
    body = {"messages": user(part, "?"), "max_tokens": 2}
    with running_server(family("qwen2.5-vl").folder) as server:
        [whole] = server.request(CHAT, body)[2]["media"]
        [half] = server.request(CHAT, body | {"media_io_kwargs": {"video": {"num_frames": 4}}})[2][
            "media"
        ]
    assert (whole["modality"], whole["frames"], half["frames"]) == ("video", 8, 4)
    assert whole["num_tokens"] == 2 * half["num_tokens"]


def test_tokenize_reports_what_the_model_would_see(server):
    body = {"messages": user(image_part(picture(60, 40)), "Hi")}
    counted = server.request("/tokenize", body)[2]
    reply = server.request(CHAT, body | {"max_tokens": 1, "return_token_ids": True})[2]
    assert counted["tokens"] == reply["prompt_token_ids"]
    assert (counted["count"], counted["max_model_len"]) == (reply["usage"]["prompt_tokens"], 1024)
    [seen] = counted["media"]
    assert [seen] == reply["media"]
    assert (seen["original_size"], seen["size"], seen["views"]) == ([60, 40], [72, 48], 7)
    assert seen["num_tokens"] == 7 * checkpoints.TOKENS_PER_VIEW
    [small] = server.request("/tokenize", body | {"max_image_tokens": 20})[2]["media"]
    assert (small["size"], small["num_tokens"]) == ([24, 24], checkpoints.TOKENS_PER_VIEW)


@pytest.mark.parametrize("text", ["", "naïve 東京", "too long " * 999])
def test_detokenize_undoes_tokenize(server, text):
    counted = server.request("/tokenize", {"prompt": text, "return_token_strs": True})[2]
    assert len(counted["token_strs"]) == counted["count"]
    assert server.request("/detokenize", {"tokens": counted["tokens"]})[2] == {"prompt": text}


def test_the_small_routes(server):
    cards = list(server.client.models.list())
    assert [(card.id, card.max_model_len) for card in cards] == [("tiny", 1024), ("alias", 1024)]
    assert server.client.models.retrieve("alias").input_modalities == ["text", "image"]
    assert server.request("/version")[2] == {"version": foveal.__version__, "commit": COMMIT}
    assert server.request("/load")[2] == {"server_load": 0}
    assert [server.request(path)[::2] for path in ("/health", "/ping")] == [(200, "")] * 2


def test_metrics_count_a_request(server):
    expected = {
        "prompt_tokens_total": 40,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 40,
        "prefix_cache_hits_total": 32,
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 8,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 10,
        "iteration_tokens_total_sum": 2 * 8 + 8,
        "request_time_per_output_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        **{
            f"request_{n}_time_seconds_count": 2
            for n in ("queue", "prefill", "decode", "inference")
        },
        **dict.fromkeys(["num_requests_running", "num_requests_waiting", "cache_config_info"], 0),
        "kv_cache_usage_perc": 0,
        **dict.fromkeys(
            ["num_preemptions_total", "mm_cache_queries_total", "mm_cache_hits_total"], 0
        ),
    }
    body = {"prompt": token_ids(40, seed=99), "max_tokens": 5} | NO_END
    server.request(COMPLETE, body)
    before = {name: server.metric(name, model_name="tiny", engine="0") for name in expected}
    server.request(COMPLETE, body | {"n": 2})
    assert {name: server.metric(name) - before[name] for name in expected} == expected


def schema(value):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}
    }


TOOL = {"type": "function", "function": {"name": "f"}}
BAD_CHATS = [
    ({"messages": None}, "messages", "required"),
    ({"messages": []}, "messages", "at least one"),
    ({"messages": "hi"}, "messages", "array"),
    ({"messages": [{"role": "user", "content": 5}]}, "messages", "message 0"),
    ({"messages": said("a " * 2000)}, "messages", "max_model_len is 1024"),
    ({"messages": user({"type": "input_audio"})}, "messages", "takes no audio"),
    ({"messages": user({"image_url": "data:;base64,AAAA"})}, "messages", "image 0: it is not an"),
    ({"messages": user({"image_url": "file:///a.png"})}, "messages", "allowed_local_media_path"),
    ({"messages": user(image_part(picture(), detail="huge"))}, "messages", "detail"),
    ({"messages": user(image_part(picture())), "max_image_tokens": 3}, "messages", "at least 9"),
    ({"temperature": "warm"}, "temperature", "number"),
    ({"temperature": 3}, "temperature", "at most 2"),
    ({"temperature": math.nan}, "temperature", "finite"),
    ({"max_tokens": 0}, "max_tokens", "at least 1"),
    ({"max_completion_tokens": 0}, "max_completion_tokens", "1"),
    ({"n": 5000}, "n", "the queue holds"),
    ({"n": 2, "best_of": 3}, "best_of", "not supported"),
    ({"stop": [1]}, "stop", "stop.0"),
    ({"stop": ["x"] * 257}, "stop", "at most 256 items"),
    ({"stop": ["x" * 2000]}, "stop", "at most 1024"),
    ({"stop_token_ids": [10**20]}, "stop_token_ids", "beyond"),
    ({"logit_bias": {"x": 1}}, "logit_bias", "integer"),
    ({"allowed_token_ids": [2], "min_tokens": 1}, "allowed_token_ids", "no token"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "max_logprobs is 20"),
    ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    ({"repetition_detection": {"size": 1}}, "repetition_detection", "size"),
    ({"stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
    ({"use_beam_search": True}, "use_beam_search", "not supported"),
    ({"chat_template": "{{ 1 }}"}, "chat_template", "--trust-request-chat-template"),
    ({"chat_template_kwargs": {"messages": []}}, "messages", "chat_template_kwargs"),
    ({"mm_processor_kwargs": {"crop": 1}}, "mm_processor_kwargs", "crop"),
    ({"mm_processor_kwargs": {"size": {"longest_edge": 99}}}, "mm_processor_kwargs", "--trust-req"),
    ({"media_io_kwargs": {"smell": {}}}, "media_io_kwargs", "smell"),
    ({"response_format": {"type": "xml"}}, "response_format", "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
    (schema({"type": "nothing"}), "response_format", "nothing"),
    ({"regex": "(", "stream": True}, "regex", "cannot be compiled"),
    ({"regex": "a", "structured_outputs": {"choice": ["a"]}}, "regex", "cannot go together"),
    ({"structured_outputs": {"xml": 1}}, "structured_outputs", "xml"),
    ({"tools": [{"type": "function"}]}, "tools", "tools.0.function"),
    ({"tool_choice": "required"}, "tool_choice", "needs tools"),
    ({"tools": [TOOL], "tool_choice": "any"}, "tool_choice", "'required'"),
    ({"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice", "'g'"),
    ({"tools": [TOOL], "tool_choice": "required", "regex": "a"}, "regex", "call"),
]
BAD = [
    *((CHAT, {"messages": said("a")} | fields, *expected) for fields, *expected in BAD_CHATS),
    (COMPLETE, {"prompt": []}, "prompt", "empty"),
    (COMPLETE, {"prompt": ["a", ""]}, "prompt", "empty"),
    (COMPLETE, {"prompt": [1, 10**6]}, "prompt", "token id"),
    (COMPLETE, {"prompt": "a", "suffix": "b"}, "suffix", "not supported"),
    (COMPLETE, b'{"prompt": "a"', None, "Invalid JSON"),
    (COMPLETE, b'{"prompt": "\xff"}', None, "Invalid JSON"),
    (COMPLETE, b"[" * 100_000, None, "recursion limit"),
    (COMPLETE, b"[]", None, "object"),
    ("/tokenize", {}, "prompt", "either"),
    ("/detokenize", {"tokens": [2**70]}, "tokens", "beyond"),
]


@pytest.mark.parametrize(("path", "body", "param", "words"), BAD, ids=range(len(BAD)))
def test_a_bad_request_gets_400_and_its_field_s_name(server, path, body, param, words):
    status, _, reply = server.request(path, body)
    message = reply["error"].pop("message")
    assert (status, reply) == (
        400,
        {"error": {"type": "BadRequestError", "param": param, "code": 400}},
    )
    assert words in message
    assert server.request("/load")[2] == {"server_load": 0}


def test_a_removed_field_gets_400_and_what_to_use(server):
    chat = {"messages": said("a"), "max_tokens": 1}
    for name, remedy in REMEDIES["field"].items():
        for path, body in (
            (CHAT, chat | {name: "a"}),
            (CHAT, chat | {"extra_body": {name: "a"}}),
            (COMPLETE, {"prompt": "a", name: "a"}),
            ("/v1/messages", chat | {name: "a"}),
            ("/v1/responses", {"input": "a", name: "a"}),
            ("/v1/embeddings", {"input": "a", name: False}),
        ):
            status, _, reply = server.request(path, body)
            expected = f"the field {name} has been removed; {remedy}"
            assert (status, reply["error"]["message"]) == (400, expected)


@pytest.mark.parametrize(
    ("status", "arguments"),
    [
        (404, (CHAT, {"model": "gpt", "messages": said("a")})),
        (404, ("/v1/nothing",)),
        (404, ("/playground/..%2Fapp.py",)),
        (405, (CHAT,)),
        (413, (COMPLETE, b"", {"Content-Length": str(2**20 + 1)})),
        (415, (COMPLETE, {"prompt": "a"}, {"Content-Type": "text/plain", "Origin": "null"})),
        (415, (COMPLETE, {"prompt": "a"}, {"Content-Encoding": "gzip"})),
    ],
)
def test_other_errors_have_the_same_shape(server, status, arguments):
    found, _, reply = server.request(*arguments)
    assert found == reply["error"]["code"] == status


def test_an_error_in_a_stream_is_its_last_event(server):
    body = {"prompt": "a", "allowed_token_ids": [2], "min_tokens": 1, "stream": True}
    error, done, _ = server.request(COMPLETE, body)[2].split("\n\n")
    assert json.loads(error.removeprefix("data: "))["error"]["param"] == "allowed_token_ids"
    assert done == "data: [DONE]"


def test_an_unknown_field_is_logged_once_and_as_text(server):
    for _ in range(2):
        assert server.request(COMPLETE, {"prompt": "a", "user": "me", "odd\nline": 1})[0] == 200
    assert server.log.count("unknown field") == server.log.count(r"field 'odd\nline'") == 1


def test_a_url_to_a_private_address_is_not_fetched(server, served_folder, tmp_path):
    picture().save(tmp_path / "a.png")
    body = {"messages": user({"image_url": f"{served_folder}/a.png"})}
    assert "no public address" in server.request(CHAT, body)[2]["error"]["message"]


def test_bench_serve_runs_against_it(server, vision_folder, capsys):
    from foveal.cli import main

    words = (
        f"bench serve --base-url {server.url} --endpoint-type openai-chat --model tiny "
        f"--tokenizer {vision_folder} --dataset-name random-mm --random-input-len 30 "
        "--random-mm-base-items-per-request 3 --random-mm-bucket-config {(64,64,1):1} "
        "--random-output-len 5 --max-concurrency 2 --num-prompts 4"
    )
    assert main(words.split()) == 0
    report = dict(line.split(":") for line in capsys.readouterr().out.splitlines() if ":" in line)
    assert (int(report["Successful requests"]), int(report["Total generated tokens"])) == (4, 20)


def test_every_field_of_openai_s_is_known():
    for theirs, ours in [(chat_params, ChatBody), (completion_params, CompletionBody)]:
        fields = theirs.CompletionCreateParamsStreaming.__annotations__.keys()
        assert not fields - {*ours.model_fields, *REFUSED, *HARMLESS}


def test_replies_fit_openai_s_types(server):
    body = {"messages": said("a"), "max_tokens": 2, "logprobs": True, "top_logprobs": 1}
    ChatCompletion.model_validate(server.request(CHAT, body)[2], strict=True)
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *events, _ = server.request(CHAT, body)[2].removeprefix("data: ").split("\n\ndata: ")
    chunks = [ChatCompletionChunk.model_validate_json(event, strict=True) for event in events]
    assert [chunk.to_dict()["usage"] for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)


def test_a_wrong_route_gets_the_right_one(server):
    for path, remedy in [("/chat/completions", "base URL ends in /v1"), (CHAT, "it takes POST")]:
        assert remedy in server.request(path)[2]["error"]["message"]
