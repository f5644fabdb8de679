"""vLLM's launch commands: each flag is honoured, accepted with a line in the log, or refused."""

import http.client
import json
import shlex
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

from foveal import LLM, EngineArgs, InputError, ModelError, cli, vllm_flags
from foveal.cli import serve
from foveal.flags import FlexibleArgumentParser, engine_options
from foveal.options import EngineOptions
from foveal.removed import REMEDIES
from foveal.utils.options import flag
from foveal.vllm_flags import ACCEPTED_FLAGS, REFUSED_FLAGS
from support.helpers import greedy, picture, user
from support.servers import image_part, running_server, said, wait_until
from support.vllm_flags import HONOURED

CHAT, ASK = (
    "/v1/chat/completions",
    {"messages": said("The cat\nsat"), "max_tokens": 3, "temperature": 0},
)
VALUES = {bool: [], list: ["7", "8"], object: ["7"]}


def options(line):
    return engine_options(serve.parse(shlex.split(f"M {line}")))


USUAL = EngineOptions("M", public_media_only=True)


def test_each_flag_is_in_one_class():
    groups = [HONOURED, *vllm_flags.ACCEPTED.values(), *vllm_flags.REFUSED.values()]
    names = [word.partition("=")[0] for words in groups for word in words.split()]
    assert len(names) == len(set(names)) and set(vllm_flags.SHORT.values()) <= set(names)
    parser = serve.parser()
    assert [name for name in names if flag(name) not in parser.flags] == []
    assert [name for name in REMEDIES["option"] if flag(name) in parser.flags] == []


def test_a_removed_flag_says_what_to_use(tmp_path, capsys):
    own = EngineArgs.add_cli_args(FlexibleArgumentParser())
    for name, remedy in REMEDIES["option"].items():
        (config := tmp_path / "a.yaml").write_text(f"{name}: false")
        for parse, words in (
            (serve.parse, ["M", flag(name), "4"]),
            (serve.parse, [f"--{name}=4", "M"]),
            (serve.parse, ["M", "--config", str(config)]),
            (own.parse_args, [flag(name)]),
        ):
            with pytest.raises(SystemExit, match="2"):
                parse(words)
            assert f"the option {name} has been removed; {remedy}" in capsys.readouterr().err


@pytest.mark.parametrize("name", ACCEPTED_FLAGS)
def test_an_accepted_flag_changes_nothing_and_says_so(name, caplog):
    entry = ACCEPTED_FLAGS[name]
    assert options(shlex.join([flag(name), *VALUES[entry.kind]])) == USUAL
    assert caplog.messages == [f"{name} has no effect: {entry.reason}"]


def test_a_refused_flag_says_what_to_use_unless_it_asks_for_nothing():
    for name, entry in REFUSED_FLAGS.items():
        with pytest.raises(InputError, match=f"^{name}=.* is not supported: {entry.reason[:20]}"):
            is_on = entry.idle[0] is True
            options(flag(f"no_{name}") if is_on else shlex.join([flag(name), *VALUES[entry.kind]]))
        assert EngineOptions.from_keywords("M", **{name: entry.idle[0]}) == EngineOptions("M")


@pytest.mark.parametrize(
    "line",
    [
        "-O3 --async-scheduling --no-enable-chunked-prefill --block-size 128 -ep -asc 4",
        """-O.level=3 -cc.mode 3 --compilation-config '{"cudagraph_mode": "PIECEWISE"}'""",
        "--attention-config.backend=FLASHINFER --cudagraph-capture-sizes 1 2 4",
        "-pp 1 --nnodes 1 --logprobs-mode raw_logprobs --no-enable-sleep-mode --convert none",
    ],
)
def test_lines_from_vllm_s_recipes_start_the_usual_engine(line):
    assert options(line) == USUAL


def test_other_spellings_reach_their_options():
    assert options("--spec-method ngram --spec-tokens 3").speculation.tokens == 3
    assert options("-sc.method ngram -sc.num_speculative_tokens 2").speculation.tokens == 2
    assert options("--convert embed").runner == "pooling"
    with pytest.raises(InputError, match="runner='generate' is not supported"):
        options("--runner generate --convert embed")
    assert options("-dp 2 -dpb ray").distributed_executor_backend == "ray"
    with pytest.raises(InputError, match="with data_parallel_backend, distributed_executor_back"):
        options("-dp 2 -dpb ray --distributed-executor-backend mp")


