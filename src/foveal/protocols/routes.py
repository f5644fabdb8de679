"""The routes that run the model, for the server and for a batch job."""

from collections.abc import Callable
from typing import Any, NamedTuple

from foveal.protocols.bodies import ChatBody, CompletionBody, Envelope
from foveal.protocols.chat_completions.chat import Chat
from foveal.protocols.chat_completions.completions import Completions
from foveal.protocols.endpoint import Endpoint
from foveal.protocols.messages.body import MessagesBody
from foveal.protocols.messages.endpoint import Messages
from foveal.protocols.responses.body import ResponsesBody
from foveal.protocols.responses.endpoint import Responses
from foveal.protocols.retrieval.body import CohereRerankBody, EmbeddingBody, RerankBody, ScoreBody
from foveal.protocols.retrieval.endpoint import CohereRerank, Embeddings, Rerank, Score
from foveal.protocols.served import ServedModel


class Route(NamedTuple):
    body: type[Envelope]
    endpoint: Callable[[ServedModel, Any, str | None], Endpoint]
    summary: str


CHAT = Route(ChatBody, Chat, "Answer a chat")
COMPLETIONS = Route(CompletionBody, Completions, "Complete a raw prompt")
EMBEDDINGS = Route(EmbeddingBody, Embeddings, "Embed texts, or a chat with images")
SCORE = Route(ScoreBody, Score, "Score pairs of texts")
RERANK = Route(RerankBody, Rerank, "Rank documents for a query")
ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETIONS,
    "/v1/responses": Route(ResponsesBody, Responses, "Answer in OpenAI's Responses API"),
    "/v1/messages": Route(MessagesBody, Messages, "Answer in Anthropic's Messages API"),
    "/v1/embeddings": EMBEDDINGS,
    **dict.fromkeys(("/score", "/v1/score"), SCORE),
    **dict.fromkeys(("/rerank", "/v1/rerank"), RERANK),
    "/v2/rerank": Route(CohereRerankBody, CohereRerank, "Rank documents in Cohere's API"),
}


def route_by_fields(served: ServedModel, fields: dict[str, Any]) -> Route:
    """SageMaker sends every request to /invocations, so only its fields tell what it is."""
    if not served.client.builder.pooling:
        return CHAT if "messages" in fields else COMPLETIONS
    if fields.keys() & {"text_1", "data_1", "queries"}:
        return SCORE
    return RERANK if "query" in fields else EMBEDDINGS
