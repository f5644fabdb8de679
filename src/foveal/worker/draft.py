"""One rank's part of a draft model or a draft head, which has a KV cache of its own."""

from foveal.backends.backend import Backend
from foveal.backends.ops import StateShape
from foveal.errors import ModelError
from foveal.layers.block import CrossSpec
from foveal.models.base import Model
from foveal.scheduler.kv_cache import peak_blocks
from foveal.worker.chunk import RunnerConfig
from foveal.worker.embeddings import Embeddings, Place
from foveal.worker.kv_layout import KVLayout
from foveal.worker.memory import MemoryBudget
from foveal.worker.runner import Runner

SHARE_OF_MEMORY = 1 / 8  # The most that its cache takes. A sequence with no room gets no drafts.
PURPOSE = "draft tokens", "Use a smaller draft model, or set speculative_config's method to none"


class Draft:
    def __init__(self, ops: Backend, model: Model, place: Place, shares_head: bool) -> None:
        if any(isinstance(spec, StateShape) for spec in model.decoder.cache_specs):
            raise ModelError("a draft model cannot have recurrent layers: try the method mtp")
        if any(isinstance(spec, CrossSpec) for spec in model.decoder.cache_specs):
            raise ModelError("a draft model cannot have an encoder: try the method self_draft")
        self._ops, self._model, self._shares_head = ops, model, shares_head
        self._embeddings = Embeddings(place, model.embedding_width, None)
        # At a length of 0 no layer gives up its blocks, which a rejected draft would need again.
        self._layout = KVLayout.of(model.decoder.cache_specs, 0)

    def plan(self, asked: RunnerConfig, budget: MemoryBudget) -> RunnerConfig:
        decoder, windows = self._model.decoder, self._layout.windows
        config = asked._replace(length=min(asked.length, decoder.context_length), windows=windows)
        decoder.set_max_length(self._ops, config.length)
        with budget.guard(*PURPOSE):
            budget.spend(budget.step_bytes(lambda: self.new_runner(config)), *PURPOSE)
        block_bytes = self._layout.block_bytes(self._ops)
        wanted = config.sequences * peak_blocks(config.length, windows, 0)
        blocks = max(1, min(wanted, int(budget.left * SHARE_OF_MEMORY) // block_bytes))
        budget.spend(blocks * block_bytes, *PURPOSE)
        head_bytes = decoder.vocab_size * decoder.width * (not self._shares_head)
        screens = config.screens_head and budget.spend_if_ample(head_bytes)
        return config._replace(blocks=blocks, screens_head=screens)

    def new_runner(self, config: RunnerConfig) -> Runner:
        return Runner(self._ops, self._model, self._layout, config, self._embeddings)
