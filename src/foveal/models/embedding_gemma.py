"""EmbeddingGemma: Gemma 3's layers, whose tokens see both ways."""

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.models.base import Family, Model
from foveal.models.decoders.gemma import Gemma3
from foveal.models.rotary_encoder import RotaryEncoder
from foveal.weights.source import Weights

TWO_WAY = "use_bidirectional_attention"


class EmbeddingGemma(RotaryEncoder):
    def __init__(self, config: Settings, weights: Weights) -> None:
        if not config.get(TWO_WAY, False):
            raise ModelError(f"{config.origin}: a Gemma3TextModel needs {TWO_WAY}=True")
        # The config's window spans both sides of a token.
        window = config.size("sliding_window", Gemma3.defaults["sliding_window"]) // 2 + 1
        c = Gemma3(config.overridden({TWO_WAY: None, "sliding_window": window}))
        body = weights if weights.checkpoint.has_prefix("embed_tokens.") else weights / "model"
        blocks = [c.block(body / "layers" / i, i) for i in range(c.layers)]
        super().__init__(c.settings, blocks, c.rope, c.window_rope)
        self.embeddings = body.vocabulary("embed_tokens", c.vocab_size, c.width)
        self.embedding_scale, self.norm = c.embedding_scale, c.norm(body / "norm")

    def embed(self, ops: Ops, ids: Tensor) -> Tensor:
        return ops.embed(self.embeddings, ids, self.embedding_scale)

    def last_hidden_state(self, ops: Ops, hidden: Tensor) -> Tensor:
        return self.norm(ops, hidden)


def _build(config: Settings, weights: Weights) -> Model:
    return EmbeddingGemma(config, weights.of_decoder()).as_model()


FAMILY = Family(_build, task="embed")
