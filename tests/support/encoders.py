"""Small seeded models that embed or score, as sentence-transformers saves them."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

from support.random_checkpoint import sentencepiece_tokenizer, write_json

LETTERS = "abcdefghijklmnopqrstuvwxyz.,?"
SIZES = {
    "hidden_size": 60,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 130,
    "initializer_range": 0.15,
}
POOLING_SWITCHES = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens"}


def _save_seeded(folder, kind, config):
    torch.manual_seed(0)
    model = kind(kind.config_class(**config))
    for values in model.parameters():  # Biases start as zeros, and norms as ones.
        values.data += 0.1 * torch.randn_like(values) * (values.ndim == 1)
    model.save_pretrained(folder)
    return model


def save_encoder(folder, architecture="BertModel", **changes):
    if "Bert" in architecture:
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", *LETTERS]
        pieces += [f"##{letter}" for letter in LETTERS]
        tokenizer = transformers.BertTokenizer({piece: i for i, piece in enumerate(pieces)})
    else:
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁the", "▁cat", *LETTERS, "<mask>"]
        tokenizer = transformers.XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])
        changes = {"type_vocab_size": 1} | changes
    kind = getattr(transformers, architecture)
    model = _save_seeded(
        folder, kind, {"vocab_size": len(pieces), "num_labels": 1} | SIZES | changes
    )
    tokenizer.model_max_length = model.config.max_position_embeddings - 2
    tokenizer.save_pretrained(folder)
    return folder


def save_nomic(folder, **changes):
    """transformers saves the tensors under the names that Nomic's uploads have."""
    rope = {"rope_type": "default", "rope_theta": 700.0}
    save_encoder(folder, "NomicBertModel", rope_parameters=rope, layer_norm_eps=0.01, **changes)
    return add_modules(folder, "mean", normalizes=False)


def save_modernbert(folder, head="Model", **changes):
    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    thetas = {"global_rope_theta": 900.0, "local_rope_theta": 40.0}
    own = {"num_hidden_layers": 5, "local_attention": 10, "initializer_range": 0.3}
    save_encoder(folder, f"ModernBert{head}", **ids | thetas | own | changes)
    return folder if head == "ForSequenceClassification" else add_modules(folder, "mean")


def save_embedding_gemma(folder, **changes):
    """It closes each text with EOS, and two Dense modules follow its mean."""
    tokenizer = sentencepiece_tokenizer(["<pad>", "<eos>", "<bos>", "<unk>"], marks_start=False)
    ends = [("<bos>", 2), ("<eos>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A <eos>", None, ends)
    names = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    switches = {"add_bos_token": True, "add_eos_token": True}
    transformers.GemmaTokenizer(tokenizer_object=tokenizer, **names, **switches).save_pretrained(
        folder
    )
    own = {
        "vocab_size": tokenizer.get_vocab_size(),
        "num_hidden_layers": 6,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 10,
        "use_bidirectional_attention": True,
    }
    _save_seeded(folder, transformers.Gemma3TextModel, SIZES | own | changes)
    return add_modules(folder, "mean", dense=[(96, False, "Identity"), (60, False, "Identity")])


def with_nomic_s_keys(source, folder, **changes):
    """A copy whose config has only the names that Nomic's own code reads."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    names = {
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "layer_norm_epsilon": "layer_norm_eps",
        **{key: key for key in ("architectures", "model_type", "vocab_size", "type_vocab_size")},
    }
    off = ("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias")
    own = {ours: config[theirs] for ours, theirs in names.items()} | dict.fromkeys(off, False)
    own |= {
        "activation_function": "swiglu",
        "n_positions": 8192,
        "max_trained_positions": 2048,
        "rotary_emb_base": config["rope_parameters"]["rope_theta"],
        "rotary_emb_fraction": 1.0,
        "rotary_emb_interleaved": False,
        "rotary_emb_scale_base": None,
        "rotary_scaling_factor": None,
    }
    write_json(folder / "config.json", own | changes)
    return folder


def add_modules(folder, method, normalizes=True, dense=(), **transformer):
    """Writes the files that most published models have, which are those of version 2.

    `dense` has each Dense module's outputs, whether it has a bias, and its activation.
    """
    names = ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalizes]
    modules = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}" * bool(i),
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    switches = {f"pooling_mode_{name}": False for name in POOLING_SWITCHES.values()}
    switches[f"pooling_mode_{POOLING_SWITCHES.get(method, method)}"] = True
    write_json(folder / "1_Pooling" / "config.json", {"word_embedding_dimension": 60, **switches})
    width = json.loads((folder / "config.json").read_text()).get("hidden_size")
    for number, (outputs, bias, activation) in enumerate(dense, start=2):
        (own := folder / f"{number}_Dense").mkdir()
        sizes = {"in_features": width, "out_features": outputs, "bias": bias}
        write_json(own / "config.json", sizes | {"activation_function": f"torch.nn.{activation}"})
        torch.manual_seed(number)
        layer = torch.nn.ModuleDict({"linear": torch.nn.Linear(width, outputs, bias)})
        save_file(layer.state_dict(), own / "model.safetensors")
        width = outputs
    if transformer:
        write_json(folder / "sentence_bert_config.json", transformer)
    return folder


def as_embedder(folder, is_bare=True):
    """Turns a Qwen into Qwen3-Embedding: no head, a closing token, and last-token pooling."""
    tensors = load_file(folder / "model.safetensors")
    kept = {
        k.removeprefix("model." * is_bare): v.clone()
        for k, v in tensors.items()
        if "lm_head" not in k
    }
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    tokenizer, end = Tokenizer.from_file(str(folder / "tokenizer.json")), "<|endoftext|>"
    ids = [(end, tokenizer.token_to_id(end))]
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", ids)
    tokenizer.save(str(folder / "tokenizer.json"))
    return add_modules(folder, "lasttoken")


PAIR_TEMPLATE = (
    "<|im_start|>system\nJudge.<|im_end|>\n<|im_start|>user\n"
    "{% if messages[0].role != 'system' %}<system>: Search\n{% endif %}"
    "{% for m in messages %}<{{ m.role }}>: {{ m.content }}{{ '' if loop.last else '\n' }}"
    "{% endfor %}<|im_end|>\n<|im_start|>assistant\n\n"  # Jinja drops the last newline.
)


def save_reranker(folder, is_tied=True, is_classifier=False):
    """Qwen3-Reranker, with n and y for no and yes, or its copy that has a `score` layer."""
    from support.families.text import save_qwen

    save_qwen(folder, "Qwen3", tie_word_embeddings=is_tied, pad_token_id=0)
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    if is_classifier:
        torch.manual_seed(0)
        kind = transformers.Qwen3ForSequenceClassification
        kind.from_pretrained(folder, num_labels=1).save_pretrained(folder)
    return folder
