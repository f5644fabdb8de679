"""`foveal serve`: an OpenAI-compatible server, with flags from its command line and a YAML file."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from foveal.errors import InputError
from foveal.flags import (
    MODEL_HELP,
    Parser,
    add_engine_flags,
    add_flags,
    engine_options,
    options_from,
)
from foveal.server.options import ServerOptions
from foveal.utils.text_file import read_lines

GUARDS = ("api-key", "ssl-", "allowed-media-domains", "public-media-only")


def parser() -> Parser:
    parser = Parser(
        "serve",
        "MODEL [flags]",
        "Serves a model through OpenAI's and Anthropic's APIs, with a playground at /.",
    )
    parser.set_defaults(public_media_only=True)
    parser.add_argument("name", metavar="MODEL", nargs="?", help=MODEL_HELP)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="flags in YAML; the command line wins")
    add_flags(parser, "server", ServerOptions)
    add_engine_flags(parser)
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    flags = parser()
    arguments = flags.parse(words)
    if arguments.name and arguments.model not in (None, arguments.name):
        flags.error("MODEL and --model disagree; --served-model-name sets its name in requests")
    if arguments.config:
        from_file = argparse.Namespace()
        for line, own in flags_from_file(arguments.config).items():
            flags.origin = f"{arguments.config}, line {line}: "
            flags.parse(own, from_file)
        flags.origin = ""
        arguments = flags.parse(words, from_file)
    arguments.model = arguments.name or arguments.model
    if not arguments.model:
        # A flag that takes several words would have swallowed the name.
        flags.error("MODEL is missing; put it before the flags")
    return arguments


def run(arguments: argparse.Namespace) -> None:
    flags = options_from(arguments, ServerOptions)
    engine = engine_options(arguments)

    from foveal.server.launch import serve

    serve(engine, flags)


def flags_from_file(path: str) -> dict[int, list[str]]:
    """The file's flags as command-line words, by the number of their line."""
    words: dict[int, list[str]] = {}
    lines: dict[str, int] = {}
    for key, node in _entries(path):
        line = key.start_mark.line + 1
        try:
            name = _name(key.value)
            if name in lines:
                raise ValueError(f"{name} is set on line {lines[name]} already")
            lines[name] = line
            words.setdefault(line, []).extend(_flag(name, node))
        except Exception as error:  # PyYAML reports a bad tagged value by whatever fails first.
            raise InputError(f"{path}, line {line}: {' '.join(str(error).split())}") from error
    return words


def _entries(path: str) -> list[tuple[Any, Any]]:
    """The file's keys and values as nodes, which keep an API key 0123 from becoming 83."""
    import yaml

    text = "".join(line.text for line in read_lines(Path(os.path.expanduser(path))))
    try:
        trees = [tree for tree in yaml.compose_all(text, yaml.SafeLoader) if tree.value]
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: {error.reason}") from None
    except (yaml.YAMLError, RecursionError) as error:  # A YAMLError names its line.
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{path} cannot be read: {cause}") from error
    for tree in trees:
        if not isinstance(tree, yaml.MappingNode):
            line = tree.start_mark.line + 1
            raise InputError(f"{path}, line {line}: it must hold lines such as `port: 8000`")
    return [entry for tree in trees for entry in tree.value]


def _name(key: object) -> str:
    if not (match := re.fullmatch(r"-*(\w[\w-]*)((?:\.\w+)*)", str(key))):
        raise ValueError(f"{key!r} is not the name of a flag")
    return match[1].lower().replace("_", "-") + match[2]


def _flag(name: str, node: Any) -> list[str]:
    import yaml

    if isinstance(node, yaml.SequenceNode):
        if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
            raise ValueError(f"{name} must list plain values; quote one that has a colon")
        return [f"--{name}={json.dumps([item.value for item in node.value])}"]
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith((":bool", ":null")):
        return [f"--{name}={node.value}"]
    if node.value == "" and name.startswith(GUARDS):  # A template may have left it unfilled.
        raise ValueError(f"{name} is blank, so it would guard nothing. Fill it in, or remove it")
    value = yaml.SafeLoader("").construct_document(node)
    if isinstance(value, bool) and "." not in name:
        is_on = value != name.startswith("no-")
        return [f"--{'' if is_on else 'no-'}{name.removeprefix('no-')}"]
    return [] if value is None else [f"--{name}={json.dumps(value)}"]
