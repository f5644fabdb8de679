"""Small seeded checkpoints against transformers, on both back ends."""

import numpy as np
import pytest
import torch
import transformers

from foveal import LLM
from support import checkpoints
from support.helpers import (
    all_logprobs,
    generate,
    greedy,
    picture,
    reference_logprobs,
    token_ids,
    with_images,
)

EVERY_LOGPROB = greedy(8, logprobs=-1, prompt_logprobs=-1)
PROMPT = "The cat<image>\n\nsat <image> on the mat."
IMAGES = [picture(50, 31), picture(20, 90)]

backends = pytest.mark.parametrize("backend", ["native", "torch"])


def load(folder, **options):
    return LLM(folder, max_logprobs=-1, max_num_batched_tokens=50, **options)


def text_reference(folder, output, dtype=torch.float32):
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=dtype)
    return reference_logprobs(model, output)


def vision_reference(folder, output, dtype=torch.float32, **options):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(text=PROMPT, images=IMAGES, return_tensors="pt", **options)
    assert output.prompt_token_ids == inputs.input_ids[0].tolist()
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=dtype)
    return reference_logprobs(model, output, pixel_values=inputs.pixel_values)


@backends
@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"dtype": torch.float16, "shard_bytes": 70_000, "tie_word_embeddings": True},
        {"dtype": torch.float32, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
        {"num_key_value_heads": None, "head_dim": None, "hidden_size": 72, "rms_norm_eps": 0.1},
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
    ],
)
def test_llama_in_float32(tmp_path, backend, variant):
    folder = checkpoints.save_llama(tmp_path, **variant)
    output = generate(load(folder, dtype="float32", backend=backend), token_ids(300), EVERY_LOGPROB)
    np.testing.assert_allclose(all_logprobs(output), text_reference(folder, output), 0, 1e-4)


@backends
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_image_splitting": False},
        {"size": {"longest_edge": checkpoints.TILE}},
        {"size": {"longest_edge": 101}},
    ],
)
def test_idefics3_in_float32(vision_folder, backend, options):
    llm = load(vision_folder, dtype="float32", backend=backend)
    output = generate(llm, with_images(PROMPT, *IMAGES), EVERY_LOGPROB, mm_processor_kwargs=options)
    expected = vision_reference(vision_folder, output, **options)
    np.testing.assert_allclose(all_logprobs(output), expected, 0, 1e-4)


@backends
def test_bfloat16_is_no_further_off_than_transformers_own(vision_folder, isa, backend):
    llm = load(vision_folder, backend=backend)
    output = generate(llm, with_images(PROMPT, *IMAGES), EVERY_LOGPROB)
    exact = vision_reference(vision_folder, output)
    theirs = vision_reference(vision_folder, output, torch.bfloat16)
    assert np.abs(all_logprobs(output) - exact).mean() <= np.abs(theirs - exact).mean()


def test_a_folder_that_transformers_saved_loads_alike(vision_folder, tmp_path):
    transformers.AutoProcessor.from_pretrained(vision_folder).save_pretrained(tmp_path)
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(vision_folder)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    original, saved = (
        generate(load(folder), with_images(PROMPT, *IMAGES), EVERY_LOGPROB)
        for folder in (vision_folder, tmp_path)
    )
    np.testing.assert_array_equal(all_logprobs(saved), all_logprobs(original))
