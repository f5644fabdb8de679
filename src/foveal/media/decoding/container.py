"""Opens a file of video or audio through PyAV, in one of the formats that are safe to read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from foveal.errors import InputError
from foveal.media.decoding.image_file import File, import_av, open_file
from foveal.media.kinds import HEAD_BYTES, is_audio, is_video

# FFmpeg's other formats include playlists, which would open further files and addresses.
FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,ogg,flv,asf,gif,mxf,rm,"
    "wav,w64,aiff,au,caf,flac,mp3,aac,loas,ac3,eac3,dts,dtshd,truehd,amr,ape,wv,tta,tak,mpc,mpc8,"
    "shn,dsf,dss,nistsphere,voc,sox,ircam,qcp,oma,xwma"
)
BROADCAST_FORMATS = ("mpegts", "mpeg")  # Their timestamps jump where recordings are joined.


@contextmanager
def open_container(source: File, what: str, options: Mapping[str, str]) -> Iterator[Any]:
    """Any failure of FFmpeg's in the block becomes an InputError, which calls the file `what`."""
    av = import_av(what)
    allowed = {"format_whitelist": FORMATS, **options}
    try:
        with open_file(source) as file:
            head = file.read(HEAD_BYTES)
            file.seek(0)
            with av.open(file, "r", options=allowed) as container:
                yield container
    except av.FFmpegError as error:
        # A recorder writes an MP4's index last, so one that was interrupted does not open at all.
        cause = "it is cut off or damaged" if is_video(head) or is_audio(head) else error.strerror
        cause = cause if head else "it is empty"
        raise InputError(f"it is not {what} that can be read: {cause}") from error
    except OSError as error:
        raise InputError(f"it cannot be read: {error}") from error


def moving_pictures(container: Any) -> list[Any]:
    """The video streams, without cover art."""
    return [s for s in container.streams.video if s.disposition.attached_pic not in s.disposition]


def has_only_sound(source: File) -> bool:
    """MP4 and WebM begin alike with and without pictures, so this opens the file."""
    with suppress(InputError), open_container(source, "a file", {"max_pixels": "1"}) as container:
        return bool(container.streams.audio) and not moving_pictures(container)
    return False
