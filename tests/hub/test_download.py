"""Downloads and the cache, with the hub's real client."""

import contextlib
import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import filelock
import huggingface_hub
import pytest
import transformers

from foveal import LLM, InputError, ModelError
from foveal.hub.download import locate
from foveal.utils import system
from support import checkpoints
from support.engines import engine_of
from support.families.formats import FORMATS
from support.families.quantized import quantize
from support.gguf_llama import SIZES, write_llama
from support.helpers import answer, generate, slow
from support.hub import COMMIT, NAME, go_offline, running_hub
from support.llama_cpp import rewrite

WEIGHTS = "model.safetensors"


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Puts a copy of a folder on the hub."""
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It keeps its first address.
    with contextlib.ExitStack() as stack:
        yield lambda folder: stack.enter_context(
            running_hub(shutil.copytree(folder, tmp_path / "source"), monkeypatch)
        )


@pytest.fixture
def hub(request, family, serve):
    return serve(family(getattr(request, "param", "idefics3")).folder)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def snapshot(cache):
    return cache / "models--org--tiny" / "snapshots" / COMMIT


def fetch(cache, *names):
    """As another library does, which leaves no listing. A file need not exist."""
    for name in names:
        with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(NAME, name, cache_dir=cache)


def files_of(folder):
    return [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]


@pytest.mark.slow
def test_a_cached_model_needs_no_network_and_a_partial_one_is_completed(hub, cache):
    checkpoints.copy_with(hub.source, hub.source, generation_config={}, special_tokens_map={})
    (hub.source / "additional_chat_templates").mkdir()
    (hub.source / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    LLM(NAME, download_dir=cache)
    assert hub.fetched[-1] == WEIGHTS
    hub.requests.clear()
    for revision in (None, COMMIT):
        LLM(NAME, download_dir=cache, revision=revision)
    assert not hub.requests
    for name in files_of(hub.source):
        (cached := snapshot(cache) / name).unlink()
        LLM(NAME, download_dir=cache)
        assert cached.exists()


def test_another_library_s_cache_is_checked_once_at_its_own_commit(hub, cache):
    fetch(cache, *{*files_of(hub.source)} - {"chat_template.json"})
    hub.requests.clear()
    assert LLM(NAME, download_dir=cache).get_tokenizer().chat_template
    assert hub.requests
    assert all(COMMIT in path for path in hub.requests)
    hub.requests.clear()
    LLM(NAME, download_dir=cache)
    assert not hub.requests


def test_a_cache_with_a_template_and_no_marks_loads_offline(hub, cache, monkeypatch):
    """The client marks no absent file behind some mirrors."""
    checkpoints.copy_with(hub.source, hub.source, generation_config={})
    fetch(cache, *files_of(hub.source), "special_tokens_map.json", "added_tokens.json")
    go_offline(monkeypatch)
    assert LLM(NAME, download_dir=cache).get_tokenizer().chat_template


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize(
    "absent",
    [
        "chat_template.json",
        "generation_config.json",
        "processor_config.json",
        "tokenizer_config.json",
    ],
)
def test_a_partial_cache_is_refused_offline(hub, cache, monkeypatch, absent, has_listing):
    checkpoints.copy_with(hub.source, hub.source, generation_config={"temperature": 0.3})
    if has_listing:
        huggingface_hub.snapshot_download(NAME, cache_dir=cache, ignore_patterns=absent)
    else:
        others = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
        fetch(cache, *{*files_of(hub.source), *others} - {absent})
    go_offline(monkeypatch)
    with pytest.raises(ModelError, match=f"lacks? {absent}, .*HF_HUB_OFFLINE.* name the folder"):
        LLM(NAME, download_dir=cache)
    LLM(snapshot(cache))


def test_an_embedding_model_that_transformers_cached_never_pools_another_way(
    serve, embedder_folder, cache, monkeypatch
):
    serve(embedder_folder)
    transformers.AutoModel.from_pretrained(NAME, cache_dir=cache)
    transformers.AutoTokenizer.from_pretrained(NAME, cache_dir=cache)
    with monkeypatch.context() as offline:
        go_offline(offline)
        with pytest.raises(ModelError, match=r"lacks? .*modules\.json"):
            LLM(NAME, download_dir=cache)
    ours, local = (
        LLM(model, download_dir=cache).embed("cat", use_tqdm=False)[0].outputs.embedding
        for model in (NAME, embedder_folder)
    )
    assert ours == local


@pytest.mark.parametrize("maker", ["foveal", "transformers", "an older hf download"])
def test_a_cache_that_lacks_nothing_of_use_loads_offline(
    serve, text_folder, cache, monkeypatch, caplog, maker
):
    hub = serve(text_folder)
    checkpoints.copy_with(hub.source, hub.source, train_config={}, params={})
    (hub.source / ".gitattributes").touch()
    if maker == "foveal":
        LLM(NAME, download_dir=cache)
        (snapshot(cache) / "train_config.json").unlink()
    elif maker == "transformers":
        transformers.AutoModelForCausalLM.from_pretrained(NAME, cache_dir=cache)
        transformers.AutoTokenizer.from_pretrained(NAME, cache_dir=cache)
    else:
        fetch(cache, *files_of(hub.source))
    go_offline(monkeypatch)
    caplog.clear()
    ours = generate(LLM(NAME, download_dir=cache), "cat")
    assert answer(ours) == answer(generate(LLM(text_folder), "cat"))
    assert not caplog.text


@pytest.mark.real
def test_the_real_client_s_cache_counts_as_complete(monkeypatch):
    folder = locate(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    for function in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, function, lambda *_, **__: pytest.fail("asked"))
    assert locate(name) == folder


@pytest.mark.parametrize("hub", ["pixtral-mistral"], indirect=True)
def test_mistral_s_layout_is_fetched_once_too(hub, cache):
    for _ in range(2):
        LLM(NAME, download_dir=cache)
    assert hub.fetched == ["params.json", "tekken.json", "consolidated.safetensors"]
    assert sum(COMMIT not in path for path in hub.requests) == 1


def test_a_tower_in_a_side_file_is_fetched_and_loaded(hub, cache, family):
    checkpoints.move_to_files(hub.source, {"model.vision_model": "model_visual.safetensors"})
    for model in (hub.source, NAME):
        ours = generate(LLM(model, download_dir=cache), "cat")
        assert answer(ours) == answer(generate(LLM(family("idefics3").folder), "cat"))


def test_a_draft_head_s_side_file_may_be_left_out(text_folder, tmp_path):
    index = {"weight_map": {"lm_head.weight": WEIGHTS, "mtp.fc.weight": "model_mtp.safetensors"}}
    folder = checkpoints.copy_with(text_folder, tmp_path, **{"model.safetensors.index": index})
    assert generate(LLM(folder), "cat").finished


def test_an_index_that_is_left_over_is_passed_by(hub, cache):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (hub.source / "model.safetensors.index.json").write_text(json.dumps(index))
    for model in (hub.source, NAME):
        assert generate(LLM(model, download_dir=cache), "cat").finished


@pytest.mark.parametrize(
    ("absent", "overrides", "cause"),
    [
        ("README.md", {"architectures": ["MambaLM"]}, "MambaLM"),
        ("README.md", {"text_config": {"hidden_act": "relu6"}}, "hidden_act='relu6' is not"),
        ("README.md", {"vision_config": {"num_channels": 4}}, "num_channels=4 is not"),
        ("README.md", {"text_config": {"vocab_size": 10**6, "hidden_size": 10**6}}, "enough mem"),
        ("tokenizer.json", {}, "has no tokenizer.json"),
        ("preprocessor_config.json", {}, "has no preprocessor_config.json"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_fetched(hub, cache, absent, overrides, cause):
    (hub.source / absent).unlink(missing_ok=True)
    with pytest.raises(ModelError, match=cause):
        LLM(NAME, download_dir=cache, hf_overrides=overrides)
    assert "config.json" in hub.fetched
    assert WEIGHTS not in hub.fetched


@pytest.mark.parametrize(
    ("available", "options", "cause"),
    [
        (100_000, {}, "324,636 bytes are needed .* Even with quantization='bitsandbytes'"),
        (600_000, {"dtype": "float32"}, r"would fit with dtype='bfloat16' \(324,636 bytes\)"),
        (100_000, {"quantization": "w8a16"}, "weights in their quantized form"),
        (600_000, {"data_parallel_size": 2}, "available to each of 2 ranks"),
        (1 << 30, {"kv_cache_memory_bytes": 2 << 30}, "2 GiB are needed for the KV cache"),
        (1 << 30, {"max_model_len": 1025}, "the model's context is 1024 tokens"),
    ],
)
def test_what_cannot_fit_is_not_fetched(
    serve, text_folder, cache, monkeypatch, available, options, cause
):
    hub = serve(text_folder)
    monkeypatch.setattr(system, "available_memory", lambda: available)
    with pytest.raises((ModelError, InputError), match=cause):
        LLM(NAME, download_dir=cache, **options)
    assert WEIGHTS not in hub.fetched


def test_a_gpu_s_memory_is_checked_before_the_download(serve, text_folder, cache, monkeypatch):
    hub = serve(text_folder)
    monkeypatch.setattr("foveal.worker.weights_plan.choose_device", lambda _: "cuda")
    monkeypatch.setattr("foveal.worker.weights_plan.gpu_bytes", lambda: 340_000)
    with pytest.raises(ModelError, match="312,800 bytes are the GPU's share"):
        LLM(NAME, download_dir=cache)
    assert WEIGHTS not in hub.fetched


@pytest.mark.parametrize("name", ["awq", "gptq in 2 bits", "w8a16", "block fp8", "modelopt nvfp4"])
def test_a_quantized_model_is_fetched_only_if_it_may_fit(serve, tmp_path, cache, monkeypatch, name):
    (plain := tmp_path / "plain").mkdir()
    checkpoints.save_llama(plain, **SIZES)
    write, config = FORMATS[name]
    hub = serve(quantize(plain, tmp_path, [write], config=config)[0])
    held = engine_of(LLM(hub.source)).executor.rank.weight_bytes()
    monkeypatch.setattr(system, "available_memory", lambda: int(0.8 * held))
    with pytest.raises(ModelError, match="weights in their quantized form"):
        LLM(NAME, download_dir=cache)
    assert WEIGHTS not in hub.fetched
    monkeypatch.setattr(system, "available_memory", lambda: int(1.01 * held))
    with pytest.raises(ModelError, match="one step"):
        LLM(NAME, download_dir=cache)
    assert WEIGHTS in hub.fetched


@pytest.fixture(scope="module")
def gguf_folder(tmp_path_factory):
    source, folder = (
        checkpoints.save_llama(tmp_path_factory.mktemp("source"), **SIZES),
        tmp_path_factory.mktemp("gguf"),
    )
    write_llama(source, folder / "m-Q4_K_M.gguf")
    return folder


def test_a_gguf_is_judged_by_its_header_before_it_is_fetched(
    serve, gguf_folder, cache, monkeypatch
):
    hub, file = serve(gguf_folder), gguf_folder / "m-Q4_K_M.gguf"
    rewrite(file, hub.source / "m-Q8_0.gguf", metadata={"general.architecture": "mamba"})
    long = {"tokenizer.chat_template": "a" * 100_000}
    rewrite(file, hub.source / "m-Q6_K.gguf", metadata=long, split_max_tensors=8)
    with pytest.raises(ModelError, match="architecture 'mamba' is not supported"):
        LLM(f"{NAME}:Q8_0", download_dir=cache)
    with monkeypatch.context() as small:
        small.setattr(system, "available_memory", lambda: int(0.9 * file.stat().st_size))
        for model in (NAME, f"{NAME}:Q6_K"):
            with pytest.raises(ModelError, match="weights in their quantized form"):
                LLM(model, download_dir=cache)
    assert not hub.fetched
    ours = generate(LLM(f"{NAME}:Q6_K", download_dir=cache), "cat")
    assert answer(ours) == answer(generate(LLM(file), "cat"))


def test_only_one_quantization_and_its_mmproj_are_downloaded_and_only_once(serve, tmp_path, cache):
    parts = [f"BF16/m-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]
    others = ("m-Q4_K_M.gguf", "m-F16.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf", "imatrix_m.gguf")
    (tmp_path / "files" / "BF16").mkdir(parents=True)
    for name in (*parts, *others):
        (tmp_path / "files" / name).write_text(name)
    hub, folder = serve(tmp_path / "files"), cache / "models--org--m-GGUF" / "snapshots" / COMMIT
    for _ in range(2):
        assert locate("org/m-GGUF:BF16", cache_dir=cache) == folder / parts[0]
    assert hub.fetched == ["mmproj-F16.gguf", *parts]
    assert locate("org/m-GGUF", cache_dir=cache) == folder / "m-Q4_K_M.gguf"
    with pytest.raises(ModelError, match=r"no GGUF file for Q5_0\..* m-F16\.gguf"):
        locate("org/m-GGUF:Q5_0", cache_dir=cache)


@contextlib.contextmanager
def stalled(hub, cache, name, *arguments):
    """A process whose download has got half way through a file, and will get no further."""
    hub.stalls = name
    environment = os.environ | hub.environment | {"HF_HUB_DOWNLOAD_TIMEOUT": "300"}
    # A shell's background jobs ignore this signal, and so would their children.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(
        [sys.executable, *arguments],
        env=environment | {"HF_HUB_CACHE": str(cache)},
        stdin=subprocess.DEVNULL,
    ) as process:
        signal.signal(signal.SIGINT, usual)
        try:
            assert hub.has_stalled.wait(60)
            assert any(cache.rglob("*.incomplete"))
            yield process
        finally:
            process.kill()
    hub.stalls = None


CHAT = ("-m", "foveal", "chat", NAME, "Hi")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (WEIGHTS, CHAT),
        slow("tokenizer.json", CHAT),
        slow(WEIGHTS, ("-m", "foveal", "serve", NAME, "--port", "0")),
        slow(WEIGHTS, ("-m", "foveal", "quantize", NAME, "out")),
        slow(WEIGHTS, ("-m", "foveal", "batch", NAME, "in.txt", "-o", "out.jsonl")),
        slow(WEIGHTS, ("-c", f"import foveal; foveal.LLM({NAME!r})")),
    ],
)
def test_ctrl_c_ends_a_download_and_leaves_no_partial_file(
    hub, cache, tmp_path, monkeypatch, name, arguments
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("Hi\n")
    with stalled(hub, cache, name, *arguments) as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(20) in (128 + signal.SIGINT, -signal.SIGINT)
    assert not [*cache.rglob("*.incomplete")]
    hub.fetched.clear()
    LLM(NAME, download_dir=cache)
    assert hub.fetched[0] == name


def test_what_a_killed_download_left_is_removed_but_not_what_another_is_writing(hub, cache):
    with stalled(hub, cache, WEIGHTS, *CHAT):
        pass
    [abandoned] = cache.rglob("*.incomplete")
    (growing := abandoned.with_name("abc.1234.incomplete")).touch()
    with filelock.FileLock(cache / ".locks" / "models--org--tiny" / "abc.lock"):
        LLM(NAME, download_dir=cache)
    assert [*cache.rglob("*.incomplete")] == [growing]


@pytest.mark.parametrize(
    ("status", "code", "remedy"),
    [
        (401, "RepoNotFound", "the hub answered 401. Check the name"),
        (403, "GatedRepo", "it is gated. Ask for access"),
        (404, "RevisionNotFound", "Check the name and the revision 'v9'"),
        (403, "", "the hub answered 403"),
    ],
)
def test_the_real_client_s_refusals_get_their_remedies(tmp_path, monkeypatch, status, code, remedy):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(
            huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}"
        )
        try:
            with pytest.raises(ModelError, match=remedy):
                LLM("org/tiny", download_dir=tmp_path, revision="v9", hf_token=False)
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("org/other", "could not be downloaded: the hub answered 404"),
        *[(name, "neither") for name in ("./nowhere", "", "~nobody-at-all/m", "m" * 300 + "!")],
    ],
)
def test_an_unknown_model_is_refused(hub, tmp_path, name, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(name, download_dir=tmp_path)
