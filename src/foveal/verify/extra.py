"""The packages that only `foveal verify` needs."""

import importlib.util

from foveal.errors import InputError


def require_packages(*names: str) -> None:
    if not all(map(importlib.util.find_spec, names)):
        raise InputError(f"foveal verify needs {' and '.join(names)}, from the extra `verify`")
