"""A JSON schema as Lark rules, for tool calls whose arguments are not written as JSON."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from foveal.constraints.reasoning import ANY_TEXT, lark_literal, lark_text_up_to
from foveal.constraints.translation import lark_schema, lark_string, with_plain_email
from foveal.prompts.tokenizer import Tokenizer
from foveal.utils.notices import warn_once

KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
ANY_KIND = "string", "number", "boolean", "null", "array", "object"
INHERITED = "$defs", "definitions", "x-guidance"  # A part of a schema needs these of the whole.
MAX_STEPS = 1000  # Through references and alternatives, for one value.
NOT_ENFORCED = "a tool that is not strict has the keyword %a, which its format cannot enforce"
UNENFORCEABLE = {
    *("allOf", "not", "if", "format", "prefixItems", "uniqueItems", "contains", "propertyNames"),
    *("patternProperties", "minProperties", "maxProperties", "dependentRequired"),
    *("dependentSchemas", "unevaluatedProperties", "unevaluatedItems"),
}
Member = Callable[[str | None, Any], str]  # From a key, or None for any key, and its schema.


class Syntax(NamedTuple):
    raw_quote: str = ""  # With this, keys are bare, and strings have no escapes.
    comma: str = ", "
    colon: str = ": "
    true: str = "true"
    false: str = "false"
    null: str = "null"
    sorts_keys: bool = False


def alternatives(schema: Any, root: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Resolves references and choices. Each result has one `type`, or none if it allows any."""
    found, pending = [], [schema]
    for _ in range(MAX_STEPS):
        if not pending:
            break
        node = dict(node) if isinstance(node := pending.pop(0), dict) else {}
        values = [node["const"]] if "const" in node else node.get("enum")
        choices = node.pop("anyOf", None) or node.pop("oneOf", None)
        if isinstance(pointer := node.pop("$ref", None), str):
            pending.append(
                _resolved(pointer, root) | node | ({"anyOf": choices} if choices else {})
            )
        elif isinstance(parts := choices or _only(node), list):
            pending += [node | part for part in parts if isinstance(part, dict)]
        elif isinstance(values, list):
            found += [{"type": KINDS.get(type(value), "null"), "const": value} for value in values]
        elif isinstance(kinds := node.get("type"), list):
            found += [node | {"type": str(kind)} for kind in kinds]
        else:
            found.append(node | {"type": kinds if isinstance(kinds, str) else None})
    return found


def _only(node: dict[str, Any]) -> Any:
    """pydantic wraps a reference in an `allOf` of one part."""
    parts = node.get("allOf")
    is_one = isinstance(parts, list) and len(parts) == 1 and isinstance(parts[0], dict)
    return node.pop("allOf") if is_one and "$ref" in node["allOf"][0] else None


def _resolved(pointer: str, root: Mapping[str, Any]) -> dict[str, Any]:
    node: Any = root
    for step in pointer.split("/")[1:]:
        node = (
            node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        )
    is_found = pointer.startswith("#") and isinstance(node, dict)
    return dict(node) if is_found else {"not": f"the reference {pointer} leads nowhere"}


