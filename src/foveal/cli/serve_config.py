"""The YAML file of `foveal serve --config`, as the words of a command line."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from foveal.errors import InputError
from foveal.utils.text_file import read_lines

GUARDS = ("api-key", "ssl-", "allowed-media-domains", "public-media-only")
MODELS_FORM = "models must be a list, in which each is a name, or has `model: NAME` and its flags"

Lines: TypeAlias = dict[int, list[str]]  # The words, by the number of their line.


class Config(NamedTuple):
    flags: Lines
    models: list[Lines]  # The flags of each one that is listed under `models`.


def read_config(path: str) -> Config:
    return _read(path, _entries(path), has_models=True)


def _read(path: str, entries: Iterable[tuple[Any, Any]], has_models: bool = False) -> Config:
    config, lines, listed = Config({}, []), dict[str, int](), []
    for key, node in entries:
        line = key.start_mark.line + 1
        try:
            name = _name(key.value)
            if name in lines:
                raise ValueError(f"{name} is set on line {lines[name]} already")
            lines[name] = line
            if name == "models" and has_models:
                listed = _models(node)
            else:
                config.flags.setdefault(line, []).extend(_flag(name, node))
        except Exception as error:  # PyYAML reports a bad tagged value by whatever fails first.
            raise InputError(f"{path}, line {line}: {' '.join(str(error).split())}") from error
    return config._replace(models=[_read(path, own).flags for own in listed])


def _models(node: Any) -> list[list[tuple[Any, Any]]]:
    """Each one's keys and values. An empty list is refused, since it would serve all."""
    import yaml

    items = node.value if isinstance(node, yaml.SequenceNode) else []
    if not items or any(isinstance(item, yaml.SequenceNode) or not item.value for item in items):
        raise ValueError(MODELS_FORM)
    return [
        item.value
        if isinstance(item, yaml.MappingNode)
        else [(yaml.ScalarNode("", "model", item.start_mark), item)]
        for item in items
    ]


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
