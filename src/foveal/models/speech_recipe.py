"""How a model is asked to transcribe, and how its answer is read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class SpeechRecipe:
    # The raw prompt for one window, from a language's code or None, whether to translate into
    # English, and a text that shows how names are spelled, which may be empty.
    prompt: Callable[[str | None, bool, str], str]
    # How the model writes each language, by its code, such as <|en|> or English for "en".
    languages: Mapping[str, str]
    # An answer may name its language first. The words then follow this token.
    text_token: str | None = None
    translates: bool = False
    window_seconds: float = 30
    # The time between the columns of an answer's cross-attention, if that follows the speech.
    frame_seconds: float | None = None
    # Its probability as an answer's first token says that the window holds no speech.
    no_speech_token: str | None = None
    # The ids that each of an answer's first tokens may have, from the languages that may be
    # spoken, and whether to translate. It is for a model whose prompt says neither.
    opening: Callable[[Sequence[str], bool], list[list[int]]] | None = None
