"""Random checkpoints of four published models. The defaults are their real sizes.

Each config is as sparse as the hub's. The tests write the same folders at small sizes.
"""

from pathlib import Path
from typing import Any

import torch

from .random_checkpoint import (
    byte_level_tokenizer,
    hub_shapes,
    save_tokenizer,
    save_weights,
    sentencepiece_tokenizer,
    write_json,
)

CLIP_COLOURS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# The templates have the published ones' habits, in our own words.
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n"
    "{{ m.content | trim }}<end_of_turn>\n{% endfor %}<start_of_turn>model\n"
)
LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: "
    "{% for part in m.content if part.type == 'image' %}<image>\n{% endfor %}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    "{% endfor %}ASSISTANT:"
)
QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
# Like the published one, it takes only strings from the system and the assistant.
PIXTRAL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role != 'user' %}{{ m.content + eos_token }}"
    "{% elif m.content is string %}[INST]{{ m.content }}[/INST]"
    "{% else %}[INST]{% for part in m.content %}{{ part.text if part.type == 'text' else '[IMG]' }}"
    "{% endfor %}[/INST]{% endif %}{% endfor %}"
)
CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN_TOKENS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}


def save_gemma2(folder: Path, **changes: Any) -> Path:
    """google/gemma-2-2b-it"""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"]
    save_tokenizer(
        folder,
        sentencepiece_tokenizer(special, marks_start=False),
        adds_bos=True,
        tokenizer_class="GemmaTokenizer",
        bos_token="<bos>",
        eos_token="<eos>",
        chat_template=GEMMA_TEMPLATE,
    )
    config = {
        "architectures": ["Gemma2ForCausalLM"],
        "model_type": "gemma2",
        "vocab_size": 256_000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 8192,
    }
    return save_model(folder, config | changes, torch.bfloat16)


def save_llava(folder: Path, text: Any = None, vision: Any = None, **changes: Any) -> Path:
    """llava-hf/llava-1.5-7b-hf"""
    tokenizer = sentencepiece_tokenizer(["<unk>", "<s>", "</s>"])
    tokenizer.add_special_tokens(["<image>", "<pad>"])
    names = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "LlamaTokenizer"}
    save_tokenizer(folder, tokenizer, adds_bos=True, legacy=False, **names)
    write_json(folder / "chat_template.json", {"chat_template": LLAVA_TEMPLATE})
    text = {
        "model_type": "llama",
        "vocab_size": 32_064,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    } | (text or {})
    vision = {
        "model_type": "clip_vision_model",
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 336,
        "patch_size": 14,
    } | (vision or {})
    config = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "image_token_index": tokenizer.token_to_id("<image>"),
        "text_config": text,
        "vision_config": vision,
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "default",
    } | changes
    side = vision["image_size"]
    preprocessor = {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": side},
        "crop_size": {"height": side, "width": side},
    }
    processor = {
        "processor_class": "LlavaProcessor",
        "patch_size": vision["patch_size"],
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": config["vision_feature_select_strategy"],
    }
    write_json(folder / "preprocessor_config.json", preprocessor | CLIP_COLOURS)
    write_json(folder / "processor_config.json", processor)
    return save_model(folder, config, torch.float16)


def save_pixtral(folder: Path, text: Any = None, vision: Any = None) -> Path:
    """mistral-community/pixtral-12b"""
    unused = [f"[{id_}]" for id_ in range(5, 10)]
    controls = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", *unused, "[IMG]", "<pad>"]
    tokenizer = byte_level_tokenizer([*controls, "[IMG_BREAK]", "[IMG_END]"])
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    save_tokenizer(folder, tokenizer, True, tokenizer_class="PreTrainedTokenizerFast", **names)
    write_json(folder / "chat_template.json", {"chat_template": PIXTRAL_TEMPLATE})
    text = {
        "model_type": "mistral",
        "vocab_size": 131_072,
        "hidden_size": 5120,
        "num_hidden_layers": 40,
        "head_dim": 128,
        "max_position_embeddings": 1_024_000,
        "rope_theta": 1e9,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    } | (text or {})
    vision = {
        "model_type": "pixtral",
        "hidden_act": "silu",
        "image_size": 1024,
        "patch_size": 16,
    } | (vision or {})
    patch = vision["patch_size"]
    preprocessor = {
        "image_processor_type": "PixtralImageProcessor",
        "patch_size": {"height": patch, "width": patch},
        "size": {"longest_edge": vision["image_size"]},
    }
    write_json(folder / "preprocessor_config.json", preprocessor)
    write_json(
        folder / "processor_config.json",
        {"processor_class": "PixtralProcessor", "patch_size": patch},
    )
    config = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "image_seq_length": 1,
        "image_token_index": tokenizer.token_to_id("[IMG]"),
        "text_config": text,
        "vision_config": vision,
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
    }
    return save_model(folder, config, torch.bfloat16)


def save_qwen2_5_vl(
    folder: Path, vision: Any = None, max_pixels: int = 12_845_056, **changes: Any
) -> Path:
    """Qwen/Qwen2.5-VL-3B-Instruct"""
    tokenizer = byte_level_tokenizer([*CHATML_TOKENS, *QWEN_TOKENS.values()])
    save_tokenizer(folder, tokenizer, tokenizer_class="Qwen2Tokenizer", eos_token="<|im_end|>")
    write_json(folder / "chat_template.json", {"chat_template": QWEN_TEMPLATE})
    config = {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        **{f"{name}_token_id": tokenizer.token_to_id(token) for name, token in QWEN_TOKENS.items()},
        "bos_token_id": 0,
        "eos_token_id": 2,
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 11_008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128_000,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "sliding_window": 32_768,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
    } | changes
    config["vision_config"] = {
        "depth": 32,
        "hidden_size": 1280,
        "intermediate_size": 3420,
        "num_heads": 16,
        "in_chans": 3,
        "out_hidden_size": config["hidden_size"],
        "fullatt_block_indexes": [7, 15, 23, 31],
        "tokens_per_second": 2,
    } | (vision or {})
    preprocessor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": config["architectures"][0].replace(
            "ForConditionalGeneration", "Processor"
        ),
        "min_pixels": 3136,
        "max_pixels": max_pixels,
    }
    write_json(folder / "preprocessor_config.json", preprocessor | CLIP_COLOURS)
    return save_model(folder, config, torch.bfloat16)


def save_model(folder: Path, config: dict[str, Any], dtype: torch.dtype) -> Path:
    write_json(folder / "config.json", config)
    save_weights(folder, hub_shapes(folder), dtype)
    return folder
