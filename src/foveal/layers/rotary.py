"""The frequencies of rotary position embeddings, and the ways to stretch them to long contexts.

They are rounded to float32 where the reference rounds: a late position magnifies the last bit.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from foveal.backends.ops import Ops, Tensor
from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.utils.arrays import Floats, Indices

ORIGINAL = "original_max_position_embeddings"
PARTIAL = "partial_rotary_factor"
MAX_CONTEXT = 1 << 24  # float32 cannot tell later positions apart.
COMMON_KEYS = ("rope_type", "type", "rope_theta", PARTIAL, "mrope_section", "mrope_interleaved")


@dataclass(frozen=True)
class Rope:
    theta: float
    frequencies: Floats
    axes: Indices  # For each frequency, the position axis that it uses (M-RoPE has three).
    context_length: int
    gain: float = 1.0  # This multiplies the channels of queries and keys that turn.
    # Only longrope sets this: a length, and the frequencies for a context no longer than that.
    short: tuple[int, Floats] | None = None

    @property
    def default_length(self) -> int:
        """longrope defaults to its short context, since the long one hurts short prompts."""
        return min(self.short[0], self.context_length) if self.short else self.context_length

    def table(self, max_length: int) -> Floats:
        """The engine's limit picks the frequencies, never a prompt, so cached keys stay valid."""
        fits = self.short and max_length <= self.short[0]
        return by_axis(self.short[1] if self.short and fits else self.frequencies, self.axes)


class RotaryEmbedding:
    """Makes a step's cosines and sines. They carry the gain, so it reaches only what turns."""

    def __init__(self, ops: Ops, rope: Rope, max_length: int) -> None:
        self.frequencies, self.gain = ops.tensor(rope.table(max_length)), rope.gain

    def __call__(self, ops: Ops, positions: Tensor) -> Tensor:
        angles = ops.rotary_angles(positions, self.frequencies)
        return angles if self.gain == 1 else ops.elementwise(angles, scale=self.gain)


def base_frequencies(theta: float, size: int) -> Floats:
    """theta^(-2i / size), for each pair i of `size` channels."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))


def by_axis(frequencies: Floats, axes: Indices) -> Floats:
    """The [axis, pair] table that `Ops.rotary_angles` takes."""
    return np.where(axes == np.arange(axes.max() + 1)[:, None], frequencies, np.float32(0))


def grid_frequencies(rows: Floats, columns: Floats) -> Floats:
    """Builds the table for 2-D positions: the first pairs use the row, the rest the column."""
    return by_axis(np.concatenate([rows, columns]), _sections([len(rows), len(columns)]))


def read_tower_theta(vision: Settings, usual: float = 10_000) -> float:
    rope = vision.section("rope_parameters")
    rope.require_only(["rope_type", "rope_theta"])
    rope.require("rope_type", "default", "axial")
    return rope.positive("rope_theta", vision.positive("rope_theta", usual))


def read_context(config: Settings) -> int:
    return min(config.size("max_position_embeddings"), MAX_CONTEXT)


def read_rope(
    config: Settings,
    head_dim: int,
    may_be_partial: bool = False,
    interleaves: bool = False,
    aliases: Mapping[str, str] | None = None,
) -> Rope:
    """Reads both the hub's `rope_theta` and `rope_scaling`, and the newer `rope_parameters`."""
    newer = config.section("rope_parameters")
    scaling = config.section("rope_scaling") if config.values.get("rope_scaling") else newer
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if (kind := (aliases or {}).get(kind, kind)) not in SCALINGS:
        raise ModelError(f"{config.origin}: RoPE scaling of type {kind!r} is not supported")
    stretch, keys = SCALINGS[kind]
    scaling.require_only([*COMMON_KEYS, ORIGINAL, *keys])
    scaling.require("mrope_interleaved", interleaves)
    if may_be_partial:
        share = scaling.positive(PARTIAL, newer.positive(PARTIAL, config.positive(PARTIAL, 1)))
        if share > 1 or int(head_dim * share) % 2 or head_dim * share < 2:
            raise ModelError(f"{config.origin}: {PARTIAL}={share} does not fit the heads")
        head_dim = int(head_dim * share)
    elif kind != "proportional":
        for settings in (config, scaling):
            settings.require(PARTIAL, 1)

    theta = scaling.positive(
        "rope_theta", newer.positive("rope_theta", config.positive("rope_theta"))
    )
    context, pairs = read_context(config), head_dim // 2
    sections = scaling.sizes("mrope_section", newer.sizes("mrope_section", [pairs]))
    if not interleaves and sum(sections) != pairs:
        raise ModelError(f"{scaling.origin}: mrope_section must add up to {pairs}")
    axes = _interleaved(sections, pairs) if interleaves else _sections(sections)
    rope = Rope(theta, base_frequencies(theta, head_dim), axes, context)
    return stretch(rope, scaling, config.size(ORIGINAL, scaling.size(ORIGINAL, context)))


