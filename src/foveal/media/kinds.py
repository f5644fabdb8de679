"""Tells a file's kind from its first bytes, since its name and its media type are often wrong."""

import codecs
import re

HEAD_BYTES = 1024  # A PDF's header may start anywhere within this many bytes.
TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEIF_BRANDS = (b"hei", b"hev", b"mif1", b"msf1")  # These are prefixes of the brand.
VIDEO_START = re.compile(
    rb"""
    ....(?: ftyp(?!hei|hev|mif|msf|avi) | moov | mdat | wide )  # MP4 and MOV, but not HEIC or AVIF.
    | \x1a\x45\xdf\xa3  # Matroska and WebM.
    | RIFF....AVI | OggS | FLV\x01
    | \x30\x26\xb2\x75  # ASF.
    | \x00\x00\x01\xba  # An MPEG program stream.
    | (?!GIF)(?: \x47.{187} ){3}  # A transport stream's packets.
    | ....\x47\x40.{190}(?: \x47.{191} ){3}  # A camcorder's, which have times.
    """,
    re.DOTALL | re.VERBOSE,
)
AUDIO_START = re.compile(
    rb"""
    (?:RIF[FX]|RF64|BW64)....WAVE | FORM....AIF[FC] | fLaC[\x00\x80] | caff\x00 | \#!AMR
    | riff\x2e\x91 | \.snd\x00 | wvpk | MAC\x20.\x0f | TTA1 | NIST_1A
    | \x0b\x77  # AC-3.
    | ....ftypM4[ABP]
    | ID3[\x02-\x04] | \xff[\xe2\xe3\xf0-\xf3\xf8-\xfb]  # MP3 and AAC.
    | OggS.{24}(?: OpusHead | \x01vorbis | \x7fFLAC | Speex )
    """,
    re.DOTALL | re.VERBOSE,
)
IS_AUDIO = "it is audio, which goes in a chat's `audio_url` or `input_audio` part"


def is_pdf(head: bytes) -> bool:
    """An image may mention the header in its metadata, so only text may come before it."""
    before, header, _ = head[:HEAD_BYTES].partition(b"%PDF-")
    return bool(header) and not any(byte < 9 for byte in before)


def has_pages(head: bytes) -> bool:
    return is_pdf(head) or head.startswith(TIFF_MARKS)


def is_heif(head: bytes) -> bool:
    """Whether the file's brand is HEIF's. Some AVIF files have such a brand too."""
    return head[4:8] == b"ftyp" and head[8:12].startswith(HEIF_BRANDS)


def is_video(head: bytes) -> bool:
    """Whether the file is a video container. An animated image does not count."""
    return VIDEO_START.match(head) is not None and not is_audio(head)


def is_audio(head: bytes) -> bool:
    """A container that may hold either, such as WebM, counts as a video until it is opened."""
    return AUDIO_START.match(head) is not None


def is_text(head: bytes) -> bool:
    """As for git, text has no NUL byte, unless a mark says that it is UTF-16."""
    return head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" not in head
