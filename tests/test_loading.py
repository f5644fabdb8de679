"""Finding and reading checkpoints, and refusing bad ones by name."""

import http.server
import json
import shutil
import subprocess
import sys
import threading

import huggingface_hub
import pytest
import torch

import checkpoints
from foveal import LLM, ModelError, host
from helpers import answer, generate

NORM = "model.norm.weight"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config": {"architectures": ["MambaLM"]}}, "architecture MambaLM is not supported"),
        ({"config": {"architectures": None}}, "no architecture"),
        ({"config": {"hidden_size": "78"}}, "hidden_size must be of type int"),
        ({"config": {"num_attention_heads": 0}}, "num_attention_heads must be positive"),
        ({"config": {"num_key_value_heads": 4}}, "6 heads of size 20 on 4 KV heads"),
        ({"config": {"hidden_act": "relu6"}}, "'relu6'"),
        ({"config": {"rope_scaling": {"type": "novel"}}}, "RoPE scaling of type 'novel'"),
        ({"config": {"quantization_config": {"quant_method": "gptq"}}}, "quantized with gptq"),
        ({"config": {"num_hidden_layers": 1}}, r"no place for: model\.layers\.1\..* and 6 more"),
        ({"tensors": lambda t: t.pop(UP)}, f"tensor {UP} is missing"),
        ({"tensors": lambda t: t.update(extra=torch.ones(1))}, "no place for: extra$"),
        ({"tensors": lambda t: t.update({UP: t[UP].T.contiguous()})}, r"\[78, 107\].*\[107, 78\]"),
        ({"tensors": lambda t: t.update({NORM: t[NORM].char()})}, f"{NORM} is I8"),
    ],
)
def test_a_bad_checkpoint_is_refused(text_folder, tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(checkpoints.copy_with(text_folder, tmp_path, **changes))


def overlapping(data):
    """The last tensor lies two bytes early, so its size still fits its shape."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    last = max(header.values(), key=lambda entry: entry.get("data_offsets", []))
    last["data_offsets"] = [offset - 2 for offset in last["data_offsets"]]
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "model.safetensors is cut off"),
        ("model.safetensors", lambda data: data[:100], "is cut off"),
        ("model.safetensors", lambda data: b"", "is cut off"),
        ("model.safetensors", lambda data: b"<html>Not found</html>", "not a safetensors file"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/", "Git LFS"),
        ("model.safetensors", lambda data: data + data, "bytes too many"),
        ("model.safetensors", overlapping, "its header misplaces"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-1], "config.json cannot be read"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", lambda data: data[:-9], "tokenizer.json cannot be read"),
    ],
)
def test_a_damaged_file_is_refused(text_folder, tmp_path, name, damage, cause):
    path = checkpoints.copy_with(text_folder, tmp_path) / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(ModelError, match=cause):
        LLM(tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    (checkpoints.save_llama(tmp_path, shard_bytes=100_000) / "model-1.safetensors").unlink()
    with pytest.raises(ModelError, match=r"has no model-1\.safetensors"):
        LLM(tmp_path)


def test_known_spare_tensors_are_skipped(tmp_path):
    def add_spares(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(10)

    (tied := tmp_path / "tied").mkdir()
    checkpoints.save_llama(tied, tie_word_embeddings=True)
    spare = checkpoints.copy_with(tied, tmp_path / "spare", add_spares)
    assert answer(generate(LLM(spare), "cat")) == answer(generate(LLM(tied), "cat"))


def test_weights_are_read_in_pieces(text_folder, llm, monkeypatch):
    monkeypatch.setattr("foveal.weights.safetensors_file.PIECE_BYTES", 100)
    assert answer(generate(LLM(text_folder), "cat")) == answer(generate(llm, "cat"))


def test_a_checkpoint_s_code_is_never_run(text_folder, tmp_path):
    auto_map = {"auto_map": {"AutoModelForCausalLM": "own.Model", "AutoConfig": "own.Config"}}
    (checkpoints.copy_with(text_folder, tmp_path, config=auto_map) / "own.py").write_text("1 / 0")
    assert generate(LLM(tmp_path, trust_remote_code=True), "cat").finished


@pytest.mark.parametrize(
    ("available", "options", "cause"),
    [
        (100_000, {}, "weights in bfloat16"),
        (600_000, {"dtype": "float32"}, "or dtype='bfloat16'"),
        (600_000, {}, "one step.*max_num_batched_tokens"),
        (1 << 30, {"kv_cache_memory_bytes": 2 << 30}, "2 GiB are needed for the KV cache"),
        (1 << 30, {"kv_cache_memory_bytes": 50_000}, "enough for 64 tokens"),
        (1 << 30, {"gpu_memory_utilization": 1e-9}, "left by gpu_memory_utilization"),
    ],
)
def test_too_little_memory_is_refused(text_folder, monkeypatch, available, options, cause):
    monkeypatch.setattr(host, "available_memory", lambda: available)
    with pytest.raises(ModelError, match=f"not enough memory.*{cause}"):
        LLM(text_folder, **options)


def test_a_context_that_nobody_asked_for_shrinks_to_fit(text_folder, monkeypatch, caplog):
    monkeypatch.setattr(host, "available_memory", lambda: 64 << 20)
    options = {"hf_overrides": {"max_position_embeddings": 1_024_000}, "max_num_seqs": 2}
    llm = LLM(text_folder, **options)
    assert (
        f"max_model_len is {llm._engine.intake.rules.max_length}, since 1024000 tokens"
        in caplog.text
    )
    with pytest.raises(ModelError, match="a context of 1024000 tokens needs"):
        LLM(text_folder, max_model_len=1_024_000, **options)


def test_memory_is_planned_for_the_costliest_image(vision_folder, monkeypatch):
    monkeypatch.setattr("foveal.engine.startup.EMBEDDING_CACHE_BYTES", 0)
    monkeypatch.setattr(host, "available_memory", lambda: 9 << 20)
    small = {"max_num_batched_tokens": 16, "mm_processor_cache_gb": 0}
    large = small | {"mm_processor_kwargs": {"size": {"longest_edge": 2000}}}
    with pytest.raises(ModelError, match="the largest image"):
        LLM(vision_folder, **large)
    for limit in (0, {"count": 1, "width": 2000, "height": 20}):
        assert generate(
            LLM(vision_folder, limit_mm_per_prompt={"image": limit}, **large), "a"
        ).finished


@pytest.fixture
def hub(request, family, tmp_path, monkeypatch):
    """Stands in for the hub's client, with one model. Lists the files that it was asked for."""
    repository, fetched = tmp_path / "models--org--tiny", []
    source = family(getattr(request, "param", "idefics3")).folder

    def snapshot_download(name, revision, cache_dir, allow_patterns, **_):
        assert revision == "c0ffee" or not allow_patterns[0].endswith(".safetensors")
        if name != "org/tiny":
            raise OSError("404: no such repository")
        snapshot = repository / "snapshots" / "c0ffee"
        for folder in (snapshot, repository / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text("c0ffee")
        for path in (path for pattern in allow_patterns for path in source.glob(pattern)):
            fetched.append(path.name)
            shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return fetched


def test_a_cached_model_needs_no_network_and_a_partial_one_is_completed(hub, tmp_path):
    LLM("org/tiny", download_dir=tmp_path)
    assert hub[-1] == "model.safetensors"
    hub.clear()
    for revision in (None, "c0ffee"):
        LLM("org/tiny", download_dir=tmp_path, revision=revision)
    assert not hub
    for pattern in ("model.safetensors", "*processor_config.json", "tokenizer_config.json"):
        removed = list(tmp_path.rglob(pattern))
        for path in removed:
            path.unlink()
        LLM("org/tiny", download_dir=tmp_path)
        assert removed[0].exists()


@pytest.mark.parametrize("hub", ["pixtral-mistral"], indirect=True)
def test_mistral_s_layout_is_fetched_once_too(hub, tmp_path):
    for _ in range(2):
        LLM("org/tiny", download_dir=tmp_path)
    assert hub == ["params.json", "tekken.json", "consolidated.safetensors"]


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    with pytest.raises(ModelError, match="MambaLM"):
        LLM("org/tiny", download_dir=tmp_path, hf_overrides={"architectures": ["MambaLM"]})
    assert "config.json" in hub
    assert "model.safetensors" not in hub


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
        ("org/other", "could not be downloaded: 404"),
        *[(name, "neither") for name in ("./nowhere", "", "~nobody-at-all/m", "m" * 300 + "!")],
    ],
)
def test_an_unknown_model_is_refused(hub, tmp_path, name, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(name, download_dir=tmp_path)


def test_the_native_back_end_imports_nothing_heavy(vision_folder):
    script = """
import json, sys, numpy, foveal
image = numpy.zeros((9, 9, 3), "uint8")
foveal.LLM(sys.argv[1]).generate({"prompt": "<image>", "multi_modal_data": {"image": image}})
print(json.dumps(list(sys.modules)))
"""
    done = subprocess.run(
        [sys.executable, "-c", script, vision_folder], capture_output=True, check=True
    )
    assert {"torch", "transformers", "huggingface_hub.hf_api"}.isdisjoint(json.loads(done.stdout))
