"""The import paths that vLLM has."""
