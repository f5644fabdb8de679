"""OpenAI's API without HTTP: from bodies to requests, and from outputs to replies."""
