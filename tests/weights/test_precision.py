"""The plan that gives each role a format, and the account of what each one got."""

from dataclasses import replace

import pytest

from foveal import LLM, cli
from foveal.backends.torch import TorchOps
from foveal.models import FAMILIES, find_family
from foveal.options import EngineOptions
from foveal.weights.precision import PrecisionPlan
from foveal.weights.source import Sharding
from foveal.worker.loading import load_model
from foveal.worker.memory import MemoryBudget
from foveal.worker.model_spec import ModelSpec

OPS = TorchOps("bfloat16")  # It has no int16, on any processor.
PLAIN = "routers, embedding, head, other in bfloat16"


def summary(folder, **keywords):
    spec = ModelSpec.resolve(EngineOptions(str(folder), **keywords))
    return load_model(spec, OPS, MemoryBudget(spec.options), Sharding()).precision


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "all weights in bfloat16"),
        (
            {"quantization": "w4a16", "mm_encoder_quantization": "int8"},
            "tower in int8; connector, KV projections in w8a16; "
            f"attention, MLP, experts in w4a16; {PLAIN}",
        ),
        (
            {"quantization": "w8a8"},
            "tower, connector, attention, KV projections, MLP in int8; "
            f"experts in w8a8 with 8-bit inputs; {PLAIN}",
        ),
    ],
)
def test_a_plan_can_be_printed(options, text):
    assert str(PrecisionPlan.resolve(EngineOptions("", **options), OPS, False)) == text


def test_the_summary_says_what_each_role_really_got(family, text_folder, tmp_path):
    assert summary(text_folder) == "all weights in bfloat16"
    # No row of this model is whole groups, so none can have 4 bits.
    assert summary(family("qwen3-moe").folder, quantization="w4a16") == (
        "attention, KV projections, experts in 8 bits; routers, embedding, head in bfloat16"
    )
    cli.main(["quantize", str(family("idefics3").folder), str(tmp_path)])
    assert summary(tmp_path, mm_encoder_quantization="int8") == (
        "tower in int8; connector, attention, KV projections, MLP in 4 bits; "
        "embedding, head, other in bfloat16"
    )


@pytest.mark.parametrize(("quantization", "builds"), [(None, 1), ("w8a16", 2)])
def test_only_quantizing_takes_a_dry_run_and_that_has_the_real_values(
    text_folder, monkeypatch, quantization, builds
):
    llama, seen = find_family(ModelSpec(text_folder, EngineOptions("")).config), []

    def build(config, weights):
        seen.append(weights.checkpoint.unused["model.norm.weight"].read().any())
        return llama.build(config, weights)

    monkeypatch.setitem(FAMILIES, "LlamaForCausalLM", replace(llama, build=build))
    LLM(text_folder, quantization=quantization)
    assert seen == [True] * builds
