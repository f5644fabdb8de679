"""Encoders with rotary positions, against sentence-transformers."""

from functools import cache

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

from foveal import LLM, InputError, ModelError
from foveal.cli import main
from support import encoders

# The longest crosses the kernels' partitions of keys.
TEXTS = ["", "why?", "a dog barks at the cat, twice. é", *("the cat? " * n for n in (2, 3, 9, 40))]
TEXTS += ["".join(np.random.default_rng(0).choice([*"abcdefgh  "], 700))]
LONG = {"max_position_embeddings": 1024}
SAVERS = {
    "nomic": encoders.save_nomic,
}
every_family = pytest.mark.parametrize("name", SAVERS)


def embed(llm, texts=TEXTS):
    return np.array([out.outputs.embedding for out in llm.embed(texts, use_tqdm=False)])


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@cache
def reference(folder, dtype=torch.float32):
    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": dtype})
    return model.encode(TEXTS, batch_size=1, convert_to_tensor=True).float().numpy()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: SAVERS[name](tmp_path_factory.mktemp(name), **LONG))


@every_family
def test_the_vectors_are_the_reference_s(saved, name):
    exact = reference(folder := saved(name))
    close(embed(LLM(folder, dtype="float32")), exact)


@pytest.mark.slow
@every_family
def test_the_default_is_closer_than_bfloat16_and_the_same_in_any_batch(saved, name):
    exact, usual = reference(folder := saved(name)), embed(llm := LLM(folder))
    assert np.linalg.norm(usual - exact) <= np.linalg.norm(
        reference(folder, torch.bfloat16) - exact
    )
    assert np.array_equal(np.concatenate([embed(llm, text) for text in TEXTS]), usual)


@pytest.mark.slow
@every_family
def test_the_features_below_the_models_apply(saved, name, tmp_path):
    folder = saved(name)
    close(embed(LLM(folder, dtype="float32", backend="torch")), reference(folder))
    close(embed(LLM(folder, dtype="float32", tensor_parallel_size=2)), reference(folder))
    assert main(["quantize", str(folder), str(tmp_path), "-q", "w8a16"]) == 0
    assert np.array_equal(embed(LLM(tmp_path)), embed(LLM(folder, quantization="w8a16")))


def test_nomic_s_own_config_is_read(saved, tmp_path):
    def loaded(changes, **options):
        return LLM(encoders.with_nomic_s_keys(saved("nomic"), tmp_path, **changes), **options)

    close(embed(loaded({}, dtype="float32", max_model_len=2049)), reference(saved("nomic")))
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 700}
    for scaled in ({"rotary_scaling_factor": 2}, {"rope_parameters": dynamic}):
        with pytest.raises(InputError, match="context is 2048"):
            loaded(scaled, max_model_len=2049)
    for key, value in {"moe_every_n_layers": 2, "rotary_emb_interleaved": True}.items():
        with pytest.raises(ModelError, match=key):
            loaded({key: value})
