"""Each config is set so that its family's features change the result in a short prompt."""

from functools import partial

import torch
from tokenizers import AddedToken

from support import random_models
from support.checkpoints import SIZES, TEXT_TEMPLATE, copy_with, save_llama
from support.families import gemma, qwen
from support.random_checkpoint import byte_level_tokenizer, save_tokenizer, sentencepiece_tokenizer

FACTORS = [1 + 0.4 * pair for pair in range(10)]
# Some families, and llama.cpp's converter for them, take a head's size from the width.
UNLISTED_HEADS = {key: size for key, size in SIZES.items() if key != "head_dim"} | {
    "hidden_size": 96
}
EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 35}
GRANITE = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "rms_norm_eps": 0.1,
    "rope_theta": 50_000,
}
# Granite 4's configs have these even where no layer uses them.
MAMBA = {"n_heads": 8, "d_head": 24, "n_groups": 1, "d_state": 16, "d_conv": 4, "expand": 2}
SCALINGS = {
    "linear": {"type": "linear", "factor": 3},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    "longrope": {
        "rope_type": "longrope",
        "factor": 4.0,
        "short_factor": FACTORS,
        "long_factor": [factor**2 for factor in FACTORS],
        "original_max_position_embeddings": 600,
    },
}


def save_qwen(folder, name, **config):
    tokenizer = byte_level_tokenizer(random_models.CHATML_TOKENS)
    save_tokenizer(folder, tokenizer, tokenizer_class="Qwen2Tokenizer", chat_template=TEXT_TEMPLATE)
    names = {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower()}
    return random_models.save_model(folder, names | SIZES | config, torch.bfloat16)


def save_mistral(folder, **changes):
    template = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
    tokenizer = sentencepiece_tokenizer(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
    names = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    save_tokenizer(folder, tokenizer, adds_bos=True, chat_template=template, **names)
    config = {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "sliding_window": 37,
    }
    return random_models.save_model(folder, config | SIZES | changes, torch.bfloat16)


def save_relative(folder, name, **config):
    tokenizer = byte_level_tokenizer(random_models.CHATML_TOKENS)
    kind = "PreTrainedTokenizerFast" if name == "SmolLM3" else "GPT2Tokenizer"
    save_tokenizer(folder, tokenizer, tokenizer_class=kind, chat_template=TEXT_TEMPLATE)
    names = {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower()}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "max_position_embeddings": 1024}
    return random_models.save_model(folder, names | ids | UNLISTED_HEADS | config, torch.bfloat16)


def save_phi3(folder, **changes):
    """Phi-3's tokenizer and window, and Phi-4-mini's heads, which turn in part."""
    template = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    turns = ["<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer = sentencepiece_tokenizer(["<unk>", "<s>", "</s>", "<|endoftext|>", *turns])
    tokenizer.add_special_tokens([AddedToken(t, rstrip=True, normalized=False) for t in turns])
    names = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "<|endoftext|>"}
    save_tokenizer(folder, tokenizer, chat_template=template + "<|assistant|>", **names)
    factors = {"short_factor": FACTORS[:6], "long_factor": FACTORS[4:]}
    config = UNLISTED_HEADS | {
        "architectures": ["Phi3ForCausalLM"],
        "model_type": "phi3",
        "eos_token_id": 3,
        "pad_token_id": 3,
        "sliding_window": 37,
        "partial_rotary_factor": 0.75,
        "max_position_embeddings": 131_072,
        "original_max_position_embeddings": 4096,
        "rope_scaling": {"type": "longrope", **factors},
    }
    return random_models.save_model(folder, config | changes, torch.bfloat16)


def save_gpt_oss(folder):
    """Its experts are scaled up, so that the clamps matter."""
    config = {
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "hidden_size": 96,
        "intermediate_size": 64,
        "sliding_window": 37,
        "rope_scaling": SCALINGS["yarn"] | {"truncate": False},
        "max_position_embeddings": 1024,
    }

    def enlarge(tensors):
        for name, values in tensors.items():
            values *= {"gate_up_proj": 3, "down_proj": 0.1, "sinks": 8}.get(name.split(".")[-1], 1)

    return copy_with(save_qwen(folder, "GptOss", model_type="gpt_oss", **config), folder, enlarge)


SAVERS = {
    **{f"llama-{name}": partial(save_llama, rope_scaling=rope) for name, rope in SCALINGS.items()},
    "mistral": save_mistral,
    "qwen2": partial(
        save_qwen, name="Qwen2", use_sliding_window=True, sliding_window=37, max_window_layers=1
    ),
    "qwen3": partial(save_qwen, name="Qwen3", sliding_window=5, tie_word_embeddings=True),
    "qwen3-moe": partial(save_qwen, name="Qwen3Moe", model_type="qwen3_moe", **qwen.EXPERTS),
    "gpt-oss": save_gpt_oss,
    "phi3": save_phi3,
    "mixtral": partial(
        save_mistral,
        **EXPERTS | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"},
        sliding_window=None,
        max_position_embeddings=32_768,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
    ),
    "smollm3": partial(
        save_relative, name="SmolLM3", no_rope_layers=[0, 1], rms_norm_eps=1e-6, rope_theta=5e6
    ),
    "granite-moe": partial(save_relative, name="GraniteMoe", **GRANITE | EXPERTS),
    "granite4": partial(
        save_relative,
        name="GraniteMoeHybrid",
        **GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0},
        shared_intermediate_size=SIZES["intermediate_size"],
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
        **{f"mamba_{key}": size for key, size in MAMBA.items()},
    ),
    "olmo3": partial(
        save_relative,
        name="Olmo3",
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=37,
        rms_norm_eps=1e-6,
        rope_theta=5e5,
        rope_scaling=SCALINGS["yarn"] | {"attention_factor": 1.2},
    ),
    "gemma3-text": partial(
        random_models.save_gemma2,
        **gemma.TEXT_3 | {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text"},
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
    ),
    "gemma2": partial(
        random_models.save_gemma2,
        **SIZES | {"num_hidden_layers": 3},
        query_pre_attn_scalar=45,
        sliding_window=37,
        attn_logit_softcapping=4.0,
        final_logit_softcapping=6.0,
    ),
}
