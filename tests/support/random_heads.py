"""Random draft heads in the hub's layouts, and their drafts from transformers' own layers."""

import json
import math
import shutil

import torch
import transformers
from safetensors.torch import load_file

from foveal.engine.speculation.speculator import Speculator

from . import checkpoints
from .random_models import save_model

GLM_HEAD = "model.language_model.layers.2."
CLUSTERS = 16


def add_head(source, folder):
    """The head's block is a copy of the first layer with full attention, in another order."""
    config = json.loads((source / "config.json").read_text())
    is_glm, random = config["model_type"] == "glm_ocr", torch.Generator().manual_seed(0)

    def add(tensors):
        query = min(name for name in tensors if name.endswith("self_attn.q_proj.weight"))
        layer, width = query.removesuffix("self_attn.q_proj.weight"), tensors[query].shape[1]
        block, projection, *norms = _names(is_glm)
        for name in [name for name in tensors if name.startswith(layer)]:
            tensors[name.replace(layer, block)] = tensors[name].flip(0)
        own = {projection: torch.randn(width, 2 * width, generator=random) * width**-0.5}
        own |= {name: is_glm + torch.randn(width, generator=random) / 2 for name in norms}
        if is_glm:
            own[f"{block}embed_tokens"] = tensors["model.language_model.embed_tokens.weight"]
            own[f"{block}shared_head.head"] = tensors["lm_head.weight"]
        tensors.update({f"{name}.weight": t.bfloat16().clone() for name, t in own.items()})

    key = "num_nextn_predict_layers" if is_glm else "mtp_num_hidden_layers"
    text = {"text_config": config["text_config"] | {key: 1}}
    return checkpoints.copy_with(source, folder, add, config=text)


def _names(is_glm):
    """The block's prefix, the projection, and the norms of the embedding, state and output."""
    if is_glm:
        return [GLM_HEAD + name for name in ("", "eh_proj", "enorm", "hnorm", "shared_head.norm")]
    names = "layers.0.", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    return [f"mtp.{name}" for name in names]


def _load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def head_reference(folder):
    """A function from a sequence to its two drafts. The head is wired as vLLM wires it."""
    model, stored = _load(folder), load_file(folder / "model.safetensors")
    text, is_glm = model.model.language_model, model.config.model_type == "glm_ocr"
    prefix, projection, before_embedding, before_state, after = _names(is_glm)
    layer = 0 if is_glm else text.config.layer_types.index("full_attention")
    block = type(text.layers[0])(text.config, layer)
    block.load_state_dict({name: stored[prefix + name] for name in block.state_dict()})

    def norm(x, name):
        weight = stored[f"{name}.weight"].float() + (not is_glm)
        return torch.rms_norm(x, x.shape[-1:], weight, text.config.rms_norm_eps)

    @torch.no_grad()
    def drafts_after(token_ids):
        ids, drafts = torch.tensor([token_ids]), []
        states = text(ids[:, :-1], use_cache=False).last_hidden_state
        for _ in range(2):
            pair = norm(text.embed_tokens(ids[:, 1:]), before_embedding), norm(states, before_state)
            x = torch.cat(pair, 2) @ stored[f"{projection}.weight"].float().T
            count = x.shape[1]
            angles = text.rotary_emb(x, torch.arange(count).expand(3, 1, count))
            mask = torch.full((1, 1, count, count), -math.inf).triu(1)
            last = block(x, position_embeddings=angles, attention_mask=mask)[:, -1:]
            drafts.append(int(model.lm_head(norm(last, after)).argmax()))
            ids = torch.tensor([token_ids + drafts])
            states = torch.cat([states, last if is_glm else norm(last, after)], 1)
        return drafts

    return drafts_after


def save_assistant(target, folder, is_ordered):
    """As google/gemma-4-E2B-it-assistant, whose tokens are ordered, or as 31B's."""
    theirs = json.loads((target / "config.json").read_text())["text_config"]
    text = theirs | {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 2 * theirs["num_attention_heads"],
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
        "enable_moe_block": False,
        "final_logit_softcapping": None,
    }
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": theirs["hidden_size"],
        "use_ordered_embeddings": is_ordered,
        "num_centroids": CLUSTERS,
        "centroid_intermediate_top_k": CLUSTERS // 2,
        "text_config": text,
    }
    for path in target.glob("tokenizer*"):
        shutil.copy(path, folder)
    save_model(folder, config, torch.bfloat16)
    order = torch.randperm(text["vocab_size"], generator=torch.Generator().manual_seed(0))
    ordering = {"masked_embedding.token_ordering": order} if is_ordered else {}
    return checkpoints.copy_with(folder, folder, lambda tensors: tensors.update(ordering))


def assistant_reference(target, folder):
    """A function from a sequence to its two drafts, from transformers' own assistant."""
    text = _load(target).model.language_model
    assistant = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def drafts_after(token_ids):
        ids = torch.tensor([token_ids[:-1]])
        read = text(ids, use_cache=False, return_shared_kv_states=True)
        shared, seen = dict(read.shared_kv_states), text.config.sliding_window - 1
        shared["sliding_attention"] = [x[:, :, -seen:] for x in shared["sliding_attention"]]
        tokens, state = token_ids[-1:], read.last_hidden_state[:, -1:]
        for _ in range(2):
            output = assistant(
                inputs_embeds=torch.cat([text.embed_tokens(torch.tensor([tokens[-1:]])), state], 2),
                position_ids=torch.tensor([[ids.shape[1]]]),
                shared_kv_states=shared,
            )
            tokens.append(int(output.logits.argmax()))
            state = output.last_hidden_state
        return tokens[1:]

    return drafts_after


def proposals_of(monkeypatch):
    """A list that gains each sequence that gets two drafts, with them."""
    proposals = []

    def propose(speculator, *arguments, propose=Speculator.drafts):
        drafts = propose(speculator, *arguments)
        proposals.extend(([*s.token_ids], own) for s, own in drafts.items() if len(own) == 2)
        return drafts

    monkeypatch.setattr(Speculator, "drafts", propose)
    return proposals
