"""Granite: Llama with multipliers on its embeddings, scores, branches and logits."""

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.layers.block import FeedForward
from foveal.layers.experts import ExpertsConfig, SparseMLP
from foveal.layers.mlp import GatedMLP
from foveal.models.decoders.architecture import FULL, Architecture
from foveal.weights.source import Weights


class Granite(Architecture):
    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config = self.settings
        # The residual stream is kept divided by the branches' multiplier, so that they add to it
        # as Llama's do. Only norms read it, and with this epsilon they give what they would have.
        branches = config.positive("residual_multiplier", 1)
        self.stream_scale = 1 / branches
        self.input_scale = config.positive("embedding_multiplier", 1) / branches
        self.epsilon /= branches**2
        self.logit_scale = 1 / config.positive("logits_scaling", 1)

    def score_scale(self) -> float:
        return self.settings.positive("attention_multiplier", 1)


class GraniteDocling(Granite):
    defaults = Granite.defaults | {
        "vocab_size": 133_800,
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-5,
        "embedding_multiplier": 12,
        "logits_scaling": 4,
        "residual_multiplier": 0.263,
        "attention_multiplier": 1 / 64,
    }


class GraniteMoe(Granite):
    """It has experts, an MLP that every token goes through, or both."""

    defaults = Granite.defaults | {"num_local_experts": 8, "num_experts_per_tok": 2}

    @property
    def experts(self) -> ExpertsConfig | None:
        is_sparse = self.settings.get("num_local_experts", 0) or not self.shared_inner
        return ExpertsConfig.read(self.settings, self.activation) if is_sparse else None

    @property
    def shared_inner(self) -> int:
        key = "shared_intermediate_size"
        return self.settings.width(key) if self.settings.get(key, 0) else 0

    @property
    def active_inner(self) -> int:
        return self.shared_inner + (self.experts.active_inner if self.experts else 0)

    def feed_forward(self, weights: Weights, layer: int) -> FeedForward:
        parts: list[FeedForward] = []
        if inner := self.shared_inner:
            scope, names = weights / "shared_mlp", ("input_linear", "output_linear")
            parts.append(GatedMLP(scope, self.width, inner, self.activation, False, names))
        if self.experts:
            parts.append(
                SparseMLP(weights / "block_sparse_moe", self.width, self.experts, "router")
            )
        return Summed(*parts) if len(parts) > 1 else parts[0]


class Granite4(GraniteMoe):
    """Those of Granite 4's models that have attention in every layer."""

    defaults = GraniteMoe.defaults | {"shared_intermediate_size": 1024}

    def __init__(self, config: Settings) -> None:
        types = config.get("layer_types", config.get("layers_block_type", list[str]()))
        if not types or any(each not in ("attention", FULL) for each in types):
            raise ModelError(
                f"{config.origin}: Granite's Mamba layers are not supported. Its models with no H "
                "in their name have none, such as granite-4.0-micro"
            )
        super().__init__(config.overridden({"layer_types": [FULL] * len(types)}))

    def rotates(self, layer: int) -> bool:
        return self.settings.get("position_embedding_type", "") == "rope"


class Summed:
    def __init__(self, first: FeedForward, second: FeedForward) -> None:
        self.first, self.second = first, second

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.second(ops, x, self.first(ops, x, residual))
