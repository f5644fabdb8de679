"""From a checkpoint's tensors to a model."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from foveal.backends.backend import Backend
from foveal.backends.ops import Ops
from foveal.errors import ModelError
from foveal.models.base import Decoder, Model
from foveal.models.decoders.draft_head import DraftHead
from foveal.models.dense import load_dense
from foveal.models.reranker import token_score
from foveal.utils.notices import warn_once
from foveal.weights.adaptable import AdaptableLayers
from foveal.weights.dry_run import find_roles
from foveal.weights.precision import Loader, PrecisionPlan
from foveal.weights.quant import check_quantization, read_method
from foveal.weights.quant.in_flight import Quantizer
from foveal.weights.source import Sharding, Weights
from foveal.worker.memory import MemoryBudget
from foveal.worker.model_spec import ModelSpec
from foveal.worker.weights_plan import WeightsPlan


class LoadedModel(NamedTuple):
    model: Model
    weight_bytes: int  # Those of this rank's matrices.
    precision: str  # What each role got, in words.
    skipped: list[str]  # The checkpoint's tensors that the model has no use for.
    is_quantized: bool


def load_model(
    spec: ModelSpec,
    ops: Backend,
    budget: MemoryBudget,
    sharding: Sharding,
    adaptable: AdaptableLayers | None = None,
    is_headless: bool = False,
    target: Decoder | None = None,
) -> LoadedModel:
    """An assistant is built on its `target`."""
    options, checkpoint = spec.options, spec.open_checkpoint()
    quantization = None if options.quantization == "gguf" else options.quantization
    if checkpoint.is_quantized:  # Its config may not have said so.
        check_quantization(spec.config, quantization, read_method(spec.config) or "bitsandbytes")
    if options.quantize_activations and not (quantization or checkpoint.is_quantized):
        raise ModelError("quantize_activations needs quantized weights: add quantization='w8a16'")
    plan = PrecisionPlan.resolve(options, ops, checkpoint.is_quantized)
    if plan.has_int8_tower and not spec.family.processor:
        warn_once("%s has no effect: this model has no vision tower", "mm_encoder_quantization")
        plan = replace(plan, has_int8_tower=False)

    def build(weights: Weights) -> Model:
        if target and spec.family.assistant:
            return Model(spec.family.assistant(spec.config, weights, target))
        return spec.family.build(spec.config, replace(weights, is_headless=is_headless))

    roles = partial(find_roles, build, checkpoint.unused)
    memory = WeightsPlan(checkpoint, spec.family.not_held, roles, plan, budget, sharding.size)
    remedy = memory.remedy + ("" if memory.quantized_weights else ", or quantization='w4a16'")
    loader = Loader(ops, plan, Quantizer(ops, plan.method, memory.quantized_weights))
    with budget.guard("the weights", remedy), loader.quantizer:
        tensors = dict(checkpoint.unused)
        model = build(weights := Weights(checkpoint, loader, sharding, adaptable))
        if is_headless and spec.pooling:
            is_dummy, decoder = options.load_format == "dummy", model.decoder
            layers = load_dense(spec.pooling.dense, weights, decoder.width, is_dummy)
            if spec.score_ids:
                layers.append(token_score(spec.score_ids, tensors, spec.config, decoder, loader))
            model = replace(model, after_pooling=[*model.after_pooling, *layers])
        checkpoint.require_all_used()
        if spec.speculation.wants_head:
            # A head that nobody asked for is left out if it is not one that we can run.
            with suppress(*[ModelError] * (spec.speculation.method == "auto")):
                head = DraftHead(model.decoder, Weights(checkpoint.of_skipped(), loader, sharding))
                model = replace(model, draft_head=head)
    memory.settle(loader.held_bytes)
    if plan.has_int8_tower and (encode := model.encode):
        model = replace(model, encode=lambda ops, view: encode(cast(Ops, _Int8Scores(ops)), view))
    return LoadedModel(
        model,
        loader.held_bytes,
        loader.summary(),
        [*checkpoint.skipped],
        bool(memory.quantized_weights),
    )


class _Int8Scores:
    """A back end for an int8 tower, whose attention multiplies queries by keys in bytes too."""

    def __init__(self, ops: Any) -> None:
        self._ops, self.ragged_attention = ops, ops.int8_attention

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)
