"""What an engine tells whoever keeps its statistics."""

from foveal.outputs import FinishReason, RequestMetrics


class Observer:
    """Each method is called on the engine's thread, and so must be quick."""

    def step(self, tokens: int) -> None: ...

    def first_token(self, metrics: RequestMetrics, prompt_tokens: int, cached: int) -> None: ...

    def token(self, gap: float | None) -> None:
        """`gap` is the time since the same choice's token before, if it had one."""

    def draft(self, tokens: int, accepted: int) -> None: ...

    def finish(
        self, reason: FinishReason, metrics: RequestMetrics, prompt_tokens: int, tokens: int
    ) -> None:
        """Is called once for each choice."""

    def request(self, choices: int, max_tokens: int | None, longest: int) -> None:
        """Is called when a request's last choice has ended."""
