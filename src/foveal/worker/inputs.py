"""A step's inputs, by name: their largest shapes, and their values for some chunks."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from foveal.backends.backend import DeviceBuffer, Input
from foveal.backends.ops import BLOCK_TOKENS, NULL_BLOCK
from foveal.errors import ModelError
from foveal.models.base import TokenInput
from foveal.utils.arrays import Array, Indices, runs
from foveal.worker.chunk import Chunk, RunnerConfig
from foveal.worker.embeddings import Embeddings

# The inputs that name each row's adapter, and the inputs that have those rows.
ADAPTER_IDS = {"adapters": "token_ids", "kept_adapters": "kept_rows"}


class StepInputs:
    """The inputs that every model has, and then those that this one declares."""

    def __init__(
        self,
        declared: Mapping[str, TokenInput],
        config: RunnerConfig,
        embeddings: Embeddings,
        has_states: bool,
    ) -> None:
        self._declared, self._config, self._embeddings = declared, config, embeddings
        tokens, blocks = config.step_tokens, -(-config.length // BLOCK_TOKENS)
        self.tables = [f"block_table_{group}" for group in range(len(config.windows))]
        # Adapters tell the kept rows from all rows by their number, which padding must not hide.
        spare = int(config.has_adapters)
        adapters = {"adapters": Input((tokens,)), "kept_adapters": Input((tokens,), spare=spare)}
        self.specs = {
            "token_ids": Input((tokens,)),
            "sequences": Input((config.sequences, 4)),
            **dict.fromkeys(self.tables, Input((config.sequences * blocks,), per_row=blocks)),
            # These two are never padded, since padding would overwrite the first token's row.
            "image_rows": Input((tokens,), per_row=0),
            "image_embeddings": Input((tokens, embeddings.width), np.float32, per_row=0),
            "kept_rows": Input((tokens, 1), spare=spare),
            "kept_sequences": Input((config.sequences, 4)),
            **({"state_slots": Input((tokens, 2))} if has_states else {}),
            "sampled_rows": Input((config.draws, 1)),  # These count among the kept rows.
            **(adapters if config.has_adapters else {}),
        }
        if cross := config.cross_blocks:
            self.specs["cross_sequences"] = Input((config.sequences, 4))
            self.specs["cross_table"] = Input((config.sequences * cross,), per_row=cross)
        if taken := declared.keys() & self.specs.keys():
            raise ModelError(f"a model cannot declare the input {min(taken)}, which it has already")
        self.specs |= {name: Input((tokens, d.width), d.dtype) for name, d in declared.items()}

    def values(self, chunks: Sequence[Chunk]) -> dict[str, Array | DeviceBuffer]:
        counts = _indices([len(chunk.token_ids) for chunk in chunks])
        firsts, kept = _starts(counts), [chunk.kept for chunk in chunks]
        kept_counts, draws = _indices([*map(len, kept)]), _indices([len(c.draws) for c in chunks])
        lengths = counts + _indices([chunk.start for chunk in chunks])
        first_blocks = _starts(_indices([len(chunk.tables[0]) for chunk in chunks]))
        block_ids = [array("i") for _ in self.tables]
        for group, ids in enumerate(block_ids):
            for chunk in chunks:
                ids.extend(chunk.tables[group])
        tables = np.array(block_ids, np.int32)
        tables[tables == NULL_BLOCK] = self._config.blocks  # The null block follows the pool's.
        embedded = [(each, i) for i, chunk in enumerate(chunks) for each in chunk.embeddings]
        image_rows = [_indices([]), *(each.rows + firsts[i] for each, i in embedded)]
        kept_firsts = _starts(kept_counts)
        return {
            "token_ids": np.fromiter(chain(*[chunk.token_ids for chunk in chunks]), np.int32),
            "sequences": np.stack([firsts, counts, lengths, first_blocks], axis=1),
            **dict(zip(self.tables, tables, strict=True)),
            "image_rows": np.concatenate(image_rows, dtype=np.int32),
            "image_embeddings": self._embeddings.pick(each for each, _ in embedded),
            "kept_rows": runs(firsts + _indices([k.start for k in kept]), kept_counts)[:, None],
            "kept_sequences": np.stack([kept_firsts, kept_counts, lengths, first_blocks], axis=1),
            **({"state_slots": _state_slots(chunks)} if "state_slots" in self.specs else {}),
            "sampled_rows": runs(kept_firsts + kept_counts - draws, draws)[:, None],
            **(_adapter_ids(chunks) if self._config.has_adapters else {}),
            **(self._cross(chunks, firsts, counts) if self._config.cross_tokens else {}),
            **{name: declared.values(chunks) for name, declared in self._declared.items()},
        }

    def _cross(self, chunks: Sequence[Chunk], firsts: Indices, counts: Indices) -> dict[str, Array]:
        tokens, blocks = self._config.cross_tokens, self._config.cross_blocks
        columns = firsts, counts, [tokens] * len(chunks), blocks * np.arange(len(chunks))
        return {
            "cross_sequences": np.stack(columns, axis=1, dtype=np.int32),
            "cross_table": np.concatenate([chunk.cross_table for chunk in chunks], dtype=np.int32),
        }


def _indices(values: list[int]) -> Indices:
    return np.array(values, np.int32)


def _starts(counts: Indices) -> Indices:
    return np.asarray(counts.cumsum() - counts, np.int32)


def _adapter_ids(chunks: Sequence[Chunk]) -> dict[str, Array]:
    ids = np.array([chunk.adapter for chunk in chunks], np.int32)
    counts = [len(chunk.token_ids) for chunk in chunks], [len(chunk.kept) for chunk in chunks]
    return dict(zip(ADAPTER_IDS, map(ids.repeat, counts), strict=True))


def _state_slots(chunks: Sequence[Chunk]) -> Indices:
    slots, row = np.zeros((sum(len(chunk.token_ids) for chunk in chunks), 2), np.int32), 0
    for chunk in chunks:
        slots[row, 0] = chunk.state
        for length, slot in chunk.saves.items():
            if length <= chunk.start + len(chunk.token_ids):  # A draft may have lost its row.
                slots[row + length - 1 - chunk.start, 1] = slot
        row += len(chunk.token_ids)
    return slots
