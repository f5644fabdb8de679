"""A checkpoint's chat templates by name, from the files that transformers would take them from."""

from pathlib import Path

from foveal.errors import InputError, ModelError
from foveal.hub.layout import NAMED_TEMPLATES
from foveal.hub.settings import Settings

DEFAULT = "default"


def read_templates(
    folder: Path, tokenizer_config: Settings, model_config: Settings
) -> dict[str, str]:
    """A vision model prefers its processor's templates, since the tokenizer's may be text-only."""
    paths = {path.stem: path for path in sorted(folder.glob(NAMED_TEMPLATES))}
    if (path := folder / "chat_template.jinja").is_file():
        paths[DEFAULT] = path
    in_files = {name: read_template(path) for name, path in paths.items()}
    in_processor, in_json = (
        _from_json(Settings.read(folder / name, required=False))
        for name in ("processor_config.json", "chat_template.json")
    )
    of_tokenizer = in_files or _from_json(tokenizer_config)
    of_processor = in_processor or in_json
    is_text_model = model_config.values and "vision_config" not in model_config.values
    return (of_tokenizer or of_processor) if is_text_model else (of_processor or of_tokenizer)


def read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")  # A byte-order mark would start every prompt.
    except (OSError, UnicodeError) as error:
        raise InputError(f"the chat template {path} cannot be read: {error}") from error


def _from_json(settings: Settings) -> dict[str, str]:
    """The entry is one template, a list of named ones, or a dict of them."""
    entry = settings.values.get("chat_template") or {}
    try:
        if isinstance(entry, list):
            entry = {each["name"]: each["template"] for each in entry}
        named = {DEFAULT: entry} if isinstance(entry, str) else dict(entry)
    except (TypeError, KeyError):
        raise ModelError(f"{settings.origin}: chat_template holds no templates") from None
    return {name: str(text) for name, text in named.items()}
