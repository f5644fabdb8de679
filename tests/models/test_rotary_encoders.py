"""Encoders with rotary positions, against sentence-transformers."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from foveal import LLM, InputError, ModelError
from foveal.cli import main
from support import checkpoints, encoders

# The longest crosses the kernels' partitions of keys.
TEXTS = ["", "why?", "a dog barks at the cat, twice. é", *("the cat? " * n for n in (2, 3, 9, 40))]
TEXTS += ["".join(np.random.default_rng(0).choice([*"abcdefgh  "], 700))]
LONG = {"max_position_embeddings": 1024}
SAVERS = {
    "gemma": encoders.save_embedding_gemma,
    "nomic": encoders.save_nomic,
    "modernbert": encoders.save_modernbert,
    "modernbert-biased": partial(
        encoders.save_modernbert,
        head="ForMaskedLM",
        hidden_activation="silu",
        global_attn_every_n_layers=2,
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias"), True),
    ),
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


def test_a_causal_gemma_is_not_taken_for_embedding_gemma(saved):
    with pytest.raises(ModelError, match="needs use_bidirectional_attention"):
        LLM(saved("gemma"), hf_overrides={"use_bidirectional_attention": False})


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


def test_modernbert_s_first_configs_are_read(saved, tmp_path):
    older = {"layer_types": None, "rope_parameters": None, "global_attn_every_n_layers": 2}
    older |= {"global_rope_theta": 900, "local_rope_theta": 40}
    checkpoints.copy_with(folder := saved("modernbert-biased"), tmp_path, config=older)
    close(embed(LLM(tmp_path, dtype="float32")), reference(folder))


@pytest.mark.parametrize(
    ("method", "bias"), [pytest.param("cls", True, marks=pytest.mark.slow), ("mean", False)]
)
def test_a_modernbert_scores_pairs(tmp_path, method, bias):
    head = {"classifier_pooling": method, "classifier_bias": bias}
    folder = encoders.save_modernbert(tmp_path, "ForSequenceClassification", **LONG | head)
    documents = TEXTS[1:]
    theirs = CrossEncoder(str(folder), device="cpu").predict([("why?", d) for d in documents])
    outputs = LLM(folder, dtype="float32").score("why?", documents, use_tqdm=False)
    close([output.outputs.score for output in outputs], theirs)


@pytest.mark.real
def test_a_real_modernbert():
    name = "ibm-granite/granite-embedding-small-english-r2"
    exact = reference(name)
    close(embed(LLM(name, dtype="float32")), exact)
    usual = embed(LLM(name))
    assert np.linalg.norm(usual - exact) <= np.linalg.norm(reference(name, torch.bfloat16) - exact)
