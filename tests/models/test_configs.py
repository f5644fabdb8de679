"""Configs in every spelling, their context lengths and stop tokens, and the values we refuse."""

import contextlib
import functools
import tracemalloc

import numpy as np
import pytest
import torch
import transformers

from foveal import LLM, InputError, ModelError, cli
from foveal.hub.settings import Settings
from foveal.layers.rotary import read_rope
from foveal.utils.arrays import round_to_bfloat16
from support import checkpoints
from support.families import tiered
from support.families.text import SCALINGS
from support.helpers import (
    all_logprobs,
    answer,
    chat,
    every_logprob,
    generate,
    greedy,
    picture,
    reference_logprobs,
    slow,
    token_ids,
    user,
)

YARN = SCALINGS["yarn"]


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "gemma2",
        "qwen2",
        "llama-yarn",
        "llava-1.5",
        "llava-interleave",
        "llava-two-layers",
        "pixtral-hf",
        "qwen2.5-vl",
        *map(slow, ["mixtral", "granite-moe", "olmo3"]),
    ],
)
def test_a_folder_that_transformers_saved_gives_the_same_bits(
    family, tmp_path, name, original_format
):
    folder, reference = family(name)
    reference.processor.save_pretrained(tmp_path)
    reference.model("auto").save_pretrained(tmp_path, save_original_format=original_format)
    sees = hasattr(reference.config, "vision_config")
    messages = user("The cat sat. " * 9, *[picture()] * sees)
    assert answer(chat(LLM(tmp_path), messages)) == answer(chat(LLM(folder), messages))


@pytest.mark.parametrize(
    "scaling",
    [
        {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768},
        YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1.3},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
        {"type": "linear", "factor": 2.5},
    ],
)
def test_frequencies_at_a_real_size_are_transformers(scaling):
    values = {"rope_theta": 500_000.0, "max_position_embeddings": 131_072, "rope_scaling": scaling}
    rope = read_rope(Settings(values, "config.json"), 128)
    config = transformers.LlamaConfig(**values | {"rope_scaling": dict(scaling)})
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    np.testing.assert_allclose(rope.frequencies, theirs.inv_freq, rtol=1e-6)
    assert rope.gain == pytest.approx(theirs.attention_scaling)


def test_longrope_takes_its_long_factors_only_if_a_long_context_is_asked_for(family):
    folder, reference = family("llama-longrope")
    with pytest.raises(InputError, match="max_model_len is 600"):
        generate(LLM(folder), token_ids(610))
    llm = LLM(folder, max_model_len=601 + 20, dtype="float32", max_logprobs=-1)
    output = generate(llm, token_ids(610), every_logprob())
    np.testing.assert_allclose(
        all_logprobs(output), reference_logprobs(reference.model(), output), 0, 1e-4
    )


@pytest.mark.parametrize(
    ("scaling", "context"),
    [(YARN | {"factor": 8}, 2048), (SCALINGS["linear"], 3072), (SCALINGS["llama3"], 1024)],
)
def test_a_scaling_stretches_the_context_as_in_vllm(text_folder, scaling, context):
    assert (
        LLM(text_folder, hf_overrides={"rope_scaling": scaling})._client.builder.rules.max_length
        == context
    )


def test_gemma_3_s_context_is_scaled_already(family):
    assert LLM(family("gemma3").folder)._client.builder.rules.max_length == 131_072


def test_attn_factor_multiplies_yarn_s_gain(text_folder):
    """DeepSeek's value cancels it."""
    ours, plain = (
        generate(LLM(text_folder, hf_overrides={"rope_scaling": YARN | own}), token_ids(40))
        for own in ({"attn_factor": 0.8782488562869419}, {"attention_factor": 1.0})
    )
    assert answer(ours) == answer(plain)


def test_verify_gives_transformers_the_attn_factor(text_folder, tmp_path):
    changes = {"rope_scaling": YARN | {"attn_factor": 0.7}}
    assert (
        cli.main(["verify", str(checkpoints.copy_with(text_folder, tmp_path, config=changes))]) == 0
    )


