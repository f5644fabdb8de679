"""Random checkpoints of Gemma 3 and Gemma 4. The defaults are their real sizes."""

import torch

from .random_checkpoint import save_tokenizer, sentencepiece_tokenizer, write_json
from .random_models import save_model

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}OPEN{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ {'text': part.text, 'video': 'VIDEO', 'audio': 'AUDIO'}.get(part.type, 'IMAGE') }}"
    "{% endfor %}{% endif %}CLOSE\n{% endfor %}OPENmodel\n"
)
GEMMA4_E2B = {
    "vocab_size": 262_144,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size": 1536,
    "hidden_size_per_layer_input": 256,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
GEMMA4_E2B_TOWER = {
    "use_clipped_linears": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}


def save_gemma3(folder, text=None, vision=None, tokens=256):
    """google/gemma-3-4b-it"""
    names = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    turns = {"OPEN": "<start_of_turn>", "CLOSE": "<end_of_turn>"}
    ids = _save_tokenizer(folder, names, turns | {"IMAGE": names["boi"]})
    text = {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10_240,
        "num_hidden_layers": 34,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window": 1024,
    } | (text or {})
    vision = {
        "model_type": "siglip_vision_model",
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    } | (vision or {})
    size = dict.fromkeys(("height", "width"), vision["image_size"])
    preprocessor = {"image_processor_type": "Gemma3ImageProcessor", "size": size, "resample": 2}
    write_json(folder / "preprocessor_config.json", preprocessor)
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": tokens}
    write_json(folder / "processor_config.json", processor)
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        **{f"{name}_token_index": id_ for name, id_ in ids.items()},
        "mm_tokens_per_image": tokens,
        "text_config": text,
        "vision_config": vision,
    }
    return save_model(folder, config, torch.bfloat16)


def save_gemma4(folder, text=None, vision=None, audio=None, tokens=280):
    """google/gemma-4-E2B-it, whose audio tower is there only if it is asked for."""
    extractor = audio is not None and {
        "feature_size": audio.get("subsampling_conv_channels", [128])[0]
    }
    text, vision = GEMMA4_E2B | (text or {}), GEMMA4_E2B_TOWER | (vision or {})
    return _save_fourth(folder, "Gemma4", "gemma4", text, vision, audio, extractor, tokens)


def save_gemma4_unified(folder, text, vision, audio, tokens=280):
    """google/gemma-4-12B-it"""
    extractor = dict.fromkeys(("feature_size", "audio_samples_per_token"), audio["audio_embed_dim"])
    names = "Gemma4Unified", "gemma4_unified"
    return _save_fourth(folder, *names, text, vision, audio, extractor, tokens)


def _save_fourth(folder, family, model_type, text, vision, audio, extractor, tokens):
    names = {"boi": "<|image>", "eoi": "<image|>", "boa": "<|audio>", "eoa": "<audio|>"}
    kinds = "image", "video", "audio"
    names |= {kind: f"<|{kind}|>" for kind in kinds}
    turns = {"OPEN": "<|turn>", "CLOSE": "<turn|>"}
    ids = _save_tokenizer(folder, names, turns | {kind.upper(): names[kind] for kind in kinds})
    sizes = {"patch_size": vision.get("patch_size", 16), "pooling_kernel_size": 3}
    processor = {
        "processor_class": f"{family}Processor",
        "image_processor": sizes
        | {"image_processor_type": f"{family}ImageProcessor", "max_soft_tokens": tokens},
        "video_processor": sizes
        | {
            "video_processor_type": f"{family}VideoProcessor",
            "max_soft_tokens": 70,
            "num_frames": 32,
        },
    }
    if extractor:
        kind = {"feature_extractor_type": f"{family}AudioFeatureExtractor"}
        processor["feature_extractor"] = kind | extractor
    write_json(folder / "processor_config.json", processor)
    config = {
        "architectures": [f"{family}ForConditionalGeneration"],
        "model_type": model_type,
        **{f"{name}_token_id": id_ for name, id_ in ids.items()},
        "text_config": {"model_type": f"{model_type}_text"} | text,
        "vision_config": vision | {"model_type": f"{model_type}_vision"},
        "audio_config": audio,
        "tie_word_embeddings": True,
    }
    return save_model(folder, config, torch.bfloat16)


def _save_tokenizer(folder, names, markers):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", markers["OPEN"], markers["CLOSE"]]
    tokenizer, template = sentencepiece_tokenizer([*special, *names.values()], False), TEMPLATE
    for marker, token in markers.items():
        template = template.replace(marker, token)
    (folder / "chat_template.jinja").write_text(template)
    named = {f"{name}_token": token for name, token in names.items()}
    usual = {"tokenizer_class": "GemmaTokenizer", "bos_token": "<bos>", "eos_token": "<eos>"}
    save_tokenizer(folder, tokenizer, adds_bos=True, extra_special_tokens=named, **usual)
    return {name: tokenizer.token_to_id(token) for name, token in names.items()}
