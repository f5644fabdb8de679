"""`foveal serve` with no model, with several, or with a file that lists them."""

import json
import re
import shutil
import sys

import pytest

from foveal import LLM
from foveal.cli import main, serve
from foveal.flags import engine_options
from support.helpers import chat, greedy, picture, user
from support.hub import NAME, running_hub, store
from support.servers import image_part, running_server, said, wait_until

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def home(tmp_path_factory, text_folder, vision_folder, embedder_folder):
    cache = (home := tmp_path_factory.mktemp("home")) / "cache"
    folders = {"text": text_folder, "vision": vision_folder, "embed": embedder_folder}
    for name, folder in folders.items():
        store(cache, f"org/{name}", folder)
    (store(cache, "org/partial", text_folder) / "model.safetensors").unlink()
    shutil.copytree(text_folder, home / "allowed" / "own")
    (home / "allowed" / "link").symlink_to(text_folder)
    return home


@pytest.fixture(scope="module")
def hub(text_folder):
    with pytest.MonkeyPatch.context() as patch, running_hub(text_folder, patch) as hub:
        yield hub


def server_at(home, hub, models, *flags):
    variables = hub.environment | {"HOME": home, "OLLAMA_MODELS": home / "none"}
    prefix = "env", *(f"{name}={value}" for name, value in variables.items())
    return running_server(models, "--download-dir", home / "cache", *flags, prefix=prefix)


@pytest.fixture(scope="module")
def machine(home, hub):
    """Its flags for all models suit only some."""
    flags = ["--max-model-len=900", "--max-image-tokens=99", "--truncate-prompt-tokens=-1"]
    flags += ["--log-format", "json", "--allowed-local-model-path", home / "allowed"]
    with server_at(home, hub, [], *flags) as server:
        assert not any(card["loaded"] for card in cards(server).values())
        yield server
        assert "traceback" not in server.log.lower()


def cards(server):
    return {card["id"]: card for card in server.request("/v1/models")[2]["data"]}


def ask(server, model, messages=None, **fields):
    body = {"model": model, "messages": messages or said("a"), "temperature": 0, "max_tokens": 4}
    status, _, reply = server.request(CHAT, body | {"return_token_ids": True} | fields)
    return (
        reply["choices"][0]["token_ids"] if status == 200 else (status, reply["error"]["message"])
    )


def own_answer(llm):
    return chat(llm, said("a"), greedy()).outputs[0].token_ids


def lines(server):
    return [json.loads(line) for line in server.log.splitlines()]


def test_the_list_tells_the_same_of_a_model_before_and_after_it_is_loaded(machine):
    for name in cards(machine):
        machine.request("/tokenize", {"model": name, "prompt": "a", "keep_alive": 0})
    wait_until(lambda: not any(card["loaded"] for card in cards(machine).values()))
    before = cards(machine)
    kinds = {name: card["kind"] for name, card in before.items() if name.startswith("org/")}
    assert kinds == {"org/embed": "embedding", "org/text": "chat", "org/vision": "chat"}
    assert before["org/vision"]["input_modalities"] == ["text", "image"]
    assert before["org/embed"]["max_model_len"] < before["org/text"]["max_model_len"] == 900
    for name in kinds:
        assert machine.request(f"/tokenizer_info?model={name}")[0] == 200
        assert machine.request(f"/v1/models/{name}")[2] == before[name] | {"loaded": True}


def test_each_request_gets_its_own_model(machine, llm):
    assert ask(machine, "org/text") == ask(machine, "hf.co/ORG/Text:latest") == own_answer(llm)
    assert len(ask(machine, "org/vision", user(image_part(picture())), ignore_eos=True)) == 4
    assert machine.client.embeddings.create(model="org/embed", input="a " * 2000).data[0].embedding
    assert "generates no text" in ask(machine, "org/embed")[1]


