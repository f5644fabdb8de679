from foveal.protocols.retrieval.body import EmbeddingBody as EmbeddingBody
from foveal.protocols.retrieval.endpoint import Embeddings as Embeddings
