"""compressed-tensors, AWQ, GPTQ, FP8 and NVFP4, against the tools that write them."""

import functools

import numpy as np
import pytest
import torch

from foveal import LLM, InputError, ModelError
from foveal.options import EngineOptions
from foveal.worker.model_spec import ModelSpec
from support import checkpoints, families
from support.families.formats import FORMATS, add_zero_biases
from support.families.quantized import plain, quantize
from support.families.reference import TransformersReference
from support.helpers import (
    all_logprobs,
    answer,
    chat,
    every_logprob,
    generate,
    picture,
    reference_logprobs,
    slow,
    token_ids,
    user,
)
from support.quantized_matrices import assert_integer_products

UP = "model.layers.1.mlp.up_proj"
DOWN = "model.layers.1.mlp.down_proj"
SIZES = {"hidden_size": 192, "intermediate_size": 224, "head_dim": 32}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    return checkpoints.save_llama(tmp_path_factory.mktemp("even"), **SIZES, **heads)


@pytest.fixture(scope="module")
def saved(source, tmp_path_factory):
    """From a format's name to its checkpoint, and to a twin with the decoded weights."""

    @functools.cache
    def save(name):
        write, config = FORMATS[name]
        return quantize(source, tmp_path_factory.mktemp("format"), [write], config=config)

    return save


def run(folder, **options):
    llm = LLM(folder, **{"dtype": "float32", "max_logprobs": -1} | options)
    return generate(llm, token_ids(40), every_logprob(3))


def logprobs(folder, **options):
    return all_logprobs(run(folder, **options))[:40]


@pytest.mark.parametrize("name", FORMATS)
def test_float32_gives_what_transformers_gives_on_the_decoded_weights(source, saved, name):
    quantized, decoded = saved(name)
    output = run(quantized)
    theirs = reference_logprobs(TransformersReference(decoded).model(), output)
    np.testing.assert_allclose(all_logprobs(output), theirs, 0, 1e-4)
    np.testing.assert_allclose(logprobs(quantized, backend="torch"), theirs[:40], 0, 1e-4)
    assert np.abs(logprobs(source) - theirs[:40]).max() > 1e-2


@pytest.mark.parametrize("name", FORMATS)
def test_inputs_are_rounded_where_declared_or_asked(saved, name):
    default, rounded, kept = (
        logprobs(saved(name)[0], dtype="bfloat16", quantize_activations=choice)
        for choice in (None, True, False)
    )
    declares = name.endswith(("w8a8", "fp8", "nvfp4", "tensor", "fp8 by row")) and name != "mxfp8"
    np.testing.assert_array_equal(default, rounded if declares else kept)
    assert np.array_equal(rounded, kept) == (name == "w8a16 asymmetric")


@pytest.mark.parametrize("name", FORMATS)
def test_integer_products_are_their_definition(saved, name, isa):
    quantized, decoded = (
        ModelSpec(folder, EngineOptions("")).open_checkpoint().take(f"{DOWN}.weight", (192, 224))
        for folder in saved(name)
    )
    assert_integer_products(quantized, decoded.read())


QUICK = ("awq", "gptq in activation order")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in FORMATS])
def test_ranks_cut_a_format_anywhere(saved, name):
    """Three ranks take 224 features in shares that end inside groups."""
    quantized = saved(name)[0]
    whole = logprobs(quantized)
    np.testing.assert_allclose(logprobs(quantized, tensor_parallel_size=3), whole, 0, 1e-4)


@pytest.mark.parametrize("name", ["awq", "fp8 by row", "nvfp4"])
def test_integer_products_keep_their_bits_for_any_chunks_and_threads(saved, name):
    first, second = (
        answer(run(saved(name)[0], dtype="bfloat16", quantize_activations=True, **options))
        for options in ({"num_threads": 1}, {"num_threads": 3, "max_num_batched_tokens": 7})
    )
    assert first == second


@pytest.mark.parametrize("name", families.tiered(n for n in families.ALL if n != "pixtral-mistral"))
def test_every_family_takes_a_mix_of_formats(family, tmp_path, name):
    mix = [FORMATS[each] for each in ("w4a16 by row", "fp8 by block", "w8a8")]
    groups = {str(i): each.config["config_groups"]["group_0"] for i, each in enumerate(mix)}
    config = mix[0].config | {"config_groups": groups}
    writers = [*(each.write for each in mix), plain]
    folders = quantize(family(name).folder, tmp_path, writers, config=config)
    messages = user(*[picture()] * (name in families.VISION), "The cat sat")
    ours, theirs = (
        all_logprobs(
            chat(LLM(folder, dtype="float32", max_logprobs=-1), messages, every_logprob(1))
        )
        for folder in folders
    )
    np.testing.assert_allclose(ours, theirs, 0, 2e-4)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_embedding_table_and_the_head_may_be_quantized(source, tmp_path, backend):
    write, config = FORMATS["w4a16 asymmetric"]
    quantized, decoded = quantize(source, tmp_path, [write], lambda _, t: t.ndim == 2, config)
    np.testing.assert_allclose(logprobs(quantized, backend=backend), logprobs(decoded), 0, 1e-4)


