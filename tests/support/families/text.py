"""Each config is set so that its family's features change the result in a short prompt."""

from functools import partial

import torch

from support import random_models
from support.checkpoints import SIZES, TEXT_TEMPLATE, save_llama
from support.random_checkpoint import byte_level_tokenizer, save_tokenizer, sentencepiece_tokenizer

FACTORS = [1 + 0.4 * pair for pair in range(10)]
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


def save_mistral(folder):
    template = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
    tokenizer = sentencepiece_tokenizer(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
    names = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    save_tokenizer(folder, tokenizer, adds_bos=True, chat_template=template, **names)
    config = {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "sliding_window": 37,
    }
    return random_models.save_model(folder, config | SIZES, torch.bfloat16)


SAVERS = {
    **{f"llama-{name}": partial(save_llama, rope_scaling=rope) for name, rope in SCALINGS.items()},
    "mistral": save_mistral,
    "qwen2": partial(
        save_qwen, name="Qwen2", use_sliding_window=True, sliding_window=37, max_window_layers=1
    ),
    "qwen3": partial(save_qwen, name="Qwen3", sliding_window=5, tie_word_embeddings=True),
    "gemma2": partial(
        random_models.save_gemma2,
        **SIZES | {"num_hidden_layers": 3},
        query_pre_attn_scalar=45,
        sliding_window=37,
        attn_logit_softcapping=4.0,
        final_logit_softcapping=6.0,
    ),
}
