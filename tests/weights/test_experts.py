"""The layouts in which checkpoints store experts, MXFP4 among them."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from foveal import LLM, ModelError
from foveal.cli import main
from foveal.worker.worker import Worker
from support.checkpoints import copy_with
from support.engines import engine_of
from support.families import expert_layouts
from support.families.formats import FORMATS
from support.families.quantized import four_bit, int8, plain
from support.helpers import all_logprobs, answer, every_logprob, generate, token_ids

PROMPT = token_ids(90)


def logprobs(folder, **options):
    return all_logprobs(generate(LLM(folder, max_logprobs=-1, **options), PROMPT, every_logprob(1)))


@pytest.fixture(scope="module")
def twins(family, tmp_path_factory):
    """gpt-oss with random MXFP4 experts, and with what transformers decodes from them."""
    return expert_layouts.mxfp4(family("gpt-oss").folder, tmp_path_factory.mktemp("mxfp4"))


@pytest.mark.parametrize("options", [{}, {"backend": "torch"}, {"tensor_parallel_size": 2}])
def test_mxfp4_has_the_values_that_transformers_decodes(twins, options):
    packed, decoded = (logprobs(folder, dtype="float32", **options) for folder in twins)
    np.testing.assert_allclose(packed, decoded, 0, 1e-4)


@pytest.mark.parametrize("write", [four_bit(nested=True), four_bit(blocksize=4096), int8, plain])
def test_gpt_oss_loads_with_unsloth_s_linear_layers(family, tmp_path, monkeypatch, write):
    # Pieces then have odd numbers of rows, too.
    monkeypatch.setattr("foveal.weights.quant.bitsandbytes.stored.PIECE_BYTES", 200)
    packed, decoded = expert_layouts.unsloth(family("gpt-oss").folder, tmp_path, write)
    expected = logprobs(decoded, dtype="float32")
    np.testing.assert_allclose(logprobs(packed, dtype="float32"), expected, 0, 1e-4)


@pytest.mark.slow
def test_ranks_cut_unsloth_s_linear_layers(family, tmp_path):
    packed, decoded = expert_layouts.unsloth(family("gpt-oss").folder, tmp_path)
    ours = logprobs(packed, dtype="float32", tensor_parallel_size=3)
    np.testing.assert_allclose(ours, logprobs(decoded, dtype="float32"), 0, 1e-4)


def test_gemma_4_s_experts_may_be_under_moe(family, tmp_path):
    twins = expert_layouts.under_moe(
        family("gemma4-sparse").folder, tmp_path, FORMATS["modelopt fp8"]
    )
    np.testing.assert_allclose(*(logprobs(folder, dtype="float32") for folder in twins), 0, 1e-4)


def test_mxfp4_stays_packed_and_loses_nothing_in_bfloat16(twins, isa):
    exact = logprobs(twins[1], dtype="float32")
    packed, decoded = (np.median(np.abs(logprobs(folder) - exact)) for folder in twins)
    assert packed < 1.1 * decoded
    held = [LLM(f)._client.engines[0].executor.call_all(Worker.weight_bytes)[0] for f in twins]
    assert held[1] - held[0] == 2 * 7 * 3 * 96 * 64 * (16 - 4.25) / 8


def test_transformers_agrees_on_mxfp4(twins):
    assert main(["verify", str(twins[0])]) == 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors, name: tensors.pop(name), "scales is missing"),
        (lambda tensors, name: tensors[name].fill_(255), "values that are not finite"),
        (lambda tensors, name: tensors.update({name: tensors[name].float()}), "is F32 .* of U8"),
    ],
)
def test_damaged_mxfp4_is_refused(twins, tmp_path, damage, cause):
    name = "model.layers.1.mlp.experts.gate_up_proj_scales"
    with pytest.raises(ModelError, match=cause):
        LLM(copy_with(twins[0], tmp_path, lambda tensors: damage(tensors, name)))


def test_mxfp4_is_not_passed_off_as_bitsandbytes(twins):
    with pytest.raises(ModelError, match="quantized with mxfp4 already"):
        LLM(twins[0], quantization="bitsandbytes")


@pytest.mark.parametrize(
    "name", ["qwen3-vl-moe", "qwen3-moe", "gemma4-sparse", "gemma4-small", "qwen3.5-moe"]
)
def test_a_folder_that_transformers_saved_loads_alike(family, tmp_path, name):
    """It respells the config, and may stack or transpose the experts."""
    folder, reference = family(name)
    copy_with(folder, tmp_path)
    reference.model(torch.bfloat16).save_pretrained(tmp_path, save_original_format=False)
    np.testing.assert_array_equal(logprobs(tmp_path), logprobs(folder))


@pytest.mark.parametrize("name", ["qwen3-vl-moe", "gpt-oss", "gemma4-small"])
def test_experts_are_saved_in_nf4_as_they_are_quantized_in_flight(family, tmp_path, name):
    folder = family(name).folder
    assert main(["quantize", str(folder), str(tmp_path / "out")]) == 0
    saved, in_flight = LLM(tmp_path / "out"), LLM(folder, quantization="bitsandbytes")
    assert answer(generate(saved, PROMPT)) == answer(generate(in_flight, PROMPT))
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    assert all(t.dtype == torch.uint8 for n, t in tensors.items() if n.endswith("up_proj.weight"))


def test_an_expert_whose_gate_and_up_part_differ_in_format_is_refused(family, tmp_path):
    from support.families.quantized import four_bit, quantize

    folder, _ = quantize(
        family("qwen3-moe").folder, tmp_path, [four_bit()], lambda n, _: "3.gate_proj" in n
    )
    with pytest.raises(ModelError, match=r"experts\.3\.gate_proj and up_proj are in different"):
        LLM(folder)


def test_the_per_layer_table_is_read_on_demand_even_from_a_deleted_file(family, tmp_path):
    folder = copy_with(family("gemma4-small").folder, tmp_path)
    llm, stored = LLM(folder), load_file(folder / "model.safetensors")
    held = engine_of(llm).executor.call_all(Worker.weight_bytes)[0]
    kept = [t for n, t in stored.items() if "audio" not in n and "tokens_per_layer" not in n]
    assert held <= sum(tensor.nbytes for tensor in kept)
    (folder / "model.safetensors").unlink()
    assert answer(generate(llm, PROMPT)) == answer(
        generate(LLM(family("gemma4-small").folder), PROMPT)
    )
