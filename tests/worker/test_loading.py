"""Finding and reading checkpoints, and refusing bad ones by name."""

import http.server
import json
import shutil
import subprocess
import sys
import threading

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

from foveal import LLM, ModelError, cli
from foveal.hub.download import locate
from foveal.utils import host
from support import checkpoints
from support.helpers import (
    all_logprobs,
    answer,
    every_logprob,
    generate,
    picture,
    reference_logprobs,
    with_images,
)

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
        ({"config": {"quantization_config": {"quant_method": "hqq"}}}, "quantized with hqq"),
        ({"config": {"transformers_weights": "tuned.safetensors"}}, "transformers_weights="),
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


EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def with_last_value_changed(values):
    values = values.clone()
    values[-1, -1] += 4
    return values


@pytest.mark.parametrize(
    ("change", "is_tied"),
    [
        (lambda t: t.update({HEAD: t[EMBEDDINGS].clone()}), True),
        (lambda t: t.update({HEAD: t[EMBEDDINGS].float()}), True),
        (lambda t: t.update({HEAD: t.pop(EMBEDDINGS)}), True),
        (lambda t: t.update({HEAD: t[EMBEDDINGS].flip(0)}), False),
        (lambda t: t.update({HEAD: with_last_value_changed(t[EMBEDDINGS])}), False),
    ],
    ids=["equal", "equal in fp32", "head alone", "different", "one value differs"],
)
def test_a_stored_head_is_used_though_the_config_ties_it(tmp_path, change, is_tied):
    checkpoints.save_llama(tmp_path, tie_word_embeddings=True)
    checkpoints.copy_with(tmp_path, tmp_path, change)
    llm = LLM(tmp_path, dtype="float32", max_logprobs=-1)
    output = generate(llm, "The cat sat", every_logprob())
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32")
    np.testing.assert_allclose(all_logprobs(output), reference_logprobs(model, output), 0, 1e-4)
    decoder = llm._client.engines[0].executor.rank._model.decoder
    assert (decoder.head is decoder.embeddings) == is_tied


