"""Files with sound, as FFmpeg writes them."""

import io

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
    with av.open(file := io.BytesIO(), "w", container) as out:
        sound = out.add_stream(CODECS[container], 48_000, layout="mono")
        if frames:
            width, height = frames[0].size
            stream = out.add_stream("png", 10, width=width, height=height, pix_fmt="rgb24")
            if is_cover:
                stream.disposition = av.stream.Disposition.attached_pic
            for frame in [*map(av.VideoFrame.from_image, frames), None]:
                out.mux(stream.encode(frame))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 9600), np.int16), layout="mono")
        silence.sample_rate = 48_000
        out.mux([*sound.encode(silence), *sound.encode(None)])
    return file.getvalue()
