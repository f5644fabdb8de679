"""The language models that families share."""
