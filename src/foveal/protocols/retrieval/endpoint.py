"""/v1/embeddings, /score and /rerank"""

import base64
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from foveal.errors import InputError
from foveal.outputs import RequestOutput
from foveal.pooling_params import PoolingParams
from foveal.prompts.pooling import PoolingPrompts
from foveal.prompts.processor import Prompt
from foveal.protocols.bodies import Conversation, Prompting
from foveal.protocols.conversations import prepare_chat
from foveal.protocols.endpoint import Endpoint, place_of
from foveal.protocols.errors import APIError
from foveal.protocols.retrieval.body import (
    EmbeddingBody,
    PairsBody,
    PoolingBody,
    RerankBody,
    ScoreBody,
)
from foveal.protocols.served import ServedModel
from foveal.requests.pooling import vector_of
from foveal.serving.pools import pool_of_chat, pool_of_text
from foveal.serving.scoring import Pairs
from foveal.utils import checks
from foveal.utils.extras import needs_extra

CHAT_FIELDS = Conversation.model_fields.keys() - Prompting.model_fields.keys()
SEND_TEXT = "LangChain sends text instead if it is given check_embedding_ctx_length=False"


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

    def _use(self, body: PoolingBody) -> None:
        with checks.about("dimensions"):
            params = PoolingParams(dimensions=body.dimensions, use_activation=body.use_activation)
        self.params = self._served.client.builder.checked(params)
        if body.truncate is False and body.truncate_prompt_tokens is not None:
            raise APIError("truncate is off, but truncate_prompt_tokens is given", "truncate")
        if body.truncate is not False and body.truncate_prompt_tokens is None:
            flag = self._served.options.truncate_prompt_tokens
            body.truncate_prompt_tokens = flag or (-1 if body.truncate else None)

    def _named(self, name: str, param: str | None, prepare: Callable[[], Prompt]) -> Prompt:
        """An error tells which of several texts is at fault."""
        try:
            return prepare()
        except InputError as error:
            message = f"{name}: {error}" if len(self.prepares) > 1 else str(error)
            raise APIError(message, param or error.param) from None


class Embeddings(Pooled):
    ID_PREFIX = "embd"
    body: EmbeddingBody

    def __init__(self, served: ServedModel, body: EmbeddingBody, request_id: str | None) -> None:
        super().__init__(served, body, request_id)
        self._prompts = served.client.pooling_prompts(embeds=True)
        self._use(body)
        if body.prompt_name:
            with checks.about("prompt_name"):
                self._prompts = self._prompts.with_prompt(body.prompt_name)
        if (body.input in (None, [])) == (not body.messages):
            raise APIError("give either input or messages", "input")
        if body.messages:
            if "add_generation_prompt" not in body.model_fields_set:
                is_usual = self._prompts.pooling.adds_generation_prompt
                body.add_generation_prompt = is_usual and not body.continue_final_message
            self.prepares = [partial(prepare_chat, served, body, self._prompts)]
            self.pool = pool_of_chat(body.messages)
            return
        for name, value in body.model_dump(include=CHAT_FIELDS, exclude_defaults=True).items():
            if value:
                raise APIError(f"{name} applies only to messages, and not to input", name)
        given: Any = body.input
        self._inputs = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        is_openai = cache(self._has_openai_ids)  # It runs once, on the thread that prepares.
        self.prepares = [
            partial(self._named, f"input {place}", "input", partial(self._prepare, each, is_openai))
            for place, each in enumerate(self._inputs)
        ]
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

    def _has_openai_ids(self) -> bool:
        body = self.body
        if isinstance(self._inputs[0], str) or body.add_special_tokens is False:
            return False
        return self._served.options.openai_token_ids or _are_openai_ids(body.input, self._prompts)

    def _prepare(self, given: Any, is_openai: Callable[[], bool]) -> Prompt:
        given = _text_of_openai_ids(given) if is_openai() else given
        key = "prompt" if isinstance(given, str) else "prompt_token_ids"
        fields = {key: given, "cache_salt": self.body.cache_salt}
        return self._prompts.from_prompt(fields, None, self.body.tokenization)


class Scoring(Pooled):
    def _pair(self, body: PairsBody, queries: object, documents: object) -> None:
        prompts = self._served.client.pooling_prompts(embeds=False)
        self._use(body)
        own = body.max_tokens_per_query, body.max_tokens_per_doc, body.instruction
        pairs = Pairs(prompts, queries, documents, body.tokenization, body.cache_salt, *own)
        self._pairs, self.pool = pairs, pairs.pool
        self.prepares = [
            partial(self._named, name, None, prepare)
            for name, prepare in zip(pairs.names, pairs.prepares, strict=True)
        ]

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


class CohereRerank(Rerank):
    """Its scores lie from 0 to 1. A cross-encoder's have been through a sigmoid."""

    def _scores(self, outputs: Sequence[RequestOutput]) -> list[float]:
        scores = super()._scores(outputs)
        if self._served.client.builder.require_pooling().pooling.is_cross_encoder:
            return scores
        return [min(max((1 + cosine) / 2, 0.0), 1.0) for cosine in scores]


def _are_openai_ids(given: Any, prompts: PoolingPrompts) -> bool:
    """`given` is a list of ids, or of such lists. Raises unless it is certain whose they are.

    LangChain sends OpenAI's token ids in the place of a text to embed.
    Special tokens show that they are the model's, and an id that it lacks shows that they are not.
    A request has one tokenizer, so one such id tells for all its inputs.
    """
    is_flat = isinstance(given[0], int)
    if prompts.adds_special_tokens:
        inputs = [given] if is_flat else given
        doubtful = [ids for ids in inputs if not prompts.has_special_tokens(ids)]
    else:
        doubtful = [] if is_flat else given  # LangChain always sends a list of lists.
    if doubtful and not any(map(prompts.has_foreign_id, doubtful)):
        raise InputError(
            "these token ids have no special tokens around them, so they could be the model's or "
            f"OpenAI's. If they are the model's, set add_special_tokens to false. {SEND_TEXT}. Or "
            "start the server with --openai-token-ids, to read all ids as OpenAI's"
        )
    return bool(doubtful)


def _text_of_openai_ids(ids: list[int]) -> str:
    """Raises unless OpenAI's tokenizer gives just these ids for some text."""
    encoding = _encoding()
    try:
        text: str = encoding.decode(ids, errors="strict")
    except (KeyError, ValueError, OverflowError):
        text = ""
    if encoding.encode_ordinary(text) != ids:
        raise _unreadable("no text has these ids in cl100k_base")
    return text


@cache
def _encoding() -> Any:
    try:
        import tiktoken

        return tiktoken.get_encoding("cl100k_base")
    except ImportError:
        raise _unreadable(needs_extra("that", "langchain")) from None
    except (OSError, ValueError) as error:
        raise _unreadable("tiktoken could not download their vocabulary") from error


def _unreadable(cause: str) -> InputError:
    return InputError(
        f"these token ids are not the model's, and cannot be read as OpenAI's: {cause}. "
        f"{SEND_TEXT}. The model's own ids are taken as they are if add_special_tokens is false"
    )
