"""Scores pairs of texts: with a cross-encoder, or by the cosine of their embeddings."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import cycle
from typing import Any

from foveal.errors import InputError
from foveal.outputs import RequestOutput, ScoringOutput, ScoringRequestOutput
from foveal.prompts.pooling import PoolingPrompts
from foveal.prompts.processor import Prompt
from foveal.prompts.reranker import RerankerPrompts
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
        max_tokens_per_query: int = 0,
        max_tokens_per_doc: int = 0,
        instruction: str = "",
    ) -> None:
        self._prompts, self._tokenization, self._salt = prompts, tokenization, cache_salt
        firsts, seconds = _listed("the queries", queries), _listed("the documents", documents)
        if len(firsts) not in (1, len(seconds)):
            raise InputError(f"there are {len(firsts)} queries for {len(seconds)} documents")
        self._queries = len(firsts)
        self.pool: Pool = pool_of_chat([_message(each) for each in firsts + seconds])
        self.prepares: list[Callable[[], Prompt]]
        self.names = [f"document {place}" for place in range(len(seconds))]  # For their errors.
        if isinstance(prompts, RerankerPrompts):
            if instruction:
                prompts.require_instruction(instruction)
            options = (
                (max_tokens_per_query, max_tokens_per_doc),
                instruction,
                tokenization,
                cache_salt,
            )
            self.prepares = [
                partial(prompts.from_texts, query, document, *options)
                for query, document in zip(cycle(firsts), seconds)
            ]
            self.names = [f"the query with {name}" for name in self.names]
        elif instruction:
            with checks.about("instruction"):
                raise InputError("instruction is for a reranker that has a chat template")
        elif prompts.pooling.is_cross_encoder:
            prompt = prompts.pooling.prompt
            halves = [cache(partial(self._half, prompt, q, max_tokens_per_query)) for q in firsts]
            self.prepares = [
                partial(self._pair, query, partial(self._half, "", document, max_tokens_per_doc))
                for query, document in zip(cycle(halves), seconds)
            ]
            self.names = [f"the query with {name}" for name in self.names]
        else:
            self.prepares = [partial(self._alone, each, max_tokens_per_query) for each in firsts]
            self.prepares += [partial(self._alone, each, max_tokens_per_doc) for each in seconds]
            self.names[:0] = [f"query {place}" for place in range(len(firsts))]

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

    def _half(self, prompt: str, given: object, most: int) -> list[int]:
        text = prompt + checks.string("a query or a document", given)
        return self._prompts.half_of_pair(text, most, self._tokenization)

    def _pair(self, query: Callable[[], list[int]], document: Callable[[], list[int]]) -> Prompt:
        return self._prompts.from_pair(query(), document(), self._tokenization, self._salt)

    def _alone(self, given: object, most: int) -> Prompt:
        prompts, kwargs = self._prompts, self._prompts.limited(self._tokenization, most)
        if isinstance(given, str):
            return prompts.from_prompt({"prompt": given, "cache_salt": self._salt}, None, kwargs)
        return prompts.from_chat([_message(given)], prompts.chat_options, None, kwargs, self._salt)


def _listed(name: str, given: object) -> list[Any]:
    if not (listed := [given] if isinstance(given, str | Mapping) else checks.items(name, given)):
        raise InputError(f"{name} are an empty list")
    return listed


def _message(given: object) -> dict[str, Any]:
    """Beside a string, vLLM takes the parts of a message under `content`."""
    if isinstance(given, str):
        return {"role": "user", "content": given}
    return {"role": "user", **checks.mapping("a query or a document", given, ["content"])}
