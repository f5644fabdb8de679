"""Models' names and sizes, as people type and read them. Nothing here reads a disk or a hub."""

import difflib
import re
from collections.abc import Collection
from typing import NamedTuple

from foveal.hub.gguf_names import USUAL_TAG

HUB_ADDRESS = re.compile(r"(https?://)?(www\.)?(hf|huggingface)\.co/(?P<name>.+?)/?", re.IGNORECASE)
LATEST = ":latest"  # Ollama's clients add this tag to a name that has none.
LONGEST = 200  # Comparing a longer text would only cost time.


class Suggestion(NamedTuple):
    name: str
    gigabytes: float
    purpose: str


# None of these is gated.
SUGGESTIONS = (
    Suggestion("HuggingFaceTB/SmolVLM-256M-Instruct", 0.5, "images; tiny and quick"),
    Suggestion("unsloth/Qwen3-4B-GGUF", 2.5, "text, tools and thinking, in 4 bits"),
    Suggestion("HuggingFaceTB/SmolLM2-1.7B-Instruct", 3.4, "text"),
    Suggestion("Qwen/Qwen3-VL-2B-Instruct", 4.3, "images, documents and tools"),
    Suggestion("openai/gpt-oss-20b", 13.8, "text, tools and thinking; the strongest here"),
)


def without_address(name: str) -> str:
    """hf.co/owner/model, and the address of a model's page, both mean owner/model."""
    return found["name"] if (found := HUB_ADDRESS.fullmatch(name)) else name


def match(asked: str, names: Collection[str], any_tag: bool = True) -> str | None:
    """The name that `asked` stands for. With `any_tag`, a repository means its only tag here."""
    if asked in names:
        return asked
    plain = without_address(asked).lower().removesuffix(LATEST)
    lowered = {without_address(name).lower(): name for name in names}
    for spelling in (plain, plain + LATEST, f"{plain}:{USUAL_TAG.lower()}"):
        if spelling in lowered:
            return lowered[spelling]
    tagged = [name for key, name in lowered.items() if key.rpartition(":")[0] == plain]
    return tagged[0] if any_tag and "/" in plain and len(tagged) == 1 else None


def did_you_mean(asked: str, names: Collection[str]) -> str:
    """A sentence to add to a message, or nothing. The owner may be missing or wrong."""
    own = _letters(asked := without_address(asked[:LONGEST]).removesuffix(LATEST))

    def likeness(name: str) -> float:
        other = _letters(name.removesuffix(LATEST))
        is_start = len(own) > 3 and other.startswith(own)
        return max(difflib.SequenceMatcher(None, own, other).ratio(), 0.8 * is_start)

    scores = {name: likeness(name) for name in sorted(names) if name != asked}
    best = max(scores.values(), default=0)
    close = [repr(name) for name, score in scores.items() if score == best >= 0.75]
    return f". Did you mean {' or '.join(close[:3])}?" if close else ""


def unsupported(architecture: str, nearest: str) -> str:
    return (
        f"{architecture} is not supported. The nearest family that Foveal runs is {nearest}.\n"
        "A plug-in can add one, often in a few lines: see docs/adding-a-model.md"
    )


def size_text(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 999.5e6 else f"{size / 1e6:.3g} MB"


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.rpartition("/")[2].lower())
