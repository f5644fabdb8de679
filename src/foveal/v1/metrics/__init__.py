"""An import path that vLLM has."""