def test_no_skipped_tensor_means_anything_to_transformers(family, tmp_path):
    """LLaVA skips the most: a tower's last block, its final norm, and old buffers."""
    tower, generator = "vision_tower.vision_model", torch.Generator().manual_seed(0)

    def spoil(tensors):
        last = max(int(n.split(".")[4]) for n in tensors if n.startswith(f"{tower}.encoder"))
        for name, values in tensors.items():
            if name.startswith((f"{tower}.encoder.layers.{last}.", f"{tower}.post_layernorm")):
                values.normal_(generator=generator)
        tensors[f"{tower}.embeddings.position_ids"] = torch.zeros(1, 3, dtype=torch.long)
        tensors["language_model.model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(10)

    folder, reference = family("llava-1.5")
    spoiled = checkpoints.copy_with(folder, tmp_path, spoil)
    outputs = [generate(LLM(f), with_images("<image>cat", picture())) for f in (folder, spoiled)]
    assert answer(outputs[0]) == answer(outputs[1])
    side = reference.config.vision_config.image_size
    pixels = torch.rand(1, 3, side, side, generator=generator)
    load = transformers.LlavaForConditionalGeneration.from_pretrained
    clean, changed = (
        reference_logprobs(load(f, dtype="float32"), outputs[0], pixel_values=pixels)
        for f in (folder, spoiled)
    )
    assert np.array_equal(clean, changed)


def test_an_adapter_is_not_applied_without_a_word(text_folder, tmp_path, caplog):
    folder = checkpoints.copy_with(
        text_folder, tmp_path / "a", adapter_config={"peft_type": "LORA"}
    )
    LLM(folder)
    assert cli.main(["quantize", str(folder), str(tmp_path / "nf4")]) == 0
    assert caplog.text.count("has an adapter (adapter_config.json), which is not applied") == 2
    (folder / "config.json").unlink()
    with pytest.raises(ModelError, match="names no base model"):
        LLM(folder)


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
        (100_000, {}, "weights in bfloat16.*Even with quantization='bitsandbytes' they need"),
        (
            600_000,
            {"dtype": "float32"},
            r"would fit with dtype='bfloat16' \(324,636 bytes\) or quant",
        ),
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
        f"max_model_len is {llm._client.builder.rules.max_length}, since 1024000 tokens"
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


class Hub:
    """Stands in for the hub's client, with one model, whose files are in `source`."""

    def __init__(self, source, cache):
        self.source, self.repository = source, cache / "models--org--tiny"
        self.snapshot = self.repository / "snapshots" / "c0ffee"
        self.fetched, self.revisions, self.is_reachable = [], [], True

    def snapshot_download(self, name, revision, cache_dir, allow_patterns, **_):
        assert revision == "c0ffee" or not allow_patterns[0].endswith(".safetensors")
        if name != "org/tiny" or not self.is_reachable:
            raise OSError("404: no such repository")
        self.revisions.append(revision)
        files = {str(path.relative_to(self.source)): {} for path in self.source.rglob("*.*")}
        self._write(self.repository / "refs" / "main", b"c0ffee")
        self._write(
            self.repository / "trees" / "c0ffee.json", json.dumps({"files": files}).encode()
        )
        for path in (path for pattern in allow_patterns for path in self.source.glob(pattern)):
            if not (copy := self.snapshot / path.relative_to(self.source)).exists():
                self.fetched.append(path.name)
                self._write(copy, path.read_bytes())
        return str(self.snapshot)

    def _write(self, path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


@pytest.fixture
def hub(request, family, tmp_path, monkeypatch):
    source = family(getattr(request, "param", "idefics3")).folder
    hub = Hub(shutil.copytree(source, tmp_path / "source"), tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    return hub


@pytest.mark.slow
def test_a_cached_model_needs_no_network_and_a_partial_one_is_completed(hub, tmp_path):
    checkpoints.copy_with(hub.source, hub.source, generation_config={}, special_tokens_map={})
    (hub.source / "additional_chat_templates").mkdir()
    (hub.source / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    LLM("org/tiny", download_dir=tmp_path)
    assert hub.fetched[-1] == "model.safetensors"
    hub.revisions.clear()
    for revision in (None, "c0ffee"):
        LLM("org/tiny", download_dir=tmp_path, revision=revision)
    assert not hub.revisions
    for path in hub.source.rglob("*.*"):
        (cached := hub.snapshot / path.relative_to(hub.source)).unlink()
        LLM("org/tiny", download_dir=tmp_path)
        assert cached.exists()


def test_another_library_s_cache_is_checked_once_at_its_own_commit(hub, tmp_path):
    LLM("org/tiny", download_dir=tmp_path)
    shutil.rmtree(hub.repository / "trees")
    (hub.snapshot / "chat_template.json").unlink()
    hub.revisions.clear()
    assert LLM("org/tiny", download_dir=tmp_path).get_tokenizer().chat_template
    assert set(hub.revisions) == {"c0ffee"}


def test_a_partial_cache_loads_offline_and_says_what_it_lacks(hub, tmp_path, caplog):
    LLM("org/tiny", download_dir=tmp_path)
    hub.is_reachable = False
    LLM("org/tiny", download_dir=tmp_path)
    assert not caplog.text
    (hub.snapshot / "chat_template.json").unlink()
    LLM("org/tiny", download_dir=tmp_path)
    assert "the cached copy of org/tiny lacks chat_template.json" in caplog.text


@pytest.mark.real
def test_the_real_client_s_cache_counts_as_complete(monkeypatch):
    folder = locate(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("asked"))
    assert locate(name) == folder


@pytest.mark.parametrize("hub", ["pixtral-mistral"], indirect=True)
def test_mistral_s_layout_is_fetched_once_too(hub, tmp_path):
    for _ in range(2):
        LLM("org/tiny", download_dir=tmp_path)
    assert hub.fetched == ["params.json", "tekken.json", "consolidated.safetensors"]
    assert hub.revisions == [None, "c0ffee", "c0ffee"]


@pytest.mark.parametrize(
    ("absent", "overrides", "cause"),
    [
        ("README.md", {"architectures": ["MambaLM"]}, "MambaLM"),
        ("README.md", {"text_config": {"hidden_act": "relu6"}}, "hidden_act='relu6' is not"),
        ("README.md", {"vision_config": {"num_channels": 4}}, "num_channels=4 is not"),
        ("tokenizer.json", {}, "has no tokenizer.json"),
        ("preprocessor_config.json", {}, "has no preprocessor_config.json"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_fetched(hub, tmp_path, absent, overrides, cause):
    (hub.source / absent).unlink(missing_ok=True)
    with pytest.raises(ModelError, match=cause):
        LLM("org/tiny", download_dir=tmp_path, hf_overrides=overrides)
    assert "config.json" in hub.fetched
    assert "model.safetensors" not in hub.fetched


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
