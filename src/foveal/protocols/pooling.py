"""/v1/embeddings, /score and /rerank"""

import base64
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, Field

from foveal.errors import InputError
from foveal.outputs import RequestOutput
from foveal.pooling_params import PoolingParams
from foveal.prompts.processor import Prompt
from foveal.protocols.bodies import Conversation, Items, Queued
from foveal.protocols.conversations import prepare_chat
from foveal.protocols.endpoint import Endpoint, place_of
from foveal.protocols.errors import APIError
from foveal.protocols.openai_tokens import text_of
from foveal.protocols.served import ServedModel
from foveal.requests.pooling import vector_of
from foveal.serving.pools import pool_of_chat, pool_of_text
from foveal.serving.scoring import Pairs
from foveal.utils import checks

Scored = str | dict[str, Any]


class PoolingBody(Queued):
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize", "activation")
    )
    # These are vLLM's. Foveal has just the behaviour that these values ask for.
    truncation_side: Literal["right"] = "right"
    padding: Literal["do_not_pad"] = "do_not_pad"


class EmbeddingBody(PoolingBody, Conversation):
    input: str | Items[int] | Items[str] | Items[Items[int]] | None = Field(
        None, union_mode="smart"
    )
    messages: Items[dict[str, Any]] = []
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "little"


class PairsBody(PoolingBody):
    max_tokens_per_query: Literal[0] = 0
    max_tokens_per_doc: Literal[0] = 0
    instruction: Literal[""] = ""


class ScoreBody(PairsBody):
    text_1: Scored | Items[Scored] = Field(
        validation_alias=AliasChoices("text_1", "data_1", "queries")
    )
    text_2: Scored | Items[Scored] = Field(
        validation_alias=AliasChoices("text_2", "data_2", "documents", "items")
    )


class RerankBody(PairsBody):
    query: Scored
    documents: Items[Scored]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True


class Pooled(Endpoint):
    def _frame(self, outputs: Sequence[RequestOutput]) -> dict[str, Any]:
        tokens = sum(len(output.prompt_token_ids) for output in outputs)
        usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        return {
            "id": self.id,
            "object": "list",
            "created": self.created,
            "model": self.model,
            "usage": usage,
        }

    def _use(self, body: PoolingBody, dimensions: int | None = None) -> None:
        with checks.about("dimensions"):
            params = PoolingParams(dimensions=dimensions, use_activation=body.use_activation)
        self.params = self._served.client.builder.checked(params)


class Embeddings(Pooled):
    ID_PREFIX = "embd"
    body: EmbeddingBody

    def __init__(self, served: ServedModel, body: EmbeddingBody, request_id: str | None) -> None:
        super().__init__(served, body, request_id)
        self._prompts = served.client.pooling_prompts(embeds=True)
        self._use(body, body.dimensions)
        if (body.input in (None, [])) == (not body.messages):
            raise APIError("give either input or messages", "input")
        if body.messages:
            if "add_generation_prompt" not in body.model_fields_set:
                is_usual = self._prompts.pooling.adds_generation_prompt
                body.add_generation_prompt = is_usual and not body.continue_final_message
            self.prepares = [partial(prepare_chat, served, body, self._prompts)]
            self.pool = pool_of_chat(body.messages)
            return
        given: Any = body.input
        self._inputs = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        self.prepares = [partial(self._prepare, place) for place in range(len(self._inputs))]
        self.pool = pool_of_text(sum(map(len, self._inputs)))

    def reply(self, outputs: Sequence[RequestOutput]) -> dict[str, Any]:
        data = [
            {"index": place, "object": "embedding", "embedding": self._encoded(output)}
            for place, output in enumerate(sorted(outputs, key=place_of))
        ]
        return self._frame(outputs) | {"data": data}

    def _encoded(self, output: RequestOutput) -> object:
        body, vector = self.body, vector_of(output)
        if body.encoding_format == "float":
            return vector.tolist()
        dtype = np.dtype(body.embed_dtype).newbyteorder(body.endianness)
        return base64.b64encode(vector.astype(dtype).tobytes()).decode()

    def _prepare(self, place: int) -> Prompt:
        body, given = self.body, self._inputs[place]
        try:
            if (
                isinstance(given, list)
                and body.add_special_tokens is not False
                and self._prompts.lacks_special_tokens(given)
            ):
                given = text_of(given)
            key = "prompt" if isinstance(given, str) else "prompt_token_ids"
            fields = {key: given, "cache_salt": body.cache_salt}
            return self._prompts.from_prompt(fields, None, body.tokenization)
        except InputError as error:
            raise APIError(
                f"input {place}: {error}" if self._inputs[1:] else str(error), "input"
            ) from None


class Scoring(Pooled):
    def _pair(self, body: PairsBody, queries: object, documents: object) -> None:
        prompts = self._served.client.pooling_prompts(embeds=False)
        self._use(body)
        self._pairs = Pairs(prompts, queries, documents, body.tokenization, body.cache_salt)
        self.prepares, self.pool = self._pairs.prepares, self._pairs.pool

    def _scores(self, outputs: Sequence[RequestOutput]) -> list[float]:
        return [each.outputs.score for each in self._pairs.scores(sorted(outputs, key=place_of))]


class Score(Scoring):
    ID_PREFIX = "score"

    def __init__(self, served: ServedModel, body: ScoreBody, request_id: str | None) -> None:
        super().__init__(served, body, request_id)
        self._pair(body, body.text_1, body.text_2)

    def reply(self, outputs: Sequence[RequestOutput]) -> dict[str, Any]:
        scores = enumerate(self._scores(outputs))
        return self._frame(outputs) | {
            "data": [{"index": i, "object": "score", "score": s} for i, s in scores]
        }


class Rerank(Scoring):
    ID_PREFIX = "rerank"
    body: RerankBody

    def __init__(self, served: ServedModel, body: RerankBody, request_id: str | None) -> None:
        super().__init__(served, body, request_id)
        # Cohere's and Jina's clients may send a text as an object.
        self._documents = [
            d["text"] if isinstance(d, dict) and [*d] == ["text"] else d for d in body.documents
        ]
        self._pair(body, body.query, self._documents)

    def reply(self, outputs: Sequence[RequestOutput]) -> dict[str, Any]:
        ranked = sorted(enumerate(self._scores(outputs)), key=lambda pair: -pair[1])
        results = [
            {"index": index, "relevance_score": score, **self._shown(self._documents[index])}
            for index, score in ranked[: self.body.top_n or None]
        ]
        return self._frame(outputs) | {"results": results}

    def _shown(self, document: Any) -> dict[str, Any]:
        shown = (
            {"text": document}
            if isinstance(document, str)
            else {"multi_modal": document["content"]}
        )
        return {"document": shown} if self.body.return_documents else {}
