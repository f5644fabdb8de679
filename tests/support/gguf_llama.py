"""A small Llama as a GGUF file, which the `gguf` package writes."""

import itertools
import json

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from foveal.weights.gguf.blocks import TYPES
from foveal.weights.gguf.iq import GRID_TYPES
from support import checkpoints
from support.llama_cpp import finish, random_blocks

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 4}
LOW_BIT_TYPES = [*GRID_TYPES, "TQ1_0", "TQ2_0"]
USUAL_TYPES = [*(name for name in TYPES if name not in LOW_BIT_TYPES), "Q4_K", "Q6_K", "Q8_0"]


def write_llama(source, path, types=USUAL_TYPES):
    """Its matrices take the types in turn. Returns their decoded weights, under their own names."""
    config = json.loads((source / "config.json").read_text())
    writer, names, decoded = (
        gguf.GGUFWriter(path, "llama"),
        gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, 2),
        {},
    )
    writer.add_block_count(2)
    writer.add_context_length(1024)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_sampling_temp(0.6)
    write_tokenizer(writer, json.loads((source / "tokenizer.json").read_text()))
    kinds = itertools.cycle(types)
    for name, tensor in sorted(load_file(source / "model.safetensors").items()):
        data, kind = tensor.float().numpy(), Type.F32
        if tensor.ndim == 2:
            data = random_blocks(data.shape, kind := Type[next(kinds)], seed=len(decoded))
            values = gguf.quants.dequantize(data, kind)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values = values.reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(values.shape)
            decoded[name] = torch.tensor(values)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=kind)
    finish(writer, path)
    return decoded


def write_tokenizer(writer, stored):
    added = {token["content"]: token for token in stored["added_tokens"]}
    ids = stored["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([4 - added[t]["special"] if t in added else 1 for t in tokens])
    writer.add_token_merges([" ".join(pair) for pair in stored["model"]["merges"]])
    writer.add_eos_token_id(ids["<|im_end|>"])
    writer.add_chat_template(checkpoints.TEXT_TEMPLATE)
