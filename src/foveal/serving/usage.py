"""What one HTTP request has asked of the engines, however many submissions its route makes."""

from contextvars import ContextVar
from dataclasses import dataclass

from foveal.outputs import RequestOutput


@dataclass
class Usage:
    model: str = ""
    load_seconds: float = 0  # For which it waited while its model loaded.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    first_token_ts: float = 0

    def add(self, last: RequestOutput) -> None:
        self.prompt_tokens += len(last.prompt_token_ids)
        self.cached_tokens += last.num_cached_tokens
        self.output_tokens += last.metrics.num_generation_tokens
        times = self.first_token_ts, last.metrics.first_token_ts
        self.first_token_ts = min(filter(None, times), default=0)


# A stream adds to the usage of the context that it was made in.
USAGE = ContextVar[Usage | None]("usage", default=None)
