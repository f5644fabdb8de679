"""A comparison's raw measurements, and their JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from foveal.errors import InputError

# Keys may be added within a version. It rises when one is removed, or changes its meaning.
FORMAT_VERSION = 1

Record = dict[str, Any]


@dataclass
class Results:
    date: str
    processor: str
    threads: int
    isa: str  # The one that Foveal chooses.
    workloads: list[str]
    engines: list[Record]  # name, version, note, commands, env, and isa unless it is a peer
    limits: list[Record] = field(default_factory=list)  # isa, flops, bandwidth
    servers: list[Record] = field(default_factory=list)  # engine, model, ready, peak_resident
    rounds: list[Record] = field(default_factory=list)  # engine, workload, and a Round's fields
    blanks: list[Record] = field(default_factory=list)  # engine, workload, reason

    def save(self, path: Path) -> None:
        # A run that is cut short leaves a whole file.
        partial = path.with_suffix(".partial")
        contents = {"format_version": FORMAT_VERSION, **asdict(self)}
        partial.write_text(json.dumps(contents, indent=1) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            contents = json.loads(path.read_text())
            if (version := contents.pop("format_version")) != FORMAT_VERSION:
                raise ValueError(f"its format is version {version}, not {FORMAT_VERSION}")
            return cls(**contents)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} holds no results: {error}") from error