def test_gemma_4_s_rotary_settings_may_be_repeated_beside_its_layers_own(family):
    folder, repeated = family("gemma4-sparse").folder, {"rope_type": "default", "rope_theta": 1e4}
    llm = LLM(folder, hf_overrides={"text_config": {"rope_parameters": repeated}})
    assert answer(generate(llm, "cat")) == answer(generate(LLM(folder), "cat"))


def test_a_checkpoint_s_suppressed_tokens_are_not_drawn_by_default(text_folder, tmp_path):
    changes = {"suppress_tokens": [*range(390)]}
    llm = LLM(checkpoints.copy_with(text_folder, tmp_path, generation_config=changes))
    assert min(llm.generate("cat", use_tqdm=False)[0].outputs[0].token_ids) >= 390


def whole_numbers(values, path=()):
    for key, value in values.items():
        if isinstance(value, dict):
            yield from whole_numbers(value, (*path, key))
        elif type(value) is int:
            yield *path, key


@pytest.mark.parametrize(
    "name",
    tiered(
        ["qwen3", "idefics3", "qwen2.5-vl", "llava-1.5", "qwen3.5-moe", "gemma4-small", "gpt-oss"]
    ),
)
def test_no_number_in_a_config_costs_much_memory_or_gives_a_raw_error(family, name):
    folder = family(name).folder
    for *sections, key in whole_numbers(Settings.read(folder / "config.json").values):
        for value in (10**400, 10**8):
            changes = functools.reduce(lambda own, s: {s: own}, sections[::-1], {key: value})
            tracemalloc.start()
            try:
                with contextlib.suppress(ModelError):
                    LLM(folder, hf_overrides=changes, max_model_len=64, max_num_seqs=1)
                assert tracemalloc.get_traced_memory()[1] < 1 << 28, changes
            finally:
                tracemalloc.stop()


def test_a_context_has_a_limit_whatever_its_factor(text_folder):
    with pytest.raises(InputError, match="the model's context is 16777216 tokens"):
        LLM(
            text_folder,
            hf_overrides={"rope_scaling": YARN | {"factor": 1e8}},
            max_model_len=1 << 25,
        )


def test_a_config_with_no_weights_to_contradict_it_has_limits_too(family, monkeypatch):
    monkeypatch.setattr("foveal.weights.dry_run.MAX_TENSORS", 1000)
    sizes = {"num_hidden_layers": 4096, "num_experts": 4096, "mlp_only_layers": []}
    with pytest.raises(ModelError, match="implies more than 1,000 tensors"):
        LLM(family("qwen3-moe").folder, hf_overrides=sizes, load_format="dummy")


def test_yarn_goes_with_three_axes_of_position(family, tmp_path):
    rope = {
        "type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 64,
        "mrope_section": [2, 3, 3],
    }
    folder, reference = family("qwen2.5-vl")
    reference = type(reference)(
        checkpoints.copy_with(folder, tmp_path, config={"rope_scaling": rope})
    )
    messages = user("The cat", picture(200, 90), "sat")
    output = chat(LLM(tmp_path, dtype="float32", max_logprobs=-1), messages, every_logprob())
    expected = reference.logprobs(reference.prepare(messages), output.outputs[0].token_ids)
    np.testing.assert_allclose(all_logprobs(output), expected, 0, 1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3.5", {"text_config": {"rope_parameters": YARN}}),  # A part of each head turns.
        ("gemma3-text", {"rope_scaling": YARN}),  # The layers with a window are not scaled.
    ],
)
def test_yarn_s_gain_reaches_only_the_channels_that_it_turns(family, tmp_path, name, changes):
    folder, reference = family(name)
    config = Settings.read(folder / "config.json").overridden(changes).values
    reference = type(reference)(checkpoints.copy_with(folder, tmp_path, config=config))
    output = generate(LLM(tmp_path, dtype="float32", max_logprobs=-1), "The cat", every_logprob())
    np.testing.assert_allclose(
        all_logprobs(output), reference_logprobs(reference.model(), output), 0, 1e-4
    )


@pytest.mark.parametrize("width", [2304, 3584, 4608])
def test_gemma_s_embedding_scale_is_rounded_as_torch_rounds_it(width):
    assert round_to_bfloat16(width**0.5) == torch.tensor(width**0.5).bfloat16().item()


