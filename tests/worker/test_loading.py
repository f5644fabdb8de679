"""Finding and reading checkpoints, and refusing bad ones by name."""

import json
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

from foveal import LLM, ModelError
from foveal.utils import system
from foveal.worker import model_spec
from support import checkpoints
from support.engines import client_of, model_of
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
    decoder = model_of(llm).decoder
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


def test_an_adapter_that_names_no_base_is_refused(text_folder, tmp_path):
    checkpoints.copy_with(text_folder, tmp_path, adapter_config={"peft_type": "LORA"})
    (tmp_path / "config.json").unlink()
    with pytest.raises(ModelError, match="names no base model"):
        LLM(tmp_path)


def test_bert_s_norms_may_have_their_first_names(embedder_folder, tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace(".weight", ".gamma").replace(".bias", ".beta")] = tensors.pop(name)

    folders = embedder_folder, checkpoints.copy_with(embedder_folder, tmp_path, rename)
    new, old = (LLM(folder).embed("cat", use_tqdm=False)[0].outputs.embedding for folder in folders)
    assert old == new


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
    monkeypatch.setattr(system, "available_memory", lambda: available)
    with pytest.raises(ModelError, match=f"not enough memory.*{cause}"):
        LLM(text_folder, **options)


def test_a_context_that_nobody_asked_for_shrinks_to_fit(text_folder, monkeypatch, caplog):
    monkeypatch.setattr(system, "available_memory", lambda: 64 << 20)
    options = {"hf_overrides": {"max_position_embeddings": 1_024_000}, "max_num_seqs": 2}
    llm = LLM(text_folder, **options)
    assert (
        f"max_model_len is {client_of(llm).builder.rules.max_length}, since 1024000 tokens"
        in caplog.text
    )
    del llm  # It has all of the memory.
    with pytest.raises(ModelError, match="a context of 1024000 tokens needs"):
        LLM(text_folder, max_model_len=1_024_000, **options)


def test_memory_is_planned_for_the_costliest_image(vision_folder, monkeypatch):
    monkeypatch.setattr("foveal.engine.startup.EMBEDDING_CACHE_BYTES", 0)
    monkeypatch.setattr(system, "available_memory", lambda: 9 << 20)
    small = {"max_num_batched_tokens": 16, "mm_processor_cache_gb": 0}
    large = small | {"mm_processor_kwargs": {"size": {"longest_edge": 2000}}}
    with pytest.raises(ModelError, match="the largest image"):
        LLM(vision_folder, **large)
    for limit in (0, {"count": 1, "width": 2000, "height": 20}):
        assert generate(
            LLM(vision_folder, limit_mm_per_prompt={"image": limit}, **large), "a"
        ).finished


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


def test_start_up_says_what_each_role_got(vision_folder, caplog):
    caplog.set_level("INFO", "foveal")
    LLM(vision_folder, dtype="float32")
    LLM(vision_folder, mm_encoder_quantization="int8")
    plain, mixed = caplog.messages
    assert plain.startswith(f"loaded {vision_folder} on cpu in ")
    assert plain.endswith("; all weights in float32")
    assert "tower in int8;" in mixed


def test_a_start_resolves_the_config_once(vision_folder, monkeypatch):
    resolve = Mock(wraps=model_spec.with_side_file)
    monkeypatch.setattr(model_spec, "with_side_file", resolve)
    LLM(vision_folder)
    resolve.assert_called_once()
