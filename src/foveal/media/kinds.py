"""What a file is, from its first bytes. Its name and its media type are often wrong."""

import re

HEAD_BYTES = 1024  # A PDF's header may come this late.
TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEIF_BRANDS = (b"hei", b"hev", b"mif1", b"msf1")  # How they begin.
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


def is_pdf(head: bytes) -> bool:
    """An image may mention the header in its metadata, so only text may come before it."""
    before, header, _ = head[:HEAD_BYTES].partition(b"%PDF-")
    return bool(header) and not any(byte < 9 for byte in before)


def has_pages(head: bytes) -> bool:
    return is_pdf(head) or head.startswith(TIFF_MARKS)


def is_heif(head: bytes) -> bool:
    """An AVIF file may pass for one too."""
    return head[4:8] == b"ftyp" and head[8:12].startswith(HEIF_BRANDS)


def is_video(head: bytes) -> bool:
    """An animated image is not one."""
    return VIDEO_START.match(head) is not None
