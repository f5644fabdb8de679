"""Scores pairs of texts: with a cross-encoder, or by the cosine of their embeddings."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any

from foveal.errors import InputError
from foveal.outputs import RequestOutput, ScoringOutput, ScoringRequestOutput
from foveal.prompts.pooling import PoolingPrompts
from foveal.prompts.processor import Prompt
from foveal.requests.pooling import cosine, vector_of
from foveal.serving.pools import Pool, pool_of_chat
from foveal.utils import checks


class Pairs:
    """One query goes with every document, and several with one each."""

    def __init__(
        self,
        prompts: PoolingPrompts,
        queries: object,
        documents: object,
        tokenization: Mapping[str, Any] | None,
        cache_salt: str = "",
    ) -> None:
        self._prompts, self._tokenization, self._salt = prompts, tokenization, cache_salt
        firsts, seconds = _listed("the queries", queries), _listed("the documents", documents)
        if len(firsts) not in (1, len(seconds)):
            raise InputError(f"there are {len(firsts)} queries for {len(seconds)} documents")
        self._queries = len(firsts)
        self.pool: Pool = pool_of_chat([_message(each) for each in firsts + seconds])
        self.prepares: list[Callable[[], Prompt]]
        if prompts.pooling.is_cross_encoder:
            pairs = zip(firsts * (len(seconds) // len(firsts)), seconds, strict=True)
            self.prepares = [partial(prompts.from_pair, *pair, tokenization) for pair in pairs]
        else:
            self.prepares = [partial(self._prepare, each) for each in firsts + seconds]

    def scores(self, outputs: Sequence[RequestOutput]) -> list[ScoringRequestOutput]:
        """`outputs` are those of `prepares`, in order. A score is returned for each document."""

        def scored(
            output: RequestOutput, score: float, before: Sequence[int] = ()
        ) -> ScoringRequestOutput:
            ids = [*before, *output.prompt_token_ids]
            return ScoringRequestOutput(
                output.request_id, ScoringOutput(score), ids, output.num_cached_tokens
            )

        if self._prompts.pooling.is_cross_encoder:
            return [scored(output, float(vector_of(output)[0])) for output in outputs]
        pairs = zip(cycle(outputs[: self._queries]), outputs[self._queries :])
        return [scored(d, cosine(vector_of(q), vector_of(d)), q.prompt_token_ids) for q, d in pairs]

    def _prepare(self, given: object) -> Prompt:
        prompts = self._prompts
        if isinstance(given, str):
            return prompts.from_prompt(
                {"prompt": given, "cache_salt": self._salt}, None, self._tokenization
            )
        return prompts.from_chat(
            [_message(given)], prompts.chat_options, None, self._tokenization, self._salt
        )


def _listed(name: str, given: object) -> list[Any]:
    if not (listed := [given] if isinstance(given, str | Mapping) else checks.items(name, given)):
        raise InputError(f"{name} are an empty list")
    return listed


def _message(given: object) -> dict[str, Any]:
    """Beside a string, vLLM takes the parts of a message under `content`."""
    if isinstance(given, str):
        return {"role": "user", "content": given}
    return {"role": "user", **checks.mapping("a query or a document", given, ["content"])}
