"""The spellings of flags that vLLM takes beyond argparse's."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

__all__ = ["FlexibleArgumentParser"]


class FlexibleArgumentParser(argparse.ArgumentParser):
    """For scripts that build their command line with `EngineArgs.add_cli_args`."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(
            respelled(sys.argv[1:] if args is None else args), namespace
        )


def respelled(words: Sequence[str]) -> list[str]:
    """Turns `--a_b` into `--a-b`, and `--flag.key value` into `--flag '{"key": value}'`."""
    result: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            return [*result, word, *rest]
        if not (
            match := re.fullmatch(r"(--[\w-]+|-(?:O|[acs]c)(?=\.))((?:\.\w+)*)(=.*)?", word, re.S)
        ):
            result.append(word)
            continue
        name, path, inline = match[1].replace("_", "-"), match[2], match[3] or ""
        if path:
            value = json_or_text(inline[1:] if inline else next(rest, ""))
            for key in reversed(path[1:].split(".")):
                value = {key: value}
            inline = f"={json.dumps(value)}"
        result.append(name + inline)
    return result


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
