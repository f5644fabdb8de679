"""The config and the tensors of an encoder or a reranker, as its original has them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.weights.gguf.header import Header
from foveal.weights.gguf.text_config import (
    BASE,
    FULL,
    LOCAL_BASE,
    PATTERN,
    SLIDING,
    WINDOW,
    Config,
    text_config,
)
from foveal.weights.gguf.text_tensors import BLOCK, renamed, text_tensors
from foveal.weights.gguf.views import computed, loadable
from foveal.weights.quant.layers import Stored

POOLING = (None, "mean", "cls", "lasttoken")  # By `pooling_type`, in sentence-transformers' names.
RANK = 4  # The `pooling_type` of a reranker.
LABELS, SCORE = "classifier.output_labels", "cls.output.weight"
EPSILON, RMS_EPSILON = "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"
DENSE = ("dense_2", "dense_3")  # EmbeddingGemma's Dense modules.
SIZES = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "context_length": "max_position_embeddings",
}
NOMIC_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "emb_ln",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "ffn_up": "mlp.fc11",
    "ffn_gate": "mlp.fc12",
    "ffn_down": "mlp.fc2",
    "layer_output_norm": "norm2",
}
MODERNBERT_NAMES = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
    "output_norm": "final_norm",
    "cls": "head.dense",
    "cls.norm": "head.norm",
    "cls.output": "classifier",
}


class PooledModel(NamedTuple):
    config: Callable[[Header], Config]
    tensors: Callable[[Header, Config], dict[str, Stored]]


def find_pooled(header: Header, architecture: str) -> PooledModel | None:
    """Returns None for a plain decoder, though that too may embed."""
    own = header.section(architecture)
    is_ranking = own.get("pooling_type", 0) == RANK
    if is_ranking and architecture == "qwen3":
        return PooledModel(_qwen3_config, _qwen3_tensors)
    if is_ranking and not (architecture == "modern-bert" and SCORE in header.tensors):
        raise ModelError(f"{own.origin}: a reranker of this kind is not supported")
    return ENCODERS.get(architecture)


def read_method(own: Settings, key: str = "pooling_type") -> str | None:
    own.require(key, *range(len(POOLING)), RANK)
    return None if (kind := own.get(key, 0)) == RANK else POOLING[kind]


def _bert_config(header: Header, own: Settings, *keys: str) -> Config:
    """As for a decoder, a key that is not known is refused."""
    config: Config = {theirs: own.size(key) for key, theirs in SIZES.items()}
    heads = config["num_attention_heads"]
    size_keys = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    plain = dict.fromkeys(size_keys, config["hidden_size"] // heads)
    plain |= {"attention.causal": False, "attention.head_count_kv": heads}
    for key, value in plain.items():
        own.require(key, value)
    own.require("rope.scaling.type", "none")
    common = (BASE, EPSILON, "pooling_type", "vocab_size", "rope.scaling.type", LABELS)
    own.require_only([*SIZES, *plain, *common, *keys])
    return config | {"vocab_size": header.shape("token_embd.weight")[0]}


def _bert_tensors(
    names: Mapping[str, str], layers: str, header: Header, config: Config
) -> dict[str, Stored]:
    tensors = {}
    for name, tensor in header.tensors.items():
        block = BLOCK.fullmatch(name)
        own = f"{layers}.{block[1]}.{renamed(block[2], names)}" if block else renamed(name, names)
        is_flat = name == SCORE and len(tensor.shape) == 1  # A lone row may be stored as a vector.
        tensors[own] = loadable(tensor.reshaped(1, *tensor.shape) if is_flat else tensor)
    return tensors


def _nomic_config(header: Header) -> Config:
    own = header.section("nomic-bert")
    return _bert_config(header, own) | {
        "architectures": ["NomicBertModel"],
        "model_type": "nomic_bert",
        "type_vocab_size": header.shape("token_types.weight")[0],
        "layer_norm_eps": own.positive(EPSILON),
        "rope_theta": own.positive(BASE),
    }


def _modernbert_config(header: Header) -> Config:
    """The defaults are llama.cpp's, for files from before it stored those keys."""
    own, has = header.section("modern-bert"), header.tensors.__contains__
    head = ("classifier.pooling_type", "classifier.activation")
    keys = (LOCAL_BASE, WINDOW, PATTERN, RMS_EPSILON, "hidden_activation", *head)
    config = _bert_config(header, own, *keys)
    if isinstance(slides := own.values.get(PATTERN), list):
        config["layer_types"] = [SLIDING if each else FULL for each in slides]
    else:
        config["global_attn_every_n_layers"] = own.size(PATTERN, 3)
    kind = "ForSequenceClassification" if has(SCORE) else "Model"
    return config | {
        "architectures": [f"ModernBert{kind}"],
        "model_type": "modernbert",
        "norm_eps": own.positive(RMS_EPSILON if RMS_EPSILON in own.values else EPSILON),
        "local_attention": own.size(WINDOW),
        "global_rope_theta": own.positive(BASE),
        "local_rope_theta": own.positive(LOCAL_BASE, 10_000),
        "hidden_activation": own.get("hidden_activation", "gelu"),
        "attention_bias": has("blk.0.attn_output.bias"),
        "mlp_bias": has("blk.0.ffn_down.bias"),
        "norm_bias": has("output_norm.bias"),
        "num_labels": 1,  # The shape of the classifier will tell if there are more.
        "classifier_bias": has("cls.bias"),
        "classifier_pooling": read_method(own, head[0]) or "mean",
        "classifier_activation": own.get(head[1], "gelu"),
    }


def _decoder_config(header: Header, stored: str, decoder: str, *own_keys: str) -> Config:
    """That of a decoder with the same layers, whose file would lack `own_keys`."""
    values = header.section(stored).values
    metadata = {f"{decoder}.{key}": value for key, value in values.items() if key not in own_keys}
    return text_config(replace(header, metadata=metadata | {"general.architecture": decoder}))


def _gemma_config(header: Header) -> Config:
    own = header.section("gemma-embedding")
    own.require("attention.causal", False)
    own.require_present(WINDOW)
    sizes = (f"{name}_feat_{side}" for name in DENSE for side in ("in", "out"))
    config = _decoder_config(header, "gemma-embedding", "gemma3", "attention.causal", *sizes)
    return config | {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True}


def _gemma_tensors(header: Header, config: Config) -> dict[str, Stored]:
    dense = {name: f"{name}.linear" for name in DENSE}
    tensors = text_tensors(header.tensors, "gemma3", config, "model")
    return {renamed(name, dense): tensor for name, tensor in tensors.items()}


def _qwen3_config(header: Header) -> Config:
    if header.shape(SCORE)[0] != 2:
        raise ModelError(f"{header.path}: {SCORE} must have a row for yes, and one for no")
    config = _decoder_config(header, "qwen3", "qwen3", LABELS)
    return config | {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1}


def _qwen3_tensors(header: Header, config: Config) -> dict[str, Stored]:
    rest = dict(header.tensors)
    rows = rest.pop(SCORE)
    score = computed(lambda both: both[0] - both[1], rows, shape=(1, *rows.shape[1:]))
    return text_tensors(rest, "qwen3", config, "model") | {"score.weight": score}


ENCODERS = {
    "gemma-embedding": PooledModel(_gemma_config, _gemma_tensors),
    "modern-bert": PooledModel(
        _modernbert_config, partial(_bert_tensors, MODERNBERT_NAMES, "layers")
    ),
    "nomic-bert": PooledModel(_nomic_config, partial(_bert_tensors, NOMIC_NAMES, "encoder.layers")),
}
