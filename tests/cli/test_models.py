"""The models on a machine: `foveal list`, `pull` and `rm`, and those of Ollama and LM Studio."""

import io
import json
import re
import shutil
from types import SimpleNamespace

import pytest

from foveal import LLM, ModelError
from foveal.cli import main
from foveal.hub import names
from foveal.hub.stores import stored_models
from foveal.options import EngineOptions
from foveal.utils import system
from foveal.worker.model_spec import ModelSpec
from support import checkpoints, ollama_store
from support.gguf_llama import SIZES, write_llama
from support.helpers import answer, chat, generate, user
from support.hub import NAME, running_hub

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    write_llama(checkpoints.save_llama(folder, **SIZES), path := folder / "m-Q4_K_M.gguf")
    return path


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path


@pytest.fixture
def hub(text_folder, home, monkeypatch):
    with running_hub(shutil.copytree(text_folder, home / "source"), monkeypatch) as running:
        yield running


@pytest.fixture
def run(capsys):
    def run(words, status=0):
        assert main(words.split()) == status
        return "".join(capsys.readouterr())

    return run


def stored():
    return [model.name for model in stored_models()]


def bytes_in(folder):
    return sum(f.stat().st_size for f in folder.rglob("*") if f.is_file() and not f.is_symlink())


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        *[(name, "Org/Tiny") for name in ("org/tiny", "Org/Tiny:latest", "hf.co/Org/Tiny")],
        ("https://huggingface.co/Org/Tiny/", "Org/Tiny"),
        ("llama3", "llama3:latest"),
        ("a/two-GGUF", "a/two-GGUF:Q4_K_M"),
        ("hf.co/a/one-GGUF", "a/one-GGUF:Q8_0"),
        *[(name, None) for name in ("Tiny", "gemma3", "a/one-GGUF:Q4_0", "../Org/Tiny", "")],
    ],
)
def test_a_name_s_spellings(asked, found):
    known = ["Org/Tiny", "llama3:latest", "gemma3:4b", "a/one-GGUF:Q8_0"]
    assert names.match(asked, [*known, "a/two-GGUF:Q4_K_M", "a/two-GGUF:Q8_0"]) == found


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ("SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"),
        ("huggingface/smolvlm-256m-instrct", "HuggingFaceTB/SmolVLM-256M-Instruct"),
        ("qwen3-vl:2b", "Qwen/Qwen3-VL-2B-Instruct"),
        ("gpt-oss", "openai/gpt-oss-20b"),
        ("phi4", None),
    ],
)
def test_a_mistyped_or_ownerless_name_gets_a_suggestion(hub, asked, meant):
    with pytest.raises(ModelError, match=r"the hub answered 404") as raised:
        LLM(asked)
    assert re.findall(r"Did you mean '(.*)'\?$", str(raised.value)) == [meant] * bool(meant)


def test_pull_list_and_rm(hub, home, run):
    assert "HuggingFaceTB/SmolVLM-256M-Instruct" in run("list")
    shown = run(f"pull hf.co/{NAME}")
    assert re.search(r"0\.3\d+ MB to download, with .* free on disk; 0\.325 MB of memory", shown)
    hub.requests.clear()
    assert "to download" not in run(f"pull {NAME}")
    assert generate(LLM(f"hf.co/{NAME}:latest"), "cat").finished
    assert not hub.requests
    assert re.search(r"\norg/tiny +chat +text +0\.3\d+ MB +0\.325 MB +yes +hub\n", run("list"))
    assert json.loads(run("list --json"))["memory"] == 324_636

    run("pull org/twin")  # It has the same commit.
    assert "Did you mean 'org/tiny'?" in run("rm org/twin tiny", 1)
    assert stored() == [NAME, "org/twin"]
    assert re.search(r"deleted org/twin, which frees 0\.3\d+ MB", run("rm org/twin"))
    assert [folder.name for folder in (home / "cache").glob("models--*")] == ["models--org--tiny"]
    assert generate(LLM(NAME), "cat").finished


def test_what_is_too_large_is_not_pulled_unless_forced(hub, run, monkeypatch):
    monkeypatch.setattr(system, "total_memory", lambda: 300_000)
    assert "too large to run here" in run(f"pull {NAME}", 1)
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert "not enough room" in run(f"pull {NAME} --force", 1)
    assert "model.safetensors" not in hub.fetched
    assert "1 more cannot run here" in run("list")
    assert "has no model.safetensors" in run("list --all")
    run(f"pull {NAME} --force")
    assert re.search(r"0\.325 MB +no +hub", run("list"))


def test_rm_takes_one_quantization_and_leaves_the_others(hub, home, gguf, run):
    for name in ("m-Q4_K_M.gguf", "m-Q8_0.gguf"):
        shutil.copyfile(gguf, hub.source / name)
    run("pull org/m-GGUF org/m-GGUF:Q8_0")
    assert "name one of org/m-GGUF:Q4_K_M, org/m-GGUF:Q8_0" in run("rm org/m-GGUF", 1)
    before = bytes_in(home / "cache")
    run("rm org/m-GGUF:q4_k_m")
    assert before - bytes_in(home / "cache") == gguf.stat().st_size
    assert stored() == ["org/m-GGUF:Q8_0"]
    assert ModelSpec.resolve(EngineOptions("org/m-GGUF:Q8_0"), offline=True).weight_bytes
    run("rm org/m-GGUF:Q8_0")
    assert not [*(home / "cache").glob("models--*")]