class SchemaRules:
    """Collects the rules of one grammar. Each method returns a term that may refer to them."""

    def __init__(self, tokenizer: Tokenizer, syntax: Syntax, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._syntax, self._options = tokenizer, syntax, options
        self.lines: list[str] = []

    def begin(self, root: dict[str, Any], is_strict: bool) -> None:
        """Starts on one function's schema."""
        self._root, self._is_strict, self._known = root, is_strict, dict[str, str]()

    def named(self, term: str) -> str:
        self.lines.append(f"rule_{len(self.lines)}: {term}")
        return f"rule_{len(self.lines) - 1}"

    def json(self, schema: dict[str, Any]) -> str:
        shared = {key: self._root[key] for key in INHERITED if key in self._root}
        return lark_schema(
            {k: v for k, v in (shared | schema).items() if k != "type" or v}, **self._options
        )

    def alternatives(self, schema: Any) -> list[dict[str, Any]]:
        if not (found := alternatives(schema, self._root)):
            raise ValueError("a part of the schema allows no value")
        return [n | {"type": k} for n in found for k in ([n["type"]] if n["type"] else ANY_KIND)]

    def value(self, schema: Any) -> str:
        """A schema that holds itself gets one rule, which refers to itself."""
        if (key := json.dumps(schema)) not in self._known:
            place, self._known[key] = len(self.lines), self.named("")
            terms = " | ".join(map(self._of_one_type, self.alternatives(schema)))
            self.lines[place] += terms
        return self._known[key]

    def string(self, schema: dict[str, Any], opener: str, closer: str) -> str:
        """A string with no escapes, between these markers."""
        import llguidance

        start, end = (lark_literal(self._tokenizer, marker) for marker in (opener, closer))
        if "const" in schema:
            return f"{start} {lark_string(schema['const'])} {end}"
        schema = dict(with_plain_email(schema))
        parts = [schema, *schema.pop("allOf", ())]
        for part in parts:
            self._require_enforceable(
                part if part is schema or [*part] == ["pattern"] else {"allOf": 1}
            )
        least, most, text = int(schema.get("minLength", 0)), schema.get("maxLength"), ANY_TEXT
        if least or most is not None:
            text = f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"
        for pattern in filter(None, (part.get("pattern") for part in parts)):
            core = llguidance.regex_to_lark(
                pattern.removeprefix("^").removesuffix("$"), use_ascii="dw"
            )
            before, after = (
                "" if is_anchored else "(?s:.*)"
                for is_anchored in (pattern[0] == "^", pattern[-1] == "$")
            )
            text = f"({text} & /{before}({core}){after}/)"
        name = f"rule_{len(self.lines)}"
        self.lines += [lark_text_up_to(name, end, name.upper()), f"{name.upper()}: {text}"]
        return f"{start} {name}"

    def members(self, schema: dict[str, Any], member: Member, comma: str) -> str:
        """An object's listed properties, in order. One that lists none may have any."""
        self._require_enforceable(schema)
        required, gap = schema.get("required", ()), lark_string(comma)
        listed = dict(schema.get("properties") or {})
        listed |= {key: {} for key in required if key not in listed}
        if not listed:
            others = schema.get("additionalProperties", True)
            any_one = "" if others is False else self.named(member(None, others))
            return f"({any_one} ({gap} {any_one})*)?" if any_one else '""'
        # Going backwards: `first` is the members from here on, and `later` is them after a comma.
        first = later = '""'
        for key in reversed(
            sorted(listed, key=str.lower) if self._syntax.sorts_keys else [*listed]
        ):
            own, is_optional = self.named(member(key, listed[key])), key not in required
            first = self.named(f"{own} {later}" + f" | {first}" * is_optional)
            later = self.named(f"({gap} {own}){'?' * is_optional} {later}")
        return first

    def _of_one_type(self, schema: dict[str, Any]) -> str:
        syntax, kind = self._syntax, schema["type"]
        if kind == "null":
            return lark_string(syntax.null)
        if kind == "boolean":
            words = {True: syntax.true, False: syntax.false}
            return " | ".join(
                lark_string(w) for v, w in words.items() if schema.get("const", v) is v
            )
        if kind == "string" and syntax.raw_quote:
            return self.string(schema, syntax.raw_quote, syntax.raw_quote)
        if kind == "object":
            if "const" in schema:
                fixed = {key: {"const": value} for key, value in schema["const"].items()}
                schema = {"properties": fixed, "required": [*fixed], "additionalProperties": False}
            return f'"{{" {self.members(schema, self._member, syntax.comma)} "}}"'
        return self._array(schema) if kind == "array" else self.json(schema)

    def _member(self, key: str | None, schema: Any) -> str:
        if self._syntax.raw_quote:
            name = lark_string(key) if key else r"/[\w.-]+/"
        else:
            name = lark_string(json.dumps(key, ensure_ascii=False)) if key else r'/"[\w .-]*"/'
        return f"{name} {lark_string(self._syntax.colon)} {self.value(schema)}"

    def _array(self, schema: dict[str, Any]) -> str:
        gap = lark_string(self._syntax.comma)
        if "const" in schema:
            return (
                '"[" ' + f" {gap} ".join(self.value({"const": v}) for v in schema["const"]) + ' "]"'
            )
        self._require_enforceable(schema)
        item, least = self.value(schema.get("items", {})), int(schema.get("minItems", 0))
        if (most := schema.get("maxItems")) == 0:
            return '"[]"'
        more = (
            ""
            if most == 1
            else f"({gap} {item}){{{max(least - 1, 0)},{int(most) - 1 if most else ''}}}"
        )
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _require_enforceable(self, schema: dict[str, Any]) -> None:
        for keyword in sorted(UNENFORCEABLE & schema.keys()):
            if self._is_strict:
                raise ValueError(f"{keyword} cannot be enforced in this model's format of calls")
            warn_once(NOT_ENFORCED, keyword)