def _interleaved(sizes: Sequence[int], pairs: int) -> Indices:
    """The pairs take the axes in turn. Once an axis has had its count, time takes its turns."""
    turn, axis = np.divmod(np.arange(pairs, dtype=np.int32), np.int32(len(sizes)))
    return np.where(turn < np.array(sizes)[axis], axis, np.int32(0))


def _sections(sizes: Sequence[int]) -> Indices:
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def _unscaled(rope: Rope, scaling: Settings, original: int) -> Rope:
    scaling.require("factor", 1)
    return rope


def _linear(rope: Rope, scaling: Settings, original: int) -> Rope:
    factor = scaling.positive("factor")
    return _stretched(rope, factor, share=np.float32(1), context=original * factor)


def _proportional(rope: Rope, scaling: Settings, original: int) -> Rope:
    """Only the first pairs turn, but they have the frequencies and the distance of a whole head."""
    pairs = len(rope.frequencies)
    turns = np.arange(pairs) < int(scaling.positive(PARTIAL, 1) * pairs)
    return replace(rope, frequencies=rope.frequencies * turns / scaling.positive("factor", 1))


def _llama3(rope: Rope, scaling: Settings, original: int) -> Rope:
    """Slows pairs that turn under `low` times in the original context, fading out at `high`."""
    low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
    turns = original / (2 * math.pi / rope.frequencies)
    share = 1 - _ramp(turns, low, high)
    return _stretched(rope, scaling.positive("factor"), share, context=0)


def _yarn(rope: Rope, scaling: Settings, original: int) -> Rope:
    pairs = len(rope.frequencies)
    factor = scaling.positive("factor", rope.context_length / original)
    scaling.require("extrapolation_factor", 1)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), rope.theta)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = pair_that_turns(scaling.positive("beta_fast", 32))
    last = pair_that_turns(scaling.positive("beta_slow", 1))
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    share = _ramp(np.arange(pairs, dtype=np.float32), max(first, 0), min(last, 2 * pairs - 1))
    above, below = scaling.get("mscale", 0.0), scaling.get("mscale_all_dim", 0.0)
    usual = gain(above) / gain(below) if above and below else gain(1)
    usual *= scaling.positive("attn_factor", 1)  # YaRN's own code has this key, and DeepSeek too.
    rope = replace(rope, gain=scaling.positive("attention_factor", usual))
    return _stretched(rope, factor, share, context=original * factor)


def _longrope(rope: Rope, scaling: Settings, original: int) -> Rope:
    short, long = (
        np.divide(rope.frequencies, scaling.factors(key, len(rope.frequencies)), dtype=np.float32)
        for key in ("short_factor", "long_factor")
    )
    factor = scaling.positive("factor", rope.context_length / original)
    usual = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
    gain = scaling.positive("attention_factor", usual)
    return replace(rope, frequencies=long, short=(original, short), gain=gain)


def _ramp(x: Floats, start: float, end: float) -> Floats:
    return np.asarray((x - start) / ((end - start) or 1e-3), np.float32).clip(0, 1)


def _stretched(rope: Rope, factor: float, share: Floats | np.float32, context: float) -> Rope:
    """Blends each frequency with one `factor` times lower. `share` weighs the lower one."""
    blended = share * (rope.frequencies / factor) + (1 - share) * rope.frequencies
    length = max(rope.context_length, int(min(context, MAX_CONTEXT)))
    return replace(rope, frequencies=blended, context_length=length)


_YARN_KEYS = (
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    *("attn_factor", "extrapolation_factor", "finetuned"),
)

# Each type of scaling has a function that applies it, and the config keys that it accepts.
SCALINGS: dict[str, tuple[Callable[[Rope, Settings, int], Rope], tuple[str, ...]]] = {
    "default": (_unscaled, ("factor",)),
    "mrope": (_unscaled, ("factor",)),
    "linear": (_linear, ("factor",)),
    "proportional": (_proportional, ("factor",)),
    "llama3": (_llama3, ("factor", "low_freq_factor", "high_freq_factor")),
    "yarn": (_yarn, ("factor", "attention_factor", *_YARN_KEYS)),
    "longrope": (_longrope, ("factor", "attention_factor", "short_factor", "long_factor")),
}