@pytest.mark.parametrize(
    ("name", "token"),
    [
        ("gemma2", "<end_of_turn>"),
        ("minicpmv-2.5", "<|eot_id|>"),
        ("llava-interleave", "<|im_end|>"),
        ("qwen2.5-vl", "<|endoftext|>"),
        ("pixtral-mistral", "</s>"),
        ("phi3", "<|end|>"),
    ],
)
def test_a_turn_ends_at_its_family_s_token_though_no_config_lists_it(family, name, token):
    llm = LLM(family(name).folder)
    bias = {llm.get_tokenizer().convert_tokens_to_ids(token): 100}
    [choice] = generate(llm, "cat", greedy(ignore_eos=False, logit_bias=bias)).outputs
    assert (len(choice.token_ids), choice.finish_reason) == (1, "stop")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("mistral", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "type 'dynamic'"),
        ("mistral", {"rope_scaling": {"type": "linear"}}, "rope_scaling: factor is missing"),
        ("mistral", {"rope_scaling": {"factor": 2}}, "factor=2 is not supported"),
        ("mistral", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("mistral", {"num_hidden_layers": 10**8}, "num_hidden_layers must be at most 4,096"),
        ("mistral", {"num_attention_heads": 10**8}, "num_attention_heads must be at most"),
        ("mistral", {"sliding_window": 10**10}, "sliding_window must be at most 2,147,483,647"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama-longrope", {"rope_scaling": {"long_factor": [1]}}, "long_factor must list 10"),
        (
            "qwen2",
            {"dual_chunk_attention_config": {"chunk_size": 8}},
            "dual_chunk_attention_config",
        ),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types must give 2 of"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must list 2"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "Mamba layers are not supported"),
        ("granite4", {"residual_multiplier": 0}, "residual_multiplier must be positive"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation='relu'"),
        ("gemma2", {"sliding_window": -1}, "sliding_window must be positive"),
        ("llava-1.5", {"text_config": {"model_type": "phi3"}}, "text model of type 'phi3'"),
        ("llava-1.5", {"vision_config": {"model_type": "dinov2"}}, "model_type='dinov2'"),
        ("llava-1.5", {"vision_config": {"num_channels": 1}}, "num_channels=1"),
        ("llava-1.5", {"vision_config": {"image_size": 49}}, "squares of 49 pixels"),
        ("llava-1.5", {"vision_feature_layer": -5}, "vision_feature_layer must name layers of 3"),
        ("llava-1.5", {"vision_feature_select_strategy": "cls"}, "select_strategy='cls'"),
        ("llava-1.5", {"image_token_index": 390}, "lacks image_token_index, 390"),
        ("llava-1.5", {"image_token_index": 60}, "lacks the model's image token"),
        ("pixtral-hf", {"vision_config": {"spatial_merge_size": 2}}, "spatial_merge_size=2"),
        ("pixtral-hf", {"vision_feature_select_strategy": "default"}, "strategy='default'"),
        ("qwen2.5-vl", {"rope_scaling": {"mrope_interleaved": True}}, "mrope_interleaved=True"),
        ("qwen2.5-vl", {"rope_scaling": {"mrope_section": [2, 3, 4]}}, "must add up to 8"),
        ("qwen2.5-vl", {"rope_scaling": {"mrope_section": [4, 4]}}, "must have three parts"),
        ("qwen2.5-vl", {"vision_config": {"in_chans": 4}}, "in_chans=4"),
        ("minicpmv-2.6", {"version": 2.0}, "version 2.0 is not supported"),
        ("minicpmv-2.6", {"version": None}, "version None is not supported"),
        ("minicpmv-2.6", {"scale_emb": 12}, "scale_emb=12"),
        ("minicpmv-2.6", {"slice_mode": False}, "slice_mode=False"),
        ("minicpmv-2.6", {"query_num": 64}, "image_feature_size=7"),
    ],
)
def test_a_value_that_we_do_not_implement_is_refused_by_name(family, name, changes, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(family(name).folder, hf_overrides=changes)
