"""What a table needs to know of a JSON schema: its objects, its lists and its values' types."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime
from functools import reduce
from typing import Any
from urllib.parse import unquote

MAX_SHAPES = 2000  # References can unfold into any number. Past this many, values stay JSON.
MAX_DEPTH = 16
TYPES = {"integer": int, "number": float, "boolean": bool}
FORMATS = {"date": date, "date-time": datetime}


@dataclass(eq=False)
class Shape:
    properties: dict[str, "Shape"] = field(default_factory=dict)
    items: "Shape | None" = None
    kind: type | None = None  # The one type, apart from null and text, that its values can have.


def shape_of(schema: Mapping[str, Any]) -> Shape:
    """Unions are merged, and a schema that contains itself is followed once.

    A part that makes no sense is passed over here, since the grammar's compiler will name it.
    """
    room = iter(range(MAX_SHAPES))

    def unfolded(nodes: list[Any], above: list[set[int]]) -> Shape:
        found = {id(each): each for each in _alternatives(nodes, schema)}
        names = [name for node in found.values() for name in _listed(node.get("type"))]
        kinds = {TYPES[name] for name in TYPES if name in names}
        kinds |= {FORMATS[n] for n in FORMATS for node in found.values() if node.get("format") == n}
        shape = Shape(kind=kinds.pop() if len(kinds) == 1 else None)
        inner = [node for key, node in found.items() if not any(key in each for each in above)]
        if next(room, None) is None or len(above) == MAX_DEPTH:
            return shape
        above = [*above, {*found}]
        objects = [each for node in inner if isinstance(each := node.get("properties"), dict)]
        for name in dict.fromkeys(name for each in objects for name in each):
            shape.properties[name] = unfolded([each.get(name) for each in objects], above)
        if items := [node["items"] for node in inner if "items" in node]:
            shape.items = unfolded(items, above)
        return shape

    return unfolded([schema], [])


def _alternatives(nodes: list[Any], root: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The nodes, and all that they refer to or are combined from."""
    seen = set()
    for node in (left := [*nodes]):
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        left += [each for key in ("allOf", "anyOf", "oneOf") for each in _listed(node.get(key))]
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            base, *steps = unquote(node["$ref"]).split("/")
            left += [reduce(_step, steps, root)] if base == "#" else []


def _step(node: Any, name: str) -> Any:
    """One step of a JSON pointer."""
    return node[int(name) if isinstance(node, list) else name.replace("~1", "/").replace("~0", "~")]


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
