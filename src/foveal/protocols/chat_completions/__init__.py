"""OpenAI's Chat Completions API, and the Completions API for raw prompts."""
