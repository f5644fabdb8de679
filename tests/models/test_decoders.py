"""The variants of Llama's relatives that the suite for every family does not reach."""

import numpy as np
import pytest

from foveal import LLM
from support.families import text
from support.families.reference import TransformersReference
from support.helpers import all_logprobs, chat, every_logprob

pytestmark = pytest.mark.slow

STORY = [{"role": "user", "content": "Then the dog came, and they ran 12 miles in the rain. " * 2}]
EXACT = {"dtype": "float32", "max_logprobs": -1}
FACTORS = {"short_factor": text.FACTORS[:8], "long_factor": text.FACTORS[2:]}


def assert_like_transformers(folder, **options):
    reference = TransformersReference(folder)
    output, inputs = (
        chat(LLM(folder, **EXACT, **options), STORY, every_logprob(1)),
        reference.prepare(STORY),
    )
    assert output.prompt_token_ids == inputs.ids
    expected = reference.logprobs(inputs, output.outputs[0].token_ids)
    np.testing.assert_allclose(all_logprobs(output), expected, 0, 1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("phi3", {"rope_scaling": {"type": "su", **FACTORS}, "partial_rotary_factor": 1.0}),
        ("phi3", {"rope_scaling": {"type": "yarn", **FACTORS}, "partial_rotary_factor": 1.0}),
        ("phi3", {"rope_scaling": None, "sliding_window": None, "num_key_value_heads": 6}),
    ],
)
def test_a_variant_answers_as_in_transformers(tmp_path, name, changes):
    assert_like_transformers(text.SAVERS[name](tmp_path, **changes))


def test_phi_takes_its_long_factors_for_a_long_context(tmp_path):
    folder = text.save_phi3(tmp_path, original_max_position_embeddings=32, tie_word_embeddings=True)
    assert_like_transformers(folder, max_model_len=300)
