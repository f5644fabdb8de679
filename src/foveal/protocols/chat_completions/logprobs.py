"""Logprobs in the shapes of the two APIs."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from foveal.outputs import Logprob, Logprobs
from foveal.prompts.tokenizer import Tokenizer
from foveal.sampling_params import SamplingParams

FLOOR = -9999.0  # JSON has no infinity.


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, as_ids: bool) -> None:
        self._bytes = tokenizer.token_bytes
        self._as_ids = as_ids
        self._spelled: dict[int, dict[str, Any]] = {}  # A cache, since long replies repeat tokens.

    def for_chat(self, rows: Iterable[Logprobs], params: SamplingParams) -> dict[str, Any]:
        def entry(token: int, scored: Logprob) -> dict[str, Any]:
            if token not in self._spelled:
                # `bytes` is exact even where a token is part of a character, and its text U+FFFD.
                self._spelled[token] = {"token": self._name(token), "bytes": (*self._bytes(token),)}
            return self._spelled[token] | {"logprob": _floored(scored)}

        def listed(row: Logprobs) -> list[dict[str, Any]]:
            if params.logprob_token_ids:
                return [entry(*item) for item in row.items()]
            ranked = sorted(row.items(), key=lambda item: item[1].rank or 0)
            return [entry(*item) for item in ranked[: params.logprobs]]

        chosen = ((next(iter(row.items())), row) for row in rows)
        return {"content": [entry(*item) | {"top_logprobs": listed(r)} for item, r in chosen]}

    def for_completion(
        self, ids: Sequence[int], rows: Sequence[Logprobs | None], offset: int
    ) -> tuple[dict[str, Any], int]:
        """Returns a completion's `logprobs`, and the text offset of the next token."""
        names = [self._name(token) for token in ids]
        *offsets, end = accumulate(map(len, names), initial=offset)
        chosen = (row and _floored(row[token]) for token, row in zip(ids, rows, strict=True))
        return {
            "tokens": names,
            "token_logprobs": list(chosen),
            "top_logprobs": [row and self._by_name(row) for row in rows],
            "text_offset": offsets,
        }, end

    def for_prompt(self, rows: Iterable[Logprobs | None]) -> list[Any]:
        def entry(scored: Logprob) -> dict[str, Any]:
            spelled = {"rank": scored.rank, "decoded_token": scored.decoded_token}
            return {"logprob": _floored(scored), **spelled}

        return [row and {token: entry(scored) for token, scored in row.items()} for row in rows]

    def _by_name(self, row: Logprobs) -> dict[str, float]:
        """Keys a row by token text. If several tokens have the same text, the first one wins."""
        named: dict[str, float] = {}
        for token, scored in row.items():
            named.setdefault(self._name(token), _floored(scored))
        return named

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._bytes(token).decode(errors="replace")


def _floored(scored: Logprob) -> float:
    return scored.logprob if scored.logprob > FLOOR else FLOOR
