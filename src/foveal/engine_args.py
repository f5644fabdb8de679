"""`EngineArgs` and `AsyncEngineArgs`: `LLM`'s keywords as vLLM's dataclasses."""

import argparse
import os
from dataclasses import dataclass, fields, make_dataclass
from typing import TYPE_CHECKING, Any, Self

from foveal.flags import MODEL_HELP, add_engine_flags
from foveal.options import EngineOptions

# vLLM's `EngineArgs` keeps statistics by default, though its `LLM` does not.
_DEFAULTS = {
    **dict.fromkeys(EngineOptions.keywords()),
    **{entry.name: entry.default for entry in fields(EngineOptions) if entry.metadata},
    "disable_log_stats": False,
}

if TYPE_CHECKING:
    _Keywords = Any
else:
    _Keywords = make_dataclass("_Keywords", [(k, Any, v) for k, v in _DEFAULTS.items()], init=False)


@dataclass(init=False, repr=False)
class EngineArgs(_Keywords):  # type: ignore[misc]
    """A dataclass with a field for each of `LLM`'s keywords. Values are checked as it loads."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        EngineOptions.require_known(options.keys() - {entry.name for entry in fields(self)})
        self.__dict__.update(options, model=model)

    def __repr__(self) -> str:
        given = (
            f"{k}={v!r}" for k, v in vars(self).items() if v is not getattr(type(self), k, None)
        )
        return f"{type(self).__name__}({', '.join(given)})"

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser.add_argument("--model", help=MODEL_HELP)
        add_engine_flags(parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{f.name: getattr(args, f.name) for f in fields(cls) if f.name in args})


@dataclass(init=False, repr=False)
class AsyncEngineArgs(EngineArgs):
    enable_log_requests: bool = False
