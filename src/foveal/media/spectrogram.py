"""Log-mel features, which are what an audio encoder takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from foveal.media.audio import SAMPLE_RATE
from foveal.media.views import EncoderInput
from foveal.utils.arrays import Array, Floats

HOP = 160  # Samples from one frame to the next.
WHISPER_FRAME = 400
WHISPER_SETTINGS: dict[str, object] = {  # As a checkpoint states them.
    "sampling_rate": SAMPLE_RATE,
    "hop_length": HOP,
    "n_fft": WHISPER_FRAME,
    "dither": 0,
}
FRAME_COST = 384  # Two frames are about as much work as a patch of 16 by 16 pixels.
FRAMES_AT_ONCE = 512  # Their spectra stay in the processor's cache.


@dataclass(frozen=True)
class Spectrogram(EncoderInput):
    """A window of sound. The encoder never attends across two."""

    features: Floats  # [frame, mel bin]

    @classmethod
    def blank(cls, frames: int, bins: int) -> Self:
        """Makes a dummy for memory planning, which occupies no memory."""
        return cls(np.broadcast_to(np.float32(0), (frames, bins)))

    @property
    def cost(self) -> int:
        return len(self.features) * FRAME_COST


class MelFilter(NamedTuple):
    frequencies: slice  # The bins of the spectrum that it covers.
    weights: Floats


@cache
def mel_filters(bins: int, fft_length: int, scale: Literal["slaney", "htk"]) -> list[MelFilter]:
    """Triangles from 0 Hz to half the rate. Slaney's have equal areas, and HTK's equal heights."""
    top = SAMPLE_RATE / 2
    if scale == "htk":
        corners = 700 * np.expm1(np.linspace(0, np.log1p(top / 700), bins + 2))
    else:  # Linear for 15 mels, up to 1 kHz, and logarithmic above.
        step = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(top / 1000) / step, bins + 2)
        corners = np.where(mels < 15, mels / 15, np.exp((mels - 15) * step)) * 1000
    hertz, filters = np.linspace(0, top, fft_length // 2 + 1), []
    for low, middle, high in sliding_window_view(corners, 3):
        covered = slice(*np.searchsorted(hertz, [low, high]))
        height = 1 if scale == "htk" else 2 / (high - low)
        weights = np.interp(hertz[covered], [low, middle, high], [0, height, 0])
        filters.append(MelFilter(covered, weights.astype(np.float32)))
    return filters


def mel_spectrogram(
    samples: Floats, frame: int, fft_length: int, filters: Sequence[MelFilter], power: int
) -> Floats:
    """Returns [frame, mel bin] for each whole frame, under a periodic Hann window."""
    frames = sliding_window_view(samples, frame)[::HOP]
    window = np.hanning(frame + 1)[:-1].astype(np.float32)
    spectra = np.empty((fft_length // 2 + 1, len(frames)), np.float32)
    for start in range(0, len(frames), FRAMES_AT_ONCE):
        some = slice(start, start + FRAMES_AT_ONCE)
        # With a norm, NumPy keeps to single precision. The factor is undone below.
        spectra[:, some] = np.abs(np.fft.rfft(frames[some] * window, fft_length, norm="forward")).T
    spectra *= fft_length
    spectra **= power
    # A product through BLAS would start threads beside the engine's, and multiply mostly zeros.
    mels: list[Array] = [np.einsum("f,ft->t", f.weights, spectra[f.frequencies]) for f in filters]
    return np.stack(mels).T


def whisper_features(samples: Floats, bins: int, length: int = 0) -> Floats:
    """Whisper's features of samples that zeros extend to `length`: [frame, mel bin]."""
    length = max(length, len(samples))
    heard = min(length, len(samples) + 2 * WHISPER_FRAME)  # Later frames hold only zeros.
    padded = np.pad(np.pad(samples, (0, heard - len(samples))), WHISPER_FRAME // 2, "reflect")
    filters = mel_filters(bins, WHISPER_FRAME, "slaney")
    mels = mel_spectrogram(padded, WHISPER_FRAME, WHISPER_FRAME, filters, power=2)[:-1]
    logs = np.log10(np.maximum(mels, 1e-10))
    floor = max(logs.max() - 8, np.float32(-10))
    features = np.full((length // HOP, bins), floor, np.float32)
    np.maximum(logs, floor, out=features[: len(logs)])
    features += 4
    features /= 4
    return features
