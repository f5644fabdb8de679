"""Qwen3's rerankers: a decoder whose last token gives one score, and no logits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.models.base import Decoder, Model
from foveal.models.bert import require_one_label
from foveal.models.decoders.transformer import QWEN3
from foveal.models.dense import Dense
from foveal.weights.cuts import cut_rows
from foveal.weights.precision import InMemory, Loader, Role
from foveal.weights.quant.layers import Stored, values_of
from foveal.weights.safetensors_file import require_shape
from foveal.weights.source import Weights


def token_score(
    ids: Sequence[int],
    tensors: Mapping[str, Stored],
    config: Settings,
    decoder: Decoder,
    loader: Loader,
) -> Dense:
    """The last token's logit, less the first's if there are two, as a layer with one output."""
    names = ["lm_head.weight"]
    if config.get("tie_word_embeddings", False):
        names += ["model.embed_tokens.weight", "embed_tokens.weight"]
    if not (head := next(filter(None, map(tensors.get, names)), None)):
        raise ModelError("tensor lm_head.weight is missing, and a score needs its rows")
    require_shape(head.name, head.shape, (decoder.vocab_size, decoder.width))
    *false, true = (values_of(cast(Stored, cut_rows(head, range(id_, id_ + 1)))) for id_ in ids)
    return Dense(loader.load_matrix([(Role.HEAD, InMemory(true - sum(false)))]))


def _build(config: Settings, weights: Weights) -> Model:
    model = QWEN3.build(config, weights)
    if config.values.get("classifier_from_token"):  # The loader adds `token_score`.
        return model
    require_one_label(config)
    score = weights.linear("score", 1, model.decoder.width, role=Role.HEAD)
    return replace(model, after_pooling=[Dense(score)])


FAMILY = replace(QWEN3, build=_build)
