"""What a constrained answer must match."""

from dataclasses import dataclass, fields
from typing import Any

from foveal.errors import InputError
from foveal.utils import checks

FORMS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


@dataclass
class StructuredOutputsParams:
    """A constraint. Set exactly one of the first six fields; see docs/structured-output.md."""

    json: Any = None  # A JSON schema: a dict, its text, or a pydantic model.
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: Any = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        self.json_object = checks.boolean("json_object", self.json_object or False) or None
        given = [form for form in FORMS if getattr(self, form) is not None]
        if len(given) != 1:
            raise InputError(
                f"structured_outputs takes exactly one of {', '.join(FORMS)}, "
                f"but has {' and '.join(given) or 'none'}"
            )
        if hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None:
                checks.string(name, getattr(self, name))
        if self.choice is not None:
            self.choice = [
                checks.string("a choice", c) for c in checks.items("choice", self.choice)
            ]
            if not self.choice:
                raise InputError("choice is empty")
        for name in ("disable_any_whitespace", "disable_additional_properties"):
            checks.boolean(name, getattr(self, name))
        if self.disable_any_whitespace and self.whitespace_pattern:
            raise InputError("whitespace_pattern cannot go with disable_any_whitespace")

    @classmethod
    def from_mapping(cls, name: str, value: object) -> "StructuredOutputsParams":
        given = checks.mapping(name, value, [field.name for field in fields(cls)])
        return cls(**{key: item for key, item in given.items() if item is not None})
