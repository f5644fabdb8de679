"""What a GGUF's keys mean, and what their absence does."""

import numpy as np
import pytest

from foveal import LLM, ModelError
from foveal.prompts.tokenizer import load_tokenizer
from support import checkpoints
from support.gguf_headers import CONTROL, NORMAL, assert_decoder_is_like, vocabulary, write_header
from support.gguf_llama import SIZES as LLAMA_SIZES
from support.gguf_llama import write_llama
from support.helpers import generate, greedy
from support.llama_cpp import rewrite

USER_DEFINED = 4
SIZES = checkpoints.SIZES | {"num_hidden_layers": 6, "max_position_embeddings": 131_072}
KEYS = {
    "block_count": 6,
    "context_length": 131_072,
    "embedding_length": 78,
    "feed_forward_length": 107,
    "attention.head_count": 6,
    "attention.head_count_kv": 2,
    "attention.key_length": 20,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e6,
}
GEMMA = {"query_pre_attn_scalar": 20, "sliding_window": 9}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# By architecture: the class, the model_type, and the keys and the config that it adds.
FAMILIES = {
    "llama": ("Llama", "llama", {}, {}),
    "qwen3": ("Qwen3", "qwen3", {}, {}),
    "qwen3moe": (
        *("Qwen3Moe", "qwen3_moe"),
        {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32},
        EXPERTS | {"norm_topk_prob": True},
    ),
    "gemma2": ("Gemma2", "gemma2", {"attention.sliding_window": 9}, GEMMA),
    "gemma3": ("Gemma3", "gemma3_text", {"attention.sliding_window": 9}, GEMMA),
    "phi3": (
        "Phi3",
        "phi3",
        {"rope.dimension_count": 20},
        {"rms_norm_eps": 1e-6, "pad_token_id": 0},
    ),
}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
YARN_KEYS = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 32_768,
}
OLLAMA = {
    "rope.freq_base": None,
    "rope.global.freq_base": 1e6,
    "rope.local.freq_base": 300.0,
    "final_logit_softcapping": 30.0,
}


def write(folder, architecture, keys=(), config=(), special=(), padding=0, **others):
    """Returns a file with these keys under its architecture, and the config that it is for."""
    name, model_type, own_keys, own_config = FAMILIES[architecture]
    like = {"architectures": [f"{name}ForCausalLM"], "model_type": model_type, "rope_theta": 1e6}
    like |= SIZES | own_config | dict(config)
    metadata = {f"{architecture}.{k}": v for k, v in (KEYS | own_keys | dict(keys)).items()}
    metadata |= vocabulary("llama", like["vocab_size"], dict(special), padding) | others
    metadata["general.architecture"] = architecture
    return write_header(folder / "model.gguf", metadata, like), like


@pytest.mark.parametrize(
    ("architecture", "keys", "config"),
    [
        ("gemma3", {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}, LINEAR),
        ("gemma3", OLLAMA, LINEAR | {"rope_local_base_freq": 300}),
        (
            "gemma3",
            OLLAMA | {"context_length": 32_768},
            {"rope_local_base_freq": 300, "max_position_embeddings": 32_768},
        ),
        ("gemma3", {"attention.sliding_window": None}, {"sliding_window_pattern": 1}),
        (
            "gemma2",
            {"attention.sliding_window_pattern": 3},
            {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2},
        ),
        ("llama", {"rope.freq_base": None}, {"rope_theta": 1e4}),
        ("llama", {"rope.scale_linear": 8.0}, LINEAR),
        ("llama", {"rope.scaling.factor": 8.0}, LINEAR),
        ("llama", {"rope.scaling.type": "none", "rope.scaling.factor": 8.0}, {}),
        *(
            (
                "qwen3",
                YARN_KEYS | {f"rope.scaling.{key}": value},
                {"rope_scaling": YARN | {own: value}},
            )
            for key, own, value in [
                ("attn_factor", "attn_factor", 0.875),
                ("yarn_attn_factor", "attn_factor", 0.875),
                ("yarn_attn_factor", "attention_factor", 1.25),
            ]
        ),
        ("qwen3moe", {"expert_gating_func": 1, "attention.causal": True}, {}),
        ("phi3", {"attention.sliding_window": 0}, {}),
        (
            "phi3",
            {"context_length": 4096},
            {"max_position_embeddings": 4096, "sliding_window": 2047},
        ),
    ],
)
def test_keys_give_the_decoder_that_they_were_written_for(tmp_path, architecture, keys, config):
    assert_decoder_is_like(*write(tmp_path, architecture, keys, config))


