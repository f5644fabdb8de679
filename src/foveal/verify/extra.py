"""The packages that only `foveal verify` needs."""

import importlib.util

from foveal.errors import InputError
from foveal.utils.extras import needs_extra


def require_packages(*names: str) -> None:
    if not all(map(importlib.util.find_spec, names)):
        raise InputError(needs_extra("foveal verify", "verify"))