def test_experts_that_are_stacked_in_block_fp8(tmp_path):
    """Qwen3-VL stores them as [expert, input, output], and their scales likewise."""
    write, config = FORMATS["block fp8"]
    (tmp_path / "source").mkdir()
    source, decoded = families.ALL["qwen3-vl-moe"].save(tmp_path / "source"), {}

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("experts.down_proj")]:
            parts, values = zip(*(write(expert.T) for expert in tensors[name]), strict=True)
            for end in ("", "_scale_inv"):
                tensors[name + end] = torch.stack([p[f".weight{end}"].T for p in parts])
            decoded[name] = torch.stack([each.T for each in values])

    packed = checkpoints.copy_with(
        source, tmp_path / "fp8", pack, config={"quantization_config": config}
    )
    twin = checkpoints.copy_with(source, tmp_path / "twin", lambda tensors: tensors.update(decoded))
    assert decoded
    np.testing.assert_allclose(logprobs(packed), logprobs(twin), 0, 1e-4)


@pytest.mark.parametrize(
    ("name", "file", "values"),
    [
        ("gptq in activation order", "quantize_config", {"bits": 4, "group_size": 32}),
        ("awq", "quant_config", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt nvfp4", "hf_quant_config", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_older_tools_describe_the_format_in_a_file_of_its_own(saved, tmp_path, name, file, values):
    files = {"config": {"quantization_config": None}, file: values}
    older = checkpoints.copy_with(saved(name)[0], tmp_path, **files)
    np.testing.assert_array_equal(logprobs(older), logprobs(saved(name)[0]))


def test_vllms_names_confirm_a_format_and_a_wrong_one_is_refused(source, saved):
    for name, alias in ("awq", "awq_marlin"), ("gptq", "GPTQ_Marlin"), ("block fp8", "fp8"):
        folder = saved(name)[0]
        np.testing.assert_array_equal(logprobs(folder, quantization=alias), logprobs(folder))
    with pytest.raises(ModelError, match="quantized with awq already"):
        LLM(saved("awq")[0], quantization="fp8")
    with pytest.raises(ModelError, match="needs a checkpoint in that format"):
        LLM(source, quantization="awq")
    with pytest.raises(ModelError, match="needs quantized weights"):
        LLM(source, quantize_activations=True)
    with pytest.raises(InputError, match="cannot go with float32"):
        LLM(saved("awq")[0], quantize_activations=True, dtype="float32")


def spoil(end, change):
    return lambda tensors: tensors.update({UP + end: change(tensors[UP + end]).contiguous()})


def nan_codes(codes):
    return torch.full(codes.shape, 127, dtype=torch.uint8).view(codes.dtype)


@pytest.mark.parametrize(
    ("name", "damage", "problem"),
    [
        ("awq", lambda tensors: tensors.pop(f"{UP}.qzeros"), "up_proj.qzeros is missing"),
        ("awq", spoil(".scales", lambda t: t[:, 1:]), "up_proj.scales is F16 of shape"),
        ("awq", spoil(".qzeros", lambda t: t[:, 1:]), "up_proj.qzeros"),
        ("gptq", spoil(".scales", lambda t: t * torch.inf), "up_proj.scales gives values that"),
        ("gptq", spoil(".qzeros", lambda t: t[1:]), "up_proj's qweight, qzeros and scales"),
        ("gptq", spoil(".g_idx", lambda t: t + 1), "up_proj.g_idx does not make 6 groups"),
        ("w4a16", spoil(".weight_shape", lambda t: t * 2), "up_proj.weight_packed has shape"),
        ("w4a16", spoil(".weight_scale", lambda t: t[:, 1:]), "5 blocks, which do not cover 192"),
        ("fp8 by row", spoil(".weight", nan_codes), "up_proj.weight holds NaN"),
        ("nvfp4", spoil(".weight_global_scale", torch.zeros_like), "global_scale gives values"),
        ("nvfp4", lambda t: t.update({f"{UP}.pre_quant_scale": torch.ones(3)}), "does not go with"),
    ],
)
def test_a_damaged_layer_is_named(saved, tmp_path, name, damage, problem):
    with pytest.raises(ModelError, match=problem):
        LLM(checkpoints.copy_with(saved(name)[0], tmp_path, damage))


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("awq", {"version": "gemv"}, "version='gemv'"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("w4a16", {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config="),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("modelopt nvfp4", {"quant_algo": "W4A8_AWQ"}, "quant_algo='W4A8_AWQ'"),
        ("awq", {"quant_method": "hqq"}, "quantized with hqq; only auto-round, awq"),
    ],
)
def test_a_variant_that_is_not_implemented_is_refused(saved, name, change, problem):
    with pytest.raises(ModelError, match=problem):
        LLM(saved(name)[0], hf_overrides={"quantization_config": change})


def test_a_bias_that_the_model_has_no_place_for_must_be_zeros(tmp_path):
    """AutoGPTQ gave one to every layer."""
    (source := tmp_path / "source").mkdir()
    write, config = FORMATS["gptq"]
    checkpoints.save_llama(source, hidden_size=96, intermediate_size=64, head_dim=16)
    clean, _ = quantize(source, tmp_path, [write], config=config)
    biased = checkpoints.copy_with(clean, tmp_path / "biased", add_zero_biases)
    assert answer(generate(LLM(biased), "cat")) == answer(generate(LLM(clean), "cat"))
    checkpoints.copy_with(biased, biased, lambda tensors: tensors[f"{DOWN}.bias"][5].fill_(1e-3))
    with pytest.raises(ModelError, match=f"no place for: {DOWN}.bias$"):
        LLM(biased)
