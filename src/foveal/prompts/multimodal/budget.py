"""`max_image_tokens`: one limit on an image's tokens, whatever a family calls its own options."""

import bisect
import math
from typing import Any, NamedTuple

from foveal.errors import InputError
from foveal.media.resizing import Size
from foveal.models.processor import Processor

NAME = "max_image_tokens"
LOW_DETAIL_TOKENS = 256
LEVELS = range(1, 1 << 17)


class Budget(NamedTuple):
    tokens: int | None = None
    is_low_detail: bool = False  # This is best effort: a family goes as low as it can.

    def require(self, tokens: int) -> None:
        if self.tokens and tokens > self.tokens:
            raise InputError(f"it takes at least {tokens} tokens, but {NAME} is {self.tokens}")

    def fit(self, processor: Processor, options: Any, size: Size | None) -> Any:
        """Returns the most detailed options that keep an image of this size within the budget."""

        def tokens(chosen: Any) -> int:
            return processor.slots("image", processor.dummy(chosen, size))

        most = min(self.tokens or math.inf, LOW_DETAIL_TOKENS if self.is_low_detail else math.inf)
        if most == math.inf or tokens(options) <= most:
            return options
        level = bisect.bisect_right(
            LEVELS, most, key=lambda n: tokens(processor.coarser(options, n))
        )
        options = processor.coarser(options, max(level, 1))
        self.require(tokens(options))
        return options
