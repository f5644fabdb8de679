"""A decoder's config.json, from its GGUF metadata."""

from collections.abc import Callable
from typing import Any, NamedTuple

from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.weights.gguf.header import Header

Config = dict[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"
OPTIONAL = {
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
SCALING = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_log_multiplier": "mscale_all_dim",
}
DELTA_NET = {
    "conv_kernel": "conv_kernel_dim",
    "state_size": "key_head_dim",
    "group_count": "num_key_heads",
    "time_step_rank": "num_value_heads",
}
DIVISORS = "rope_freqs.weight"  # Each rotary pair's frequency is divided by one of these.
STOPPED = 1e29  # A pair with a larger divisor does not turn.


class Decoder(NamedTuple):
    architecture: str  # The class that runs it without a tower, if any does.
    model_type: str
    adjust: Callable[[Config, Settings, Header], None] = lambda *_: None


def architecture_of(header: Header) -> str:
    name = header.section("general").get("architecture", "")
    if name == "clip":
        raise ModelError(f"{header.path} is an mmproj. Name the model's own file, which finds it")
    if name not in DECODERS:
        raise ModelError(
            f"{header.path}: the GGUF architecture {name!r} is not supported. "
            f"Foveal runs {', '.join(DECODERS)}"
        )
    return name


def text_config(header: Header) -> Config:
    decoder, own = DECODERS[name := architecture_of(header)], header.section(name)
    heads = own.size("attention.head_count")
    config: Config = {
        "architectures": [decoder.architecture],
        "model_type": decoder.model_type,
        "vocab_size": header.shape("token_embd.weight")[0],
        "hidden_size": own.size("embedding_length"),
        "intermediate_size": _by_layer(own, "feed_forward_length", 0)[0] or None,
        "num_hidden_layers": own.size("block_count") - own.get("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": _by_layer(own, "attention.head_count_kv", heads)[0],
        "head_dim": own.size("embedding_length") // heads,
        "max_position_embeddings": own.size("context_length"),
        "rms_norm_eps": own.positive("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "rope_parameters": _rope(own, header.section(f"{name}.rope.scaling")),
    } | {theirs: own.values[key] for key, theirs in OPTIONAL.items() if own.values.get(key)}
    if config["num_hidden_layers"] > len(header.tensors):
        raise ModelError(f"{own.origin}: block_count is more than the file has")
    if window := own.get("attention.sliding_window", 0):
        config |= {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 0}
    if isinstance(slides := own.values.get("attention.sliding_window_pattern"), list):
        config["layer_types"] = [SLIDING if each else FULL for each in slides]
    else:
        config["sliding_window_pattern"] = slides
    decoder.adjust(config, own, header)
    return config


def _by_layer(own: Settings, key: str, default: int) -> list[int]:
    """A key has one number, or one for each layer."""
    is_list = isinstance(own.values.get(key), list)
    return (own.sizes(key, []) or [default]) if is_list else [own.get(key, default)]


def _rope(own: Settings, scaling: Settings) -> Config:
    scaling.require("type", "none", "linear", "yarn")
    rope: Config = {"rope_theta": own.positive("rope.freq_base", 10_000)}
    if (kind := scaling.get("type", "none")) != "none":
        given = {theirs: scaling.values.get(key) for key, theirs in SCALING.items()}
        rope |= {"rope_type": kind} | {key: v for key, v in given.items() if v is not None}
        rope |= {"mscale": 1.0} if "mscale_all_dim" in rope else {}
    if sections := own.sizes("rope.dimension_sections", []):
        rope["mrope_section"] = sections[:3]
    return rope


def _llama(config: Config, own: Settings, header: Header) -> None:
    """Llama 3's scaling is stored as its result, which longrope's factors can express."""
    own.require("expert_count", 0)
    own.require("rope.dimension_count", config["head_dim"])
    if DIVISORS in header.tensors:
        factors = dict.fromkeys(
            ("short_factor", "long_factor"), header.tensors[DIVISORS].read().tolist()
        )
        config["rope_parameters"] |= {"rope_type": "longrope", "attention_factor": 1, **factors}
    if beta := own.get("attention.temperature_scale", 0.0):
        config |= {"architectures": ["Ministral3ForCausalLM"], "model_type": "ministral3"}
        config["rope_parameters"]["llama_4_scaling_beta"] = beta


def _qwen3_moe(config: Config, own: Settings, header: Header) -> None:
    layers = range(config["num_hidden_layers"])
    dense = [layer for layer in layers if f"blk.{layer}.ffn_down.weight" in header.tensors]
    config |= {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_5(config: Config, own: Settings, header: Header) -> None:
    config |= {f"linear_{theirs}": own.size(f"ssm.{key}") for key, theirs in DELTA_NET.items()}
    layers = range(config["num_hidden_layers"])
    config |= {
        "linear_value_head_dim": own.size("ssm.inner_size") // config["linear_num_value_heads"],
        "partial_rotary_factor": own.size("rope.dimension_count") / config["head_dim"],
        "layer_types": [
            "linear_attention" if f"blk.{layer}.ssm_a" in header.tensors else FULL
            for layer in layers
        ],
    }


def _gemma(config: Config, own: Settings, header: Header) -> None:
    """The scale of the queries is not stored. The 27B models alone go by their width."""
    is_27b = config["num_hidden_layers"] == {"gemma2": 46, "gemma3_text": 62}[config["model_type"]]
    by_width = config["hidden_size"] / config["num_attention_heads"]
    config["query_pre_attn_scalar"] = by_width if is_27b else config["head_dim"]
    if config["model_type"] == "gemma3_text":
        _rope_by_layer_type(config, own)


def _rope_by_layer_type(config: Config, own: Settings) -> None:
    local = {"rope_theta": own.positive("rope.freq_base_swa", 10_000)}
    config["rope_parameters"] = {FULL: config["rope_parameters"], SLIDING: local}


def _gemma4(config: Config, own: Settings, header: Header) -> None:
    types = config.get("layer_types", [])
    if {*types} != {FULL, SLIDING}:
        raise ModelError(f"{own.origin}: attention.sliding_window_pattern must list both kinds")
    kv = _by_layer(own, "attention.head_count_kv", 0) * len(types)
    inner, first_global = _by_layer(own, "feed_forward_length", 0), types.index(FULL)
    header.shape(DIVISORS)
    turns = header.tensors[DIVISORS].read() < STOPPED
    config["rope_parameters"] |= {
        "rope_type": "proportional",
        "partial_rotary_factor": float(turns.mean()),
    }
    _rope_by_layer_type(config, own)
    config |= {
        "head_dim": own.size("attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv[types.index(SLIDING)],
        "num_global_key_value_heads": kv[first_global],
        "attention_k_eq_v": f"blk.{first_global}.attn_v.weight" not in header.tensors,
        "num_kv_shared_layers": own.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": own.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": "num_experts" in config,
        "pad_token_id": header.section("tokenizer.ggml").get("padding_token_id", 0),
    }


def _glm(config: Config, own: Settings, header: Header) -> None:
    own.require("rope.dimension_count", config["head_dim"])


def _gpt_oss(config: Config, own: Settings, header: Header) -> None:
    if config["rope_parameters"].get("rope_type") == "yarn":
        config["rope_parameters"].setdefault("truncate", False)


DECODERS = {
    "gemma2": Decoder("Gemma2ForCausalLM", "gemma2", _gemma),
    "gemma3": Decoder("Gemma3ForCausalLM", "gemma3_text", _gemma),
    "gemma4": Decoder("Gemma4ForCausalLM", "gemma4_text", _gemma4),
    "glm4": Decoder("", "glm_ocr_text", _glm),
    "gpt-oss": Decoder("GptOssForCausalLM", "gpt_oss", _gpt_oss),
    "llama": Decoder("LlamaForCausalLM", "llama", _llama),
    "mistral3": Decoder("LlamaForCausalLM", "llama", _llama),
    "qwen2": Decoder("Qwen2ForCausalLM", "qwen2"),
    "qwen2vl": Decoder("Qwen2ForCausalLM", "qwen2"),
    "qwen3": Decoder("Qwen3ForCausalLM", "qwen3"),
    "qwen3moe": Decoder("Qwen3MoeForCausalLM", "qwen3_moe", _qwen3_moe),
    "qwen3vl": Decoder("Qwen3ForCausalLM", "qwen3"),
    "qwen3vlmoe": Decoder("Qwen3MoeForCausalLM", "qwen3_moe", _qwen3_moe),
    "qwen35": Decoder("Qwen3_5ForCausalLM", "qwen3_5_text", _qwen3_5),
    "qwen35moe": Decoder("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", _qwen3_5),
}
