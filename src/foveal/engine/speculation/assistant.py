"""Proposes tokens from an assistant, which reads the model's latest state and its KV cache."""

from collections.abc import Sequence as Items

import numpy as np

from foveal.engine.speculation.proposer import Draft, ModelProposer
from foveal.parallel.executor import Executor
from foveal.scheduler.sequence import Sequence
from foveal.utils.arrays import Floats
from foveal.worker.chunk import Chunk
from foveal.worker.worker import Worker


class AssistantProposer(ModelProposer):
    reads_states = True

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.restart()

    def extend(self, drafts: Items[Draft]) -> None:
        """A token is drawn as the real one will be, with the same random number."""
        chunks = {draft: chunk for draft in drafts if (chunk := self._draft_chunk(draft))}
        results = self._executor.call_all(Worker.run_draft, [*chunks.values()])[0] if chunks else []
        for draft, result in zip(chunks, results, strict=True):
            self._states[draft.sequence] = draft.start + len(draft.tokens), result.hidden
            if (token := result.tokens[0]) >= 0:
                draft.extend([(token, self.kind)])

    def wanted_states(self, sequence: Sequence, chunk: Chunk) -> int:
        return len(chunk.draws)

    def keep_states(self, sequence: Sequence, start: int, states: Floats) -> None:
        self._states[sequence] = start + len(states), states[-1:].copy()

    def remove(self, sequence: Sequence, prompt_tokens: int) -> None:
        self._states.pop(sequence, None)

    def restart(self) -> None:
        # Each sequence's latest state, with the index of the token that was drawn from it.
        self._states: dict[Sequence, tuple[int, Floats | None]] = {}

    def _draft_chunk(self, draft: Draft) -> Chunk | None:
        """Every row takes the last token's position, and sees the cache up to the one before."""
        index, state = self._states.get(draft.sequence, (-1, None))
        real = draft.request.chunk(draft.sequence, 1, draft.tokens)
        # A sequence that was just forked has no state, and a grammar may cut a chunk short.
        if index != real.start + len(real.token_ids) - 1:
            return None
        return Chunk(
            real.token_ids[-1:],
            real.start - 1,
            real.tables,
            positions=np.array([[real.start]], np.int32),
            draws=real.draws[-1:],
            masks=real.masks[-1:],
            hidden_rows=1,
            target_hidden=state,
        )
