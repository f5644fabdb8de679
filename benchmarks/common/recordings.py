"""Long recordings with a known text, made of the sounds that Debian packages for Asterisk.

Allison Smith speaks the prompts. They and the music are under CC BY-SA 3.0.
"""

import gzip
import re
import wave
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from foveal import FovealError
from foveal.media.audio import SAMPLE_RATE
from foveal.utils.arrays import Floats

PACKAGES = "asterisk-core-sounds-en asterisk-core-sounds-en-g722 asterisk-moh-opsound-g722"
TEXTS = "usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz"
PROMPTS, MUSIC = "usr/share/asterisk/sounds/en_US_f_Allison", "usr/share/asterisk/moh"
ROOM = 3e-4  # The level of the hiss that fills the pauses.


class Spoken(NamedTuple):
    samples: Floats
    text: str

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE


def sentences(root: Path, seconds: float) -> list[Spoken]:
    """So many seconds of prompts, in a fixed random order, each with a pause after it."""
    if not (root / TEXTS).exists():
        raise FovealError(f"the recordings need Debian's {PACKAGES}")
    lines = gzip.decompress((root / TEXTS).read_bytes()).decode()
    texts = {text: name for name, text in re.findall(r"(?m)^([\w/-]+): (\w[^][()<>\n]*)$", lines)}
    random, chosen = np.random.default_rng(0), []
    for text in random.permutation([text for text in texts if len(text.split()) >= 5]):
        if seconds > 0 and (path := root / PROMPTS / f"{texts[text]}.g722").exists():
            samples = decoded(path)
            seconds -= len(samples) / SAMPLE_RATE
            pause = random.uniform(3, 8) if random.random() < 0.1 else random.uniform(0.2, 1)
            chosen.append(Spoken(np.pad(samples, (0, int(pause * SAMPLE_RATE))), str(text)))
    return chosen


def joined(parts: list[Spoken]) -> Spoken:
    return Spoken(np.concatenate([p.samples for p in parts]), " ".join(p.text for p in parts))


def without_speech(root: Path, seconds: int) -> dict[str, Floats]:
    random, length = np.random.default_rng(0), seconds * SAMPLE_RATE
    pieces = [*map(decoded, sorted((root / MUSIC).glob("*.g722")))]
    hiss = random.standard_normal(length, np.float32)
    return {
        "silence": np.zeros(length, np.float32),
        "white noise": hiss * 0.1,
        "rumble": np.convolve(hiss, np.hanning(200).astype(np.float32) / 80, "same"),
        "music": np.concatenate(pieces),
    }


def decoded(path: Path) -> Floats:
    """G.722 files have no header, so Foveal's own reader does not take them."""
    with av.open(path, format="g722") as file:
        frames = [frame.to_ndarray()[0] for frame in file.decode(audio=0)]
    return np.concatenate(frames, dtype=np.float32) / 32768


def saved(path: Path, pieces: Iterable[Floats], seed: int | None = 0) -> Path:
    """Each seed gives another hiss, so that no engine can answer from a cache. None gives none."""
    random = np.random.default_rng(seed)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        for samples in pieces:
            hiss = 0 if seed is None else ROOM * random.standard_normal(len(samples), np.float32)
            file.writeframes((np.clip(samples + hiss, -1, 1) * 32767).astype("<i2").tobytes())
    return path
