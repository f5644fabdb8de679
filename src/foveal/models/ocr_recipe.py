"""How a family reads a page of a document."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class OcrRecipe:
    prompt: str
    output: Literal["markdown", "doctags", "doclang"] = "markdown"
    dpi: int = 144  # A PDF's page is drawn at this resolution, and then resized as any image is.
    keeps_special_tokens: bool = False  # Whether its answers are made of them.
    # A family may have general models too. The recipe is then for those that have this token.
    needs_token: str | None = None


TRANSCRIPTION = OcrRecipe(
    "Transcribe this page as Markdown, in reading order, with its headings, lists and tables. "
    "Write nothing but the page's own text."
)
DOCTAGS = OcrRecipe("Convert this page to docling.", "doctags", 200, True, "<doctag>")
DOCLANG = OcrRecipe("<doclang>", "doclang", 144, keeps_special_tokens=True)
