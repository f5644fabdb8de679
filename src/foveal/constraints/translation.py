"""From what a request asks for to a checked llguidance grammar.

This runs as a program of its own, with JSON in and out. A schema can be made to take hours, all
memory or the whole stack, and a thread could be neither stopped nor survived.
"""

import contextlib
import json
import re
import sys
from collections.abc import Callable
from typing import Any

import llguidance

# Room to indent, but a model that is stuck on whitespace must move on.
WHITESPACE = r"( |\r?\n[ \t]{0,32})"
ZOD_DOTS = r"^(?!\.)(?!.*\.\.)"  # No dot comes first, or follows another.
# A pattern with a look-around, a word boundary or a back-reference, outside any escape.
NOT_REGULAR = re.compile(r"(?s)(\\.|[^\\])*?(\(\?<?[=!]|\\[bBk0-9])")
MAX_MEMORY = 2 << 30
MAX_CPU_SECONDS = 60  # For a trial whose parent has died.


def lark_string(text: str) -> str:
    """JSON lets DEL stand in a string, but llguidance does not."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def lark_schema(schema: Any, **options: Any) -> str:
    """A JSON schema as a term of a Lark grammar."""
    return f"%json {json.dumps(_with_options(schema, **options))}"


def _with_options(
    schema: Any,
    disable_any_whitespace: bool = False,
    disable_additional_properties: bool = False,
    whitespace_pattern: str | None = None,
    **_: Any,
) -> dict[str, Any]:
    schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    guidance: dict[str, Any] = {"whitespace_pattern": whitespace_pattern or WHITESPACE}
    if disable_any_whitespace:
        guidance = {"whitespace_flexible": False}
    schema = _changed(schema, _with_plain_email)
    schema = _changed(schema, _closed) if disable_additional_properties else schema
    own = schema.get("x-guidance", {})  # llguidance's options, which a schema may carry.
    if not isinstance(own, dict):
        raise ValueError("x-guidance must be an object")
    sets_whitespace = any(str(key).startswith("whitespace") for key in own)
    return {**schema, "x-guidance": own if sets_whitespace else guidance | own}


def relaxed(schema: Any, on_pattern: Callable[[str], object]) -> Any:
    """Without what cannot be enforced. `on_pattern` is told of each pattern that is left out."""

    def without_pattern(node: dict[str, Any]) -> dict[str, Any]:
        pattern = (node := _with_plain_email(node)).get("pattern")
        if not (isinstance(pattern, str) and NOT_REGULAR.match(pattern)):
            return node
        on_pattern(pattern)
        return {key: value for key, value in node.items() if key != "pattern"}

    own = schema.get("x-guidance", {})
    guidance = {"lenient": True, **own} if isinstance(own, dict) else own
    return _changed(schema, without_pattern) | {"x-guidance": guidance}


def _changed(
    schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]], holds_names: bool = False
) -> Any:
    """With a change to the schema and to every schema within it."""
    if isinstance(schema, list):
        return [_changed(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if holds_names:
        return {name: _changed(item, change) for name, item in schema.items()}
    named, literal = ("properties", "patternProperties", "$defs", "definitions"), ("const", "enum")
    return change(
        {k: v if k in literal else _changed(v, change, k in named) for k, v in schema.items()}
    )


def _closed(node: dict[str, Any]) -> dict[str, Any]:
    """An object that lists its properties takes no others, unless it says so."""
    return {"additionalProperties": False, **node} if "properties" in node else node


def _with_plain_email(node: dict[str, Any]) -> dict[str, Any]:
    """zod's e-mail pattern starts with two look-aheads. A second pattern can say the same."""
    pattern, others = node.get("pattern"), node.get("allOf", [])
    if not (isinstance(pattern, str) and pattern.startswith(ZOD_DOTS) and isinstance(others, list)):
        return node
    rest = "^" + pattern.removeprefix(ZOD_DOTS)
    return node | {"pattern": rest, "allOf": [*others, {"pattern": r"^([^.]+\.)*[^.]*$"}]}


def _structural_tag(tag: Any, asked: dict[str, Any]) -> str:
    tag = json.loads(tag) if isinstance(tag, str) else tag
    if not (isinstance(tag, dict) and tag.get("structures") and tag.get("triggers")):
        raise ValueError("a structural tag needs structures and triggers")
    tags = []
    for structure in tag["structures"]:
        begin = structure["begin"]
        trigger = next(filter(begin.startswith, tag["triggers"]), None)
        if not trigger:
            raise ValueError(f"no trigger starts {begin!r}")
        schema = _with_options(structure["schema"], **asked)
        tags.append(
            llguidance.StructTag(trigger=trigger, begin=begin, grammar=schema, end=structure["end"])
        )
    return llguidance.StructTag.to_grammar(tags, assume_special=False)


def _answer(asked: dict[str, Any]) -> str:
    if "json" in asked or "json_object" in asked:
        schema = _with_options(asked.get("json", {"type": "object"}), **asked)
        return llguidance.grammar_from("json", json.dumps(schema))
    if "structural_tag" in asked:
        return _structural_tag(asked["structural_tag"], asked)
    if "choice" in asked:
        # One terminal takes any number of options. A rule would take two thousand.
        options = " | ".join(map(lark_string, asked["choice"]))
        return f"start: OPTION\nOPTION: {options}"
    if "regex" in asked:
        # Nobody who writes \d for a phone number means the digits of every script.
        return f"start: /{llguidance.regex_to_lark(asked['regex'], use_ascii='d')}/"
    return llguidance.grammar_from("grammar", asked["grammar"])


def translate(asked: dict[str, Any], prelude: str | None) -> dict[str, Any]:
    """The grammar, and a warning for each part of a relaxed schema that it does not enforce."""
    grammar, limits = _answer(asked), llguidance.LLParserLimits(verbose_errors=False)
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
    if failed:
        raise ValueError(messages[0])
    return {"grammar": _after(prelude, grammar), "warnings": messages}


def _after(prelude: str | None, grammar: str) -> str:
    """`prelude` is a Lark grammar that refers to the answer's as @answer."""
    if prelude is None:
        return grammar
    is_lark = not grammar.lstrip().startswith("{")
    first, *rest = [{"lark_grammar": grammar}] if is_lark else json.loads(grammar)["grammars"]
    return json.dumps({"grammars": [{"lark_grammar": prelude}, first | {"name": "answer"}, *rest]})


def main() -> None:
    import resource

    for kind, most in (
        (resource.RLIMIT_AS, MAX_MEMORY),
        (resource.RLIMIT_CPU, MAX_CPU_SECONDS),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError, OSError):  # It is lower already, or this is macOS.
            resource.setrlimit(kind, (most, most))
    try:
        reply = translate(*json.load(sys.stdin))
    except KeyError as error:
        reply = {"error": f"{error} is missing"}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        reply = {"error": str(error)}
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    main()
