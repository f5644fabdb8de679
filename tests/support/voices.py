"""Sentences that a voice detector takes for speech, and that a real model understands.

They are synthesized: the English ones by Piper's voice ljspeech, and the French one by eSpeak NG.
"""

import re
from functools import cache
from pathlib import Path

import numpy as np

from foveal.media.audio import SAMPLE_RATE, all_samples, load_audio

TEXTS = {
    "train": "The morning train left the station in heavy rain.",
    "garden": "My sister grows apples and yellow flowers in her garden.",
    "letter": "Please send the letter before the office closes on Friday.",
    "bonjour": "Bonjour, je suis très content de vous voir aujourd'hui.",
}


@cache
def voice(name):
    return all_samples(load_audio(Path(__file__).with_name("recordings") / f"{name}.opus"))


def spoken(*parts):
    """A part is a sentence's name, or the seconds of a pause. Also gives each sentence's span."""
    pieces = [
        voice(part) if part in TEXTS else np.zeros(round(part * SAMPLE_RATE), np.float32)
        for part in parts
    ]
    ends = np.cumsum([len(piece) for piece in pieces]) / SAMPLE_RATE
    spans = zip(parts, [0, *ends], ends, strict=False)
    return np.concatenate(pieces), [(start, end) for part, start, end in spans if part in TEXTS]


def melody(seconds):
    """Plucked notes over a chord."""
    t = np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    notes = np.random.default_rng(0).choice([0, 2, 4, 7, 9, 12], 4 * seconds)[(4 * t).astype(int)]
    tune = sum(np.sin(2 * np.pi * n * 330 * 2 ** (notes / 12) * t) / n for n in (1, 2, 3))
    chord = sum(np.sin(2 * np.pi * pitch * t) for pitch in (82.5, 124, 165))
    return (0.2 * tune * np.exp(-12 * (t % 0.25)) + 0.05 * chord).astype(np.float32)


def words_in(text):
    """Without case or punctuation, and as one the two words that the voice says alike."""
    return re.findall(r"[\w']+", text.lower().replace(" and ", " in "))


def words_of(*parts):
    return words_in(" ".join(TEXTS.get(part, "") for part in parts))