def test_offline_nothing_is_downloaded(hub):
    with pytest.raises(ModelError, match="a download is not allowed here"):
        ModelSpec.resolve(EngineOptions(NAME), offline=True)
    assert not hub.requests


def test_other_programs_files_are_used_in_place(hub, home, gguf, run):
    (folder := home / ".lmstudio" / "models" / "studio" / "m-GGUF").mkdir(parents=True)
    shutil.copyfile(gguf, folder / gguf.name)
    for place in (f"{LIBRARY}/small/latest", "registry.ollama.ai/me/own/v2", "hf.co/a/b-GGUF/Q8_0"):
        ollama_store.add(home / "ollama", place, model=gguf, template="{{ .Prompt }}")
    ollama_store.add(home / "ollama", f"{LIBRARY}/big/cloud")
    ollama_store.add(home / "ollama", f"{LIBRARY}/tuned/latest", model=gguf, adapter="")
    ollama_store.add(home / "ollama", f"{LIBRARY}/cut/latest", model=gguf).write_text("{")
    listed, others = run("list --all").split("\n\n")
    assert re.findall(r"\n(\S+) +chat .* yes +(.*)", listed) == [
        *[(name, "Ollama") for name in ("a/b-GGUF:Q8_0", "me/own:v2", "small:latest")],
        ("studio/m-GGUF:Q4_K_M", "LM Studio"),
    ]
    assert re.search(r"big:cloud .*cloud.*\ncut:latest .*cannot be read.*\ntuned.*ADAPTER", others)
    expected = answer(chat(LLM(gguf), user("cat")))
    for name in ("small", "hf.co/a/b-GGUF:Q8_0", "studio/m-GGUF"):
        assert answer(chat(LLM(name), user("cat"))) == expected
    assert not hub.requests
    assert "belongs to Ollama; `ollama rm` deletes it" in run("rm small", 1)


def test_a_modelfile_s_lines_are_honoured(home, gguf):
    example = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
    params = {"top_k": 7, "num_predict": 9, "num_ctx": 64, "stop": ["<|im_start|>", "Q:"]}
    layers = {"model": gguf, "system": "Be {{ brief }}.", "messages": example, "params": params}
    ollama_store.add(home / "ollama", f"{LIBRARY}/own/latest", **layers)
    own, plain = LLM("own"), LLM(gguf)
    start = plain.get_tokenizer().convert_tokens_to_ids("<|im_start|>")
    defaults = own.get_default_sampling_params()
    assert (defaults.top_k, defaults.max_tokens, defaults.temperature) == (7, 9, 0.6)
    assert (defaults.stop, defaults.stop_token_ids) == (params["stop"], [start])
    for given in ([], [{"role": "system", "content": "Be long."}]):
        opening = given or [{"role": "system", "content": layers["system"]}]
        expected = chat(plain, [*opening, *example, *user("cat")]).prompt_token_ids
        assert chat(own, [*given, *user("cat")]).prompt_token_ids == expected

    ollama_store.add(home / "ollama", f"{LIBRARY}/own/latest", model=gguf, params={"mirostat": 1})
    with pytest.raises(ModelError, match="mirostat=1 is not supported; generation_config='vllm'"):
        LLM("own")
    LLM("own", generation_config="vllm")


@pytest.mark.parametrize(
    ("architecture", "keys", "nearest"),
    [
        ("FalconForCausalLM", {}, "LlamaForCausalLM"),
        (
            "Gemma3nForConditionalGeneration",
            {"vision_config": {}},
            "Gemma3ForConditionalGeneration",
        ),
        ("MolmoForCausalLM", {"vision_config": {}}, "LlavaForConditionalGeneration"),
        ("ArcticForCausalLM", {"num_local_experts": 8}, "Qwen3MoeForCausalLM"),
        ("MPNetModel", {}, "BertModel"),
    ],
)
def test_an_unknown_architecture_is_refused_in_two_lines(hub, run, architecture, keys, nearest):
    checkpoints.copy_with(hub.source, hub.source, config={"architectures": [architecture], **keys})
    first, second = run(f"pull {NAME}", 1).splitlines()[-2:]
    assert first.endswith(
        f"{architecture} is not supported. The nearest family that Foveal runs is {nearest}."
    )
    assert "docs/adding-a-model.md" in second
    assert "model.safetensors" not in hub.fetched


def test_a_chat_with_no_model_suggests_some_that_fit(home, gguf, capsys, monkeypatch):
    ollama_store.add(home / "ollama", f"{LIBRARY}/small/latest", model=gguf)
    monkeypatch.setattr(system, "total_memory", lambda: 3 * 10**9)
    with pytest.raises(SystemExit, match="2"):
        main(["chat"])
    shown = re.findall(r"\n  (\S+) +[\d.]+ [MG]B", capsys.readouterr().err)
    assert shown == ["small:latest", *(each.name for each in names.SUGGESTIONS[:2])]


def test_a_chat_s_commands(run, monkeypatch):
    asked = []
    model = lambda messages, show: asked.append(messages[-1]["content"][0]["text"])  # noqa: E731
    monkeypatch.setattr("foveal.cli.chat_engine.LocalModel", lambda *_: model)
    monkeypatch.setattr("sys.stdin", io.StringIO("/?\n/etc is what?\n/bye\nnever\n"))
    assert "/clear" in run("chat model")
    assert asked == ["/etc is what?"]
