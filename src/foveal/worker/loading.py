"""From a checkpoint's tensors to a model."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

from foveal.backends.ops import Ops
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.models.base import Family, Model
from foveal.models.decoders.draft_head import DraftHead
from foveal.options import EngineOptions
from foveal.utils.notices import warn_once
from foveal.weights.adaptable import AdaptableLayers
from foveal.weights.checkpoint import Checkpoint
from foveal.weights.dry_run import NoOps
from foveal.weights.quant import read_method
from foveal.weights.quant.in_flight import METHODS
from foveal.weights.source import Sharding, Weights
from foveal.worker.devices import choose_device, gpu_bytes
from foveal.worker.memory import MemoryBudget, UnopenedGpuBudget
from foveal.worker.weights_plan import WeightsPlan


def require_memory(checkpoint: Checkpoint, not_held: Sequence[str], options: EngineOptions) -> None:
    if options.distributed_executor_backend == "ray":  # Its ranks may be on larger hosts.
        return
    on_gpu = choose_device(options) == "cuda"
    budget = UnopenedGpuBudget(options, gpu_bytes()) if on_gpu else MemoryBudget(options)
    ops = cast(Ops, NoOps("float32" if options.dtype == "float32" else "bfloat16"))
    WeightsPlan(checkpoint, not_held, ops, budget, options, options.tensor_parallel_size)
    budget.spend_on_asked_kv()


def check_quantization(config: Settings, asked: str | None, stored: str | None) -> None:
    if stored is None and asked not in (None, *METHODS):
        raise ModelError(
            f"quantization={asked!r} needs a checkpoint in that format, and {config.origin} names "
            f"none. To quantize while loading, choose from {', '.join(METHODS)}"
        )
    # vLLM runs all three with the same kernels, and its users mix their names.
    are_akin = {asked, stored} <= {"awq", "gptq", "auto-round"}
    if stored and asked not in (None, stored) and not are_akin:
        needs = "16-bit weights" if asked in METHODS else "a checkpoint in that format"
        raise ModelError(
            f"{config.origin} is quantized with {stored} already, and quantization={asked!r} needs "
            f"{needs}: drop quantization"
        )


def load_model(
    family: Family,
    config: Settings,
    checkpoint: Checkpoint,
    ops: Ops,
    budget: MemoryBudget,
    options: EngineOptions,
    sharding: Sharding,
    adaptable: AdaptableLayers | None = None,
    is_headless: bool = False,
) -> Model:
    quantization = None if options.quantization == "gguf" else options.quantization
    if checkpoint.is_quantized:  # Its config may not have said so.
        check_quantization(config, quantization, read_method(config) or "bitsandbytes")
    if options.quantize_activations and not (quantization or checkpoint.is_quantized):
        raise ModelError("quantize_activations needs quantized weights: add quantization='w8a16'")
    plan = WeightsPlan(checkpoint, family.not_held, ops, budget, options, sharding.size)
    is_exact = ops.precision == "float32" or options.device == "cuda"
    rounds = False if is_exact else options.quantize_activations
    has_int8_towers = bool(options.mm_encoder_quantization and family.processor)
    if options.mm_encoder_quantization and not has_int8_towers:
        warn_once("%s has no effect: this model has no vision tower", "mm_encoder_quantization")
    weights = Weights(
        checkpoint,
        ops,
        plan.quantizer,
        sharding,
        rounds_inputs=rounds,
        adaptable=adaptable,
        has_int8_towers=has_int8_towers,
        is_headless=is_headless,
    )
    remedy = plan.remedy + ("" if plan.is_quantized else ", or quantization='w4a16'")
    with budget.guard("the weights", remedy), plan.quantizer or nullcontext():
        model = _build(family, config, weights, options.has_draft_head)
    checkpoint.require_all_used()
    plan.settle(sharding.held_bytes)
    if has_int8_towers and (encode := model.encode):
        return replace(model, encode=lambda ops, view: encode(cast(Ops, _Int8Scores(ops)), view))
    return model


class _Int8Scores:
    """A back end for an int8 tower, whose attention multiplies queries by keys in bytes too."""

    def __init__(self, ops: Any) -> None:
        self._ops, self.ragged_attention = ops, ops.int8_attention

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)


def _build(family: Family, config: Settings, weights: Weights, has_draft_head: bool) -> Model:
    if not has_draft_head:
        return family.build(config, weights)
    own = weights.checkpoint.set_aside("mtp.")  # Otherwise the family would skip them.
    model = family.build(config, weights)
    head = DraftHead(model.decoder, replace(weights, checkpoint=own, adaptable=None) / "mtp")
    own.require_all_used()
    return replace(model, draft_head=head)
