"""The engines that are compared, each as the commands that start its servers."""

import re
import shlex
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import foveal
from benchmarks.common.workloads import MODEL_KEYS
from foveal.backends.native import chosen_isa
from foveal.errors import InputError
from foveal.utils import checks

FOVEAL = "Foveal"
SERVE = "-m foveal serve {model} --host 127.0.0.1 --port {port} --num-threads {threads}"
SETTING = re.compile(r"[A-Z_][A-Z0-9_]*=")


@dataclass(frozen=True)
class Engine:
    name: str
    commands: Mapping[str, list[str]]  # By the model's key. The words hold placeholders.
    env: Mapping[str, str]
    version: str
    note: str = ""
    isa: str | None = None  # Only Foveal and its variants have one.

    def command(self, key: str, model: Path, port: int, threads: int) -> list[str]:
        values = {
            "model": model,
            "port": port,
            "threads": threads,
            "benchmarks": Path(__file__).parents[1],
        }
        # Not `format`, since a flag may take JSON.
        placeholder = re.compile(rf"\{{({'|'.join(values)})\}}")
        return [
            placeholder.sub(lambda found: str(values[found[1]]), word)
            for word in self.commands[key]
        ]


def foveal_engine(name: str = FOVEAL, settings: str = "") -> Engine:
    """As in a shell, the settings are environment variables and then flags."""
    flags, env = shlex.split(settings), {}
    while flags and SETTING.match(flags[0]):
        variable, _, env[variable] = flags.pop(0).partition("=")
    command = [sys.executable, *SERVE.split(), "--disable-uvicorn-access-log", *flags]
    return Engine(
        name,
        dict.fromkeys(MODEL_KEYS.values(), command),
        env,
        foveal.__version__,
        f"With `{settings}`." if settings else "",
        env.get("FOVEAL_ISA") or chosen_isa(),
    )


def foveal_variant(text: str) -> Engine:
    name, _, settings = (part.strip() for part in text.partition(":"))
    if not re.fullmatch(r"[\w.-]+", name) or not settings:
        raise InputError(f"a variant is written like 'avx2: FOVEAL_ISA=avx2', not {text!r}")
    return foveal_engine(f"{FOVEAL}-{name}", settings)


def load_peers(path: Path) -> list[Engine]:
    try:
        tables = tomllib.loads(path.read_text())
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    return [_peer(name, table) for name, table in tables.items()]


def _peer(name: str, table: Any) -> Engine:
    table = checks.mapping(name, table, ["commands", "env", "version", "note"])
    commands = checks.mapping(f"{name}.commands", table.get("commands"), MODEL_KEYS.values())
    if not commands:
        raise InputError(f"{name} has no commands")
    for key, command in commands.items():
        if "{port}" not in checks.string(f"{name}.commands.{key}", command):
            raise InputError(f"{name}.commands.{key} must listen on {{port}}")
    env = checks.mapping(f"{name}.env", table.get("env"))
    return Engine(
        name,
        {key: shlex.split(command) for key, command in commands.items()},
        {key: checks.string(f"{name}.env.{key}", value) for key, value in env.items()},
        checks.string(f"{name}.version", table.get("version")),
        checks.string(f"{name}.note", table.get("note", "")),
    )