@pytest.mark.parametrize(
    ("architecture", "keys", "cause"),
    [
        ("gemma3", {"rope.freq_base": None}, "gemma3: rope.freq_base is missing"),
        ("qwen3", {"rope.freq_base": None}, "rope.freq_base is missing"),
        ("qwen3moe", {"expert_used_count": None}, "expert_used_count is missing"),
        ("qwen3", {"rope.scaling.type": "yarn"}, "rope.scaling.factor is missing"),
        ("qwen3", {"rope.novel_base": 5.0}, "rope.novel_base=5.0 is not supported"),
        ("qwen3", {"rope.dimension_count": 10}, "rope.dimension_count=10 is not"),
        ("qwen3", {"attention.causal": False}, "attention.causal=False is not"),
        ("qwen3", YARN_KEYS | {"rope.scaling.yarn_ext_factor": 0.5}, "extrapolation_factor=0.5"),
        ("qwen3moe", {"expert_gating_func": 2}, "expert_gating_func=2 is not"),
        ("gemma2", {"rope.freq_base_swa": 300.0}, "rope.freq_base_swa=300.0 is not"),
        ("llama", {"logit_scale": 8.0}, "logit_scale=8.0 is not"),
        ("llama", {"rope.scaling.attn_factor": 1.5}, "attn_factor=1.5 is not"),
        ("qwen3", {"rope.mrope_interleaved": True, "norm_top_k_prob": False}, "norm=False is not"),
        ("qwen3", {"attention.head_count": 10**8}, "head_count must be at most 4,096"),
        ("qwen3", {"attention.key_length": 10**8}, "key_length must be at most 4,096"),
    ],
)
def test_a_key_that_is_absent_or_unknown_is_named(tmp_path, architecture, keys, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(write(tmp_path, architecture, keys)[0])


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("prism.hadamard.version", 1, "prism.hadamard: version=1 is not"),
        ("tokenizer.ggml.normalizer.lowercase", True, "lowercase=True is not.*`tokenizer`"),
        ("tokenizer.ggml.novel_step", True, "novel_step=True is not"),
        ("tokenizer.ggml.scores", None, "scores is missing"),
        ("tokenizer.ggml.token_type", None, "token_type must have a number for each"),
    ],
)
def test_so_is_one_outside_the_architecture_s_own(tmp_path, key, value, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(write(tmp_path, "llama", **{key: value})[0])


def test_gemma_s_vocabulary_may_be_padded_and_has_no_space_before_a_text(tmp_path):
    tokenizer = load_tokenizer(write(tmp_path, "gemma3", padding=63)[0])
    assert len(tokenizer) == checkpoints.VOCABULARY - 63
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("ab", False)) == ["ab"]


def test_an_end_token_ends_an_answer_whatever_its_type(tmp_path):
    special = {1: ("<eos>", NORMAL), 2: ("<｜end▁of▁sentence｜>", CONTROL), 3: ("<end>", CONTROL)}
    listed = {"tokenizer.ggml.eos_token_ids": [3]}
    llm = LLM(write(tmp_path, "gemma3", special=special, **listed)[0])
    for id_ in special:
        [choice] = generate(llm, "ab", greedy(ignore_eos=False, logit_bias={id_: 100})).outputs
        assert (choice.text, choice.finish_reason) == ("", "stop")


def test_gemma_4_s_tokens_are_its_original_s(tmp_path):
    special = {2: ("<bos>", CONTROL), 3: ("<|tool_call>", USER_DEFINED), 4: ("<b>", USER_DEFINED)}
    keys = vocabulary("gemma4", checkpoints.VOCABULARY, special)
    keys |= {"tokenizer.ggml.bos_token_id": 2, "tokenizer.ggml.add_bos_token": False}
    tokenizer = load_tokenizer(write(tmp_path, "gemma3", **keys)[0])
    assert tokenizer.encode("<|tool_call><b>") == [2, 3, 4]
    assert tokenizer.all_special_ids == [2, 3]


def test_a_declared_normalizer_composes_accents(tmp_path):
    tokenizer = load_tokenizer(
        write(tmp_path, "llama", **{"tokenizer.ggml.normalizer.nfc": True})[0]
    )
    assert tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")


def test_suppressed_tokens_are_not_drawn_by_default(tmp_path):
    """Every weight is zero, so all other tokens are equally likely."""
    path, _ = write(tmp_path, "llama", **{"tokenizer.ggml.suppress_tokens": [*range(390)]})
    [output] = LLM(path).generate("ab", use_tqdm=False)
    assert min(output.outputs[0].token_ids) >= 390


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    source = checkpoints.save_llama(tmp_path_factory.mktemp("source"), **LLAMA_SIZES)
    decoded = write_llama(source, path := tmp_path_factory.mktemp("gguf") / "tiny.gguf")
    return path, checkpoints.copy_with(source, source, lambda tensors: tensors.update(decoded))


def test_a_declared_pooling_is_heeded(twins, tmp_path):
    def declaring(kind):
        return rewrite(twins[0], tmp_path / f"{kind}.gguf", metadata={"llama.pooling_type": kind})

    ours, theirs = (
        llm.embed("The cat", use_tqdm=False)[0].outputs.embedding
        for llm in (
            LLM(declaring(3), dtype="float32"),
            LLM(twins[1], dtype="float32", runner="pooling"),
        )
    )
    np.testing.assert_allclose(ours, theirs, 0, 1e-5)
    for kind, cause in {1: "not by mean", 2: "not by cls", 4: "a reranker", 5: "type=5"}.items():
        with pytest.raises(ModelError, match=cause):
            LLM(declaring(kind), runner="pooling")
    assert generate(LLM(declaring(0)), "cat").finished
    assert generate(LLM(declaring(3), runner="generate"), "cat").finished