def test_the_server_s_flags_are_honoured(text_folder):
    flags = """--enable-request-id-headers --enable-force-include-usage --return-tokens-as-token-ids
        --enable-log-requests --max-log-len 25 --disable-access-log-for-endpoints /health,/load
        --scheduling-policy fcfs --exclude-tools-when-tool-choice-none --disable-fastapi-docs"""
    with running_server(text_folder, *flags.split()) as server:
        _, headers, plain = server.request(CHAT, ASK | {"logprobs": True})
        assert plain["id"] == f"chatcmpl-{headers['x-request-id']}"
        assert server.request("/a", headers={"X-Request-Id": "mine"})[1]["x-request-id"] == "mine"
        assert plain["choices"][0]["logprobs"]["content"][0]["token"].startswith("token_id:")
        own = server.request(CHAT, ASK | {"logprobs": True, "return_tokens_as_token_ids": False})[2]
        assert "token_id:" not in json.dumps(own["choices"][0]["logprobs"])
        chunks = server.request(CHAT, ASK | {"stream": True})[2].split("\n\n")[:-2]
        assert all(json.loads(chunk[6:])["usage"]["prompt_tokens"] for chunk in chunks)
        assert r": '<|im_start|>user\nThe cat\n'" + "\n" in server.log
        unused = {"tools": [{"function": {"name": "f"}}], "tool_choice": "none"}
        assert (
            server.request(CHAT, ASK | unused)[2]["usage"]["prompt_tokens"]
            == plain["usage"]["prompt_tokens"]
        )
        assert server.request(CHAT, ASK | {"priority": 1})[2]["error"]["param"] == "priority"
        assert [
            server.request(path)[0] for path in ("/health", "/load?a", "/docs", "/version")
        ] == [200, 200, 404, 200]
        wait_until(lambda: "/version" in server.log)
        assert "/health" not in server.log and "/load" not in server.log


def test_a_unix_socket_replaces_a_dead_one_but_not_a_live_one(text_folder, capsys):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(path := f"{folder}/a")
        with running_server(text_folder, "--uds", path) as server:
            assert cli.main(["serve", str(text_folder), "--uds", path]) == 1
            assert "Choose another --uds" in capsys.readouterr().err
            connection = http.client.HTTPConnection("localhost")
            with socket.socket(socket.AF_UNIX) as connection.sock:
                connection.sock.connect(path)
                connection.request("POST", "/invocations", json.dumps(ASK))
                assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 3
            server.process.terminate()
            assert server.process.wait(60) == 0 and not Path(path).exists()


def test_the_tokenizer_may_be_of_another_revision(text_folder, tmp_path):
    snapshots = tmp_path / "models--a--b" / "snapshots"
    for revision in ("main", "newer"):
        shutil.copytree(text_folder, snapshots / revision)
        (snapshots / revision / "chat_template.jinja").write_text(revision)
        (snapshots.parent / "trees").mkdir(exist_ok=True)
        (snapshots.parent / "trees" / f"{revision}.json").write_text(
            '{"files": {"config.json": {}}}'
        )
    llm = LLM("a/b", download_dir=tmp_path, tokenizer_revision="newer")
    assert llm.get_tokenizer().chat_template == "newer"


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("idefics3", {}),
        ("qwen3.5-moe", {"quantization": "w8a16"}),
        ("gemma4-small", {"tensor_parallel_size": 2}),
    ],
)
def test_dummy_weights_need_no_file(family, tmp_path, name, more):
    shutil.copytree(
        family(name).folder,
        tmp_path,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("*.safetensors*"),
    )
    with pytest.raises(ModelError, match="safetensors"):
        LLM(tmp_path)
    llm = LLM(tmp_path, load_format="dummy", **more)
    [output] = llm.chat(user(image_part(picture()), "a"), greedy(4), use_tqdm=False)
    assert output.outputs[0].finish_reason == "length" and len(output.outputs[0].token_ids) == 4


def test_the_tokenizer_s_facts_and_the_dashboard_s_series_are_served(text_folder):
    panels = """e2e_request_latency_seconds_bucket prompt_tokens_total generation_tokens_total
        inter_token_latency_seconds_bucket time_to_first_token_seconds_bucket request_success_total
        request_prompt_tokens_bucket request_generation_tokens_bucket request_queue_time_seconds_sum
        request_prefill_time_seconds_sum request_decode_time_seconds_sum"""
    with running_server(text_folder) as server:
        info = server.request("/tokenizer_info")[2]
        assert (
            info["eos_token"] == "<|im_end|>" and "add_generation_prompt" in info["chat_template"]
        )
        server.request("/invocations", {"prompt": "a", "n": 2, "max_tokens": 3, "ignore_eos": True})
        assert [name for name in panels.split() if not server.metric(name)] == []
        assert server.metric("request_max_num_generation_tokens_sum") == 3
        assert server.metric("request_params_n_sum") == 2
