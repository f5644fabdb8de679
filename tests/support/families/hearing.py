"""The chat models that hear."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from support import random_gemma, random_qwen
from support.checkpoints import SIZES
from support.families import gemma
from support.families.reference import TransformersReference
from support.random_checkpoint import write_json

QWEN_TOWER = {
    "d_model": 42,
    "encoder_layers": 2,
    "encoder_attention_heads": 3,
    "encoder_ffn_dim": 75,
    "downsample_hidden_size": 7,
    "num_mel_bins": 22,
    "n_window_infer": 200,
}
GEMMA_TOWER = {
    "hidden_size": 42,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "output_proj_dims": 35,
    "subsampling_conv_channels": [20, 7],
    "attention_logit_cap": 3.0,
}
# From transformers' names to those of Qwen's own checkpoints, applied in order.
THINKER_NAMES = {
    r"^model\.multi_modal_projector\.linear_": "model.audio_tower.proj",
    r"^model\.language_model": "model.model",
    r"^(model\.)?": "thinker.",
}


def save_gemma4(folder):
    layers = {"num_hidden_layers": 2, "layer_types": [gemma.LOCAL, gemma.GLOBAL]}
    text = gemma.TEXT_4 | layers | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 44}
    random_gemma.save_gemma4(folder, text, gemma.TOWER_4, GEMMA_TOWER, tokens=70)
    return _with_last_line_break(folder)


def save_gemma4_unified(folder):
    return _with_last_line_break(gemma.save_4_unified(folder))


def _with_last_line_break(folder):
    # Jinja drops a file's last line break, and the published template ends its prompt with one.
    (path := folder / "chat_template.jinja").write_text(path.read_text() + "\n")
    return folder


def save_qwen3_asr_hf(folder):
    return random_qwen.save_qwen3_asr(folder, SIZES, QWEN_TOWER)


def save_qwen3_asr(folder):
    """Qwen/Qwen3-ASR-0.6B, whose layout transformers cannot load. Its `hf` folder is a twin."""
    (twin := folder / "hf").mkdir()
    save_qwen3_asr_hf(twin)
    config = json.loads((twin / "config.json").read_text())
    text, audio = config["text_config"], config["audio_config"]
    pairs = text["head_dim"] // 2
    rope = {"interleaved": True, "mrope_interleaved": True, "mrope_section": [pairs - 4, 2, 2]}
    text["rope_theta"] = text.pop("rope_parameters")["rope_theta"]
    text["rope_scaling"] = rope | {"rope_type": "default", "type": "default"}
    audio |= {"model_type": "qwen3_asr_audio_encoder", "max_source_positions": 1500}
    outer = {key: config.pop(key) for key in ("architectures", "model_type")}
    del config["tie_word_embeddings"]
    write_json(folder / "config.json", outer | {"thinker_config": config})

    tensors = load_file(twin / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].clone()
    for pattern, new in THINKER_NAMES.items():
        tensors = {re.sub(pattern, new, name): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors")

    tokenizer = json.loads((twin / "tokenizer.json").read_text())
    write_json(folder / "vocab.json", tokenizer["model"]["vocab"])
    merges = ["#version: 0.2", *map(" ".join, tokenizer["model"]["merges"])]
    (folder / "merges.txt").write_text("\n".join(merges), "utf-8")
    added = {"added_tokens_decoder": {t.pop("id"): t for t in tokenizer["added_tokens"]}}
    settings = json.loads((twin / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", settings | added)
    template = (twin / "chat_template.jinja").read_text()
    write_json(folder / "chat_template.json", {"chat_template": template})
    extractor = {"feature_extractor_type": "WhisperFeatureExtractor", "n_fft": 400, "dither": 0.0}
    write_json(
        folder / "preprocessor_config.json", extractor | {"feature_size": audio["num_mel_bins"]}
    )
    shutil.copy(twin / "generation_config.json", folder)
    return folder


class Reference(TransformersReference):
    hears = True

    def __init__(self, folder):
        super().__init__(folder / "hf" if (folder / "hf").is_dir() else folder)

    def logprobs(self, inputs, answer, dtype=torch.float32):
        features = {"input_features": inputs.tensors["input_features"].to(dtype)}
        tensors = {k: v for k, v in inputs.tensors.items() if k != "num_audio_tokens"}
        return super().logprobs(inputs._replace(tensors=tensors | features), answer, dtype)
