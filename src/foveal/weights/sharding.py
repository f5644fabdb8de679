"""Which layers are split among the ranks, and what this rank has of them."""

from dataclasses import dataclass

from foveal.weights.checkpoint import Checkpoint

EMBEDDINGS = "embed_tokens"
VOCABULARY_LAYERS = (EMBEDDINGS, "lm_head")


def decoder_scopes(checkpoint: Checkpoint) -> tuple[str, ...]:
    """The decoder is the layers that lie beside the token embeddings."""
    scopes = checkpoint.scopes_of(f"{EMBEDDINGS}.weight")
    # Tied embeddings may be stored only as the head.
    scopes = scopes or checkpoint.scopes_of("layers.0.input_layernorm.weight")
    return tuple(f"{scope}layers." for scope in scopes)


@dataclass
class Sharding:
    rank: int = 0
    size: int = 1
    scopes: tuple[str, ...] = ()  # Attention and MLPs under these prefixes are split.
    # Found while the model is built:
    kv_heads: int | None = None
    held_bytes: int = 0  # Of all its matrices.

    @classmethod
    def of(cls, checkpoint: Checkpoint, rank: int, size: int, splits_towers: bool) -> "Sharding":
        return cls(rank, size, ("",) if splits_towers else decoder_scopes(checkpoint))

    def place(self, prefix: str, always: bool = False) -> tuple[int, int]:
        """Its rank among those that share a layer, and their number."""
        return (self.rank, self.size) if always or prefix.startswith(self.scopes) else (0, 1)
