"""The engines that are compared, each as the commands that start its servers."""

import re
import shlex
import tomllib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from benchmarks.common.servers import (
    NO_ACCESS_LOG,
    NO_DRAFTS,
    SERVE,
    Server,
    ServerFailure,
    filled,
    started,
)
from benchmarks.common.workloads import MODEL_KEYS
from foveal import InputError
from foveal.backends.native import chosen_isa
from foveal.utils import system
from foveal.version import BUILD

FOVEAL = "Foveal"
FOLDER = Path(__file__).parents[1]
SETTING = re.compile(r"[A-Z_][A-Z0-9_]*=")


class Engine(BaseModel, extra="forbid"):
    """But for its name and its instruction set, it is a table in the file of peers."""

    name: str
    commands: dict[Literal[*MODEL_KEYS.values()], Annotated[str, Field(pattern=r"\{port\}")]]
    env: dict[str, str] = {}
    version: str
    note: str = ""
    isa: str | None = None  # Only Foveal and its variants have one.

    def started(self, model: str, path: Path, **options: Any) -> AbstractContextManager[Server]:
        if (command := self.commands.get(MODEL_KEYS[model])) is None:
            raise ServerFailure("it has no command for this model")
        values = {"{model}": path, "{threads}": system.kernel_threads(), "{benchmarks}": FOLDER}
        return started(filled(shlex.split(command), values), self.env, **options)

    def describe(self) -> dict[str, Any]:
        """Results are made to be published, so they name no folder."""
        return dict(self) | {
            name: {key: re.sub(r"/[^\s:]*/", "", text) for key, text in table.items()}
            for name, table in (("commands", self.commands), ("env", self.env))
        }


def all_engines(variants: Sequence[str] | None, peers: Path | None) -> list[Engine]:
    engines = [
        foveal_engine(),
        *map(_variant, variants or []),
        *(read_peers(peers) if peers else []),
    ]
    names = [engine.name for engine in engines]
    if len(set(names)) < len(names):
        raise InputError(f"the engines' names must differ: {', '.join(names)}")
    return engines


def foveal_engine(name: str = FOVEAL, settings: str = "", drafts: bool = False) -> Engine:
    """As in a shell, the settings are environment variables and then flags.

    Drafts are off unless asked for, since the answer to a random prompt soon repeats itself.
    """
    flags, env = shlex.split(settings), {}
    while flags and SETTING.match(flags[0]):
        variable, _, env[variable] = flags.pop(0).partition("=")
    flags = flags if drafts else [NO_DRAFTS, *flags]
    command = shlex.join([*SERVE, "{model}", "--num-threads={threads}", NO_ACCESS_LOG, *flags])
    note, isa = f"With `{settings}`." if settings else "", env.get("FOVEAL_ISA") or chosen_isa()
    commands = dict.fromkeys(MODEL_KEYS.values(), command)
    return Engine(name=name, commands=commands, env=env, version=BUILD, note=note, isa=isa)


def _variant(text: str) -> Engine:
    name, _, settings = (part.strip() for part in text.partition(":"))
    if not re.fullmatch(r"[\w.-]+", name) or not settings:
        raise InputError(f"a variant is written like 'avx2: FOVEAL_ISA=avx2', not {text!r}")
    return foveal_engine(f"{FOVEAL}-{name}", settings)


def read_peers(path: Path) -> list[Engine]:
    try:
        tables = tomllib.loads(path.read_text())
        return [Engine(name=name, isa=None, **table) for name, table in tables.items()]
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
