"""How long an idle model stays loaded, in Ollama's notation."""

import math
import re
import reprlib
from contextlib import suppress

from foveal.errors import InputError
from foveal.utils import checks

UNITS = {"h": 3600, "ms": 1e-3, "m": 60, "s": 1, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
PART = rf"(\d{{1,20}}(?:\.\d{{0,20}})?|\.\d{{1,20}})({'|'.join(UNITS)})"


def seconds_of(value: object) -> float | None:
    """Reads 300, "300", "5m" or "1h30m". A negative time means for ever."""
    if value is None or value == "":
        return None
    seconds = math.nan
    if isinstance(value, str) and re.fullmatch(rf"-?(?:{PART}){{1,8}}", value):
        seconds = sum(float(number) * UNITS[unit] for number, unit in re.findall(PART, value))
        seconds *= -1 if value.startswith("-") else 1
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            seconds = float(value)
    if math.isnan(seconds):
        with checks.about("keep_alive"):
            raise InputError(
                f"keep_alive must be seconds, or a time such as 5m or 1h, not {reprlib.repr(value)}"
            )
    return math.inf if seconds < 0 else seconds