def test_a_stored_response_outlives_its_model_s_stay(machine):
    create = machine.client.responses.create
    first = create(model="org/text", input="a", max_output_tokens=2, extra_body={"keep_alive": 0})
    wait_until(lambda: not cards(machine)["org/text"]["loaded"])
    second = create(model="org/text", input="b", max_output_tokens=2, previous_response_id=first.id)
    assert second.usage.input_tokens > 2 * first.usage.input_tokens
    assert second.usage.input_tokens_details.cached_tokens == 0


@pytest.mark.parametrize(
    ("model", "status", "words"),
    [
        (None, 400, "names no model"),
        ("text", 404, "Did you mean 'org/text'?"),
        ("org/partial", 404, "cannot run"),
        (NAME, 404, "does not exist"),
        ("link", 404, "does not exist"),
        ("../cache", 404, "does not exist"),
        ("a\0b", 404, "does not exist"),
    ],
)
def test_a_request_starts_no_download_and_leaves_no_folder(machine, hub, model, status, words):
    found, message = ask(machine, model)
    assert found == status and words in message and not hub.requests


def test_a_path_must_be_inside_the_allowed_folder(machine, home, text_folder, llm):
    assert ask(machine, str(text_folder))[0] == 404
    spellings = "own", "./own/", str(home / "allowed" / "own")
    assert [ask(machine, name) for name in spellings] == [own_answer(llm)] * 3
    assert sum("own" in name.split("/") for name in cards(machine)) == 1


def test_a_model_comes_and_goes_with_its_files(machine, home, text_folder, llm):
    snapshot = store(home / "cache", "new/one", text_folder)
    assert ask(machine, "new/one", keep_alive=0) == own_answer(llm)
    wait_until(lambda: "unloaded new/one" in machine.log)
    shutil.rmtree(snapshot.parents[1])
    assert ask(machine, "new/one")[0] == 404 and "new/one" not in cards(machine)


def test_a_bad_keep_alive_is_refused(machine):
    assert ask(machine, "org/text", keep_alive="soon")[0] == 400


def test_the_log_has_dates_and_each_request_s_model_tokens_and_time(machine):
    fields = {"model": "org/text", "prompt": [5] * 7, "n": 2, "max_tokens": 3, "ignore_eos": True}
    for stream in False, True:
        machine.request("/v1/completions", fields | {"stream": stream})
    machine.request("/a%0Ab")
    wait_until(lambda: "/a%0Ab" in machine.log)
    whole, streamed = (line for line in lines(machine) if line.get("path") == "/v1/completions")
    for line in whole, streamed:
        expected = {"model": "org/text", "status": 200, "prompt_tokens": 7, "output_tokens": 6}
        assert expected.items() <= line.items() and line["first_token_seconds"] <= line["seconds"]
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+[+-][\d:]+", line["time"])
    assert "load_seconds" not in streamed
    loaded = next(
        line for line in lines(machine) if line["message"].startswith("loaded org/text on cpu")
    )
    assert loaded["context"] == 900 and loaded["weight_bytes"] and loaded["version"]


@pytest.mark.slow
def test_a_flag_lets_a_request_download_a_model(tmp_path, text_folder, llm, monkeypatch):
    with (
        running_hub(text_folder, monkeypatch) as hub,
        server_at(tmp_path, hub, [], "--allow-downloads") as server,
    ):
        assert ask(server, "org/other")[0] == ask(server, str(text_folder))[0] == 404
        assert ask(server, NAME) == ask(server, f"{NAME}:latest") == own_answer(llm)
        assert [*cards(server)] == [NAME] and hub.fetched.count("model.safetensors") == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, freed memory may stay resident")
