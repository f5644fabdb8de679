"""Files with sound, as FFmpeg writes them."""

import io
from fractions import Fraction

import av
import numpy as np

CODECS = {
    **dict.fromkeys(["wav", "caf"], "pcm_s16le"),
    **dict.fromkeys(["ogg", "webm"], "libopus"),
    **dict.fromkeys(["adts", "ipod", "mp4", "mov"], "aac"),
    "aiff": "pcm_s16be",
    "flac": "flac",
    "mp3": "mp3",
}


def recording(container, frames=(), is_cover=False):
    """A moment of silence. With `frames`, it is their soundtrack, or they are its cover."""
    return encoded(np.zeros(9600), container, 48_000, frames=frames, is_cover=is_cover)


def babble(seconds, seed=0, rate=16_000):
    """Like a voice: the harmonics of a wandering pitch, in syllables. It is alike at any rate."""
    rng, t = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    phase = 2 * np.pi * rng.uniform(110, 220) * t + 30 * np.sin(rng.uniform(2, 5) * t)
    voice = sum(rng.uniform(0.2, 1) / n * np.sin(n * phase) for n in range(1, 13))
    return (0.3 * voice * np.sin(rng.uniform(5, 9) * t) ** 2).astype(np.float32)


def encoded(
    samples, container="wav", rate=16_000, codec=None, frames=(), is_cover=False, delay=0, **options
):
    """A file of [channel, sample] floats. With `frames`, they start `delay` seconds into those."""
    channels = np.atleast_2d(samples).astype(np.float32)
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(channels)]
    with av.open(file := io.BytesIO(), "w", container, container_options=options) as out:
        sound = out.add_stream(codec or CODECS[container], rate, layout=layout)
        if frames:
            width, height = frames[0].size
            stream = out.add_stream("png", 10, width=width, height=height, pix_fmt="rgb24")
            if is_cover:
                stream.disposition = av.stream.Disposition.attached_pic
            for frame in [*map(av.VideoFrame.from_image, frames), None]:
                out.mux(stream.encode(frame))
        frame = av.AudioFrame.from_ndarray(channels.T.reshape(1, -1).copy(), "flt", layout)
        frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round(delay * rate)
        out.mux([*sound.encode(frame), *sound.encode(None)])
    return file.getvalue()
