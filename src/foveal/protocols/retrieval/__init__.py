"""Embeddings, scores and reranking, in the APIs of OpenAI, vLLM, Cohere, Jina, Voyage and TEI."""