def test_a_file_s_models_have_their_own_options_under_one_limit(home, hub, text_folder, tmp_path):
    listed = [
        {"model": str(text_folder), "served-model-name": name, "quantization": method}
        for name, method in {"a": None, "b": "w4a16", "c": "w8a8"}.items()
    ]
    config = {"kv-cache-memory-bytes": "400M", "max-memory-bytes": "1100M"}
    (file := tmp_path / "a.yaml").write_text(json.dumps(config | {"models": [*listed, "/absent"]}))
    with server_at(home, hub, [], "--config", file) as server:
        for name, own in zip("abc", listed, strict=True):
            llm = LLM(text_folder, quantization=own["quantization"])
            body = {"model": name, "prompt": "cat", "max_tokens": 1, "temperature": 0}
            [found] = server.request("/v1/completions", body | {"logprobs": 0})[2]["choices"]
            [output] = llm.generate("cat", greedy(1, logprobs=0))[0].outputs
            assert found["logprobs"]["token_logprobs"] == [output.cumulative_logprob]
        loaded = {name: card["loaded"] for name, card in cards(server).items()}
        assert loaded == {"a": False, "b": True, "c": True}
        assert ask(server, "/absent")[0] == 500 and ask(server, "org/text")[0] == 404
        assert re.search(r"(?m)^\d{4}-\d\d-\d\d [\d:]+ ERROR /absent cannot be served", server.log)


@pytest.mark.slow
def test_a_lone_model_is_unloaded_only_if_it_has_a_keep_alive(text_folder, llm):
    for flags, stays in ([], True), (["--keep-alive", "1h", "-tp", 2], False):
        with running_server(text_folder, *flags) as server:
            assert cards(server)[str(text_folder)]["loaded"] == stays
            assert ask(server, None, keep_alive=0) == own_answer(llm)
            wait_until(lambda: cards(server)[str(text_folder)]["loaded"] == stays)  # noqa: B023
            assert ask(server, None) == own_answer(llm)
            assert server.log.count(" loaded ") == 1 + (not stays)


FILE = """
max-model-len: 10
max-num-seqs: 2
models:
  - A
  - model: B
    max_model_len: 20
    max-num-seqs: 3
    keep-alive: -1
"""


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", [("A", 10, 2), ("B", 20, 3)]),
        ("--max-num-seqs 4", [("A", 10, 4), ("B", 20, 4)]),
        ("C --port 0 B", [("C", 10, 2), ("B", 20, 3)]),
    ],
)
def test_a_model_s_own_flags_beat_the_file_s_and_the_command_line_beats_both(
    tmp_path, words, expected
):
    (file := tmp_path / "a.yaml").write_text(FILE)
    arguments = serve.parse([*words.split(), "--config", str(file)])
    options = [*map(engine_options, arguments.models)]
    assert [(own.model, own.max_model_len, own.max_num_seqs) for own in options] == expected
    assert arguments.models[1].keep_alive == "-1" and not arguments.stored_models


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ("models: []", [], "line 1: models must be a list"),
        ("models:\n  a: {}", [], "line 1: models must be a list"),
        ("models:\n- a\n- dtype: auto", [], "line 3: each of `models` needs a `model`"),
        ("models:\n- model: a\n  port: 1", [], "line 3: --port is not a flag"),
        ("models: [a, a]", [], "two models have the name 'a'"),
        ("models: [/absent, /gone]", [], "none of the models can be served"),
        ("", [""], "MODEL is empty"),
        ("", ["--api-key", "key", "owner/model"], "MODEL is missing"),
        ("", ["--no-stored-models"], "nothing to serve"),
        ("", ["--served-model-name", "a"], "are for one model"),
        ("", ["--keep-alive", "soon"], "keep_alive must be"),
        ("", ["--max-memory-bytes", "1G", "-tp", "2"], "cannot count ranks"),
        ("", ["--allowed-local-model-path", "/absent"], "must be a folder"),
    ],
)
def test_a_bad_start_names_its_cause(tmp_path, capsys, config, flags, words):
    (file := tmp_path / "a.yaml").write_text(config)
    with pytest.raises(SystemExit, match=r"1|2"):
        sys.exit(main(["serve", "--port=0", "--config", str(file), *flags]))
    assert words in capsys.readouterr().err
