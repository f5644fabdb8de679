"""What a transcription is asked for, by the command and by the routes."""

from dataclasses import dataclass

from foveal.utils.options import Options, option


@dataclass
class SpeechOptions(Options):
    language: str | None = option(
        None, str, "a code such as de, or a few such as de,fr (default: it is detected)"
    )
    translate: bool = option(False, bool, "write English, whatever is spoken")
    prompt: str = option("", str, "a text that shows how names and terms are spelled")
    temperature: float = option(0.0, float, "0 is greedy", low=0, high=2)
    vad: bool = option(True, bool, "hear only what the voice detector takes for speech")
