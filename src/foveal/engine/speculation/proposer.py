"""A sequence's draft tokens, and what a source of them provides."""

from collections.abc import Iterable
from collections.abc import Sequence as Items

from foveal.engine.speculation.estimates import Acceptance, Kind
from foveal.requests.generation import GenerationRequest
from foveal.scheduler.sequence import Sequence
from foveal.utils.arrays import Floats
from foveal.worker.chunk import Chunk


class Draft:
    """The tokens that may follow a sequence in this step. Each has the chance that it is kept."""

    def __init__(
        self,
        sequence: Sequence,
        request: GenerationRequest,
        acceptance: Acceptance,
        room: int,
        least_chance: float,
    ) -> None:
        self.sequence, self.request, self.acceptance = sequence, request, acceptance
        self.start, self.room, self._least_chance = len(sequence.token_ids), room, least_chance
        self.matcher = request.matcher_of(sequence)
        self.tokens: list[int] = []
        self.kinds: list[Kind] = []
        self.chances: list[float] = []
        # A model has guessed the last of this many tokens, and has read all that come before it.
        self.modelled = 0
        self.sent = 0  # The step checks this many.

    def chance_of(self, count: int) -> float:
        """The chance that the first `count` tokens are all right."""
        return self.chances[count - 1] if count else 1

    def extend(self, guesses: Iterable[tuple[int, Kind]]) -> None:
        """Takes them for as long as they could be worth a row, and the grammar allows them."""
        first, chance = len(self.tokens), self.chance_of(len(self.tokens))
        for token, kind in guesses:
            chance *= self.acceptance(kind)
            if len(self.tokens) == self.room or token in self.request.stop_ids:
                break  # The row of a last token would draw nothing.
            if chance < self._least_chance and len(self.tokens) > first:
                break  # The first is kept however unlikely, since its outcome teaches for free.
            self.tokens.append(token)
            self.kinds.append(kind)
            self.chances.append(chance)
        if self.matcher and len(self.tokens) > first:
            self.cut(self.matcher.count_allowed(self.tokens))

    def cut(self, count: int) -> None:
        del self.tokens[count:], self.kinds[count:], self.chances[count:]


class Proposer:
    """A source of draft tokens. Whatever it proposes, the answers are the same."""

    def extend(self, drafts: Items[Draft]) -> None:
        """Adds to each draft what it expects to follow, if anything."""
        raise NotImplementedError

    def remove(self, sequence: Sequence, prompt_tokens: int) -> None:
        """The sequence has ended."""

    def forget_prefixes(self) -> None:
        """Keeps nothing of the sequences that have ended."""

    def restart(self) -> None:
        """Forgets all that it has computed, after a fault."""


class ModelProposer(Proposer):
    """One that runs a model, so that its time counts. Each call adds one token to each draft."""

    kind = Kind("model", 0, 0.8)  # That of any of its tokens, before it is drawn.
    is_ready = True
    has_chores = False  # Whether `do_chore` would bring it closer to being ready.
    reads_states = False  # A head needs the hidden states, so it cannot follow others' guesses.

    def backlog(self, sequence: Sequence) -> int:
        """The tokens that it would first have to read."""
        return 0

    def prepare(self, drafts: Items[Draft]) -> None:
        """Reads those tokens."""

    def wanted_states(self, sequence: Sequence, chunk: Chunk) -> int:
        """How many of the chunk's last rows it needs the hidden states of."""
        return 0

    def keep_states(self, sequence: Sequence, start: int, states: Floats) -> None:
        """Takes the hidden states of the sequence's tokens from `start` on."""

    def count_missed_step(self, seconds: float) -> None:
        """A step has run that it could have shortened, had it been ready."""

    def do_chore(self) -> None: ...
