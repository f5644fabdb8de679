"""Files as cameras, scanners and editors write them, each with the picture that it shows."""

import base64
import io
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
import pillow_heif
from PIL import Image

from .helpers import picture, saved

IMAGE = picture(56, 84)
LOSSLESS = {"PNG": {}, "WEBP": {"lossless": True}, "TIFF": {"compression": "tiff_lzw"}}
# How a picture is stored under each orientation, from the rows and columns that EXIF names.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a.swapaxes(0, 1)[::-1],
    7: lambda a: a.swapaxes(0, 1)[::-1, ::-1],
    8: lambda a: a.swapaxes(0, 1)[:, ::-1],
}


def data_url(data, kind="application/octet-stream"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def url_part(url, kind="image_url", **fields):
    return {"type": kind, kind: {"url": url if isinstance(url, str) else data_url(url)}, **fields}


def file_part(data, filename="scan.pdf", **fields):
    return {"type": "file", "file": {"file_data": data_url(data), "filename": filename, **fields}}


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def encoded(image, format_, **options):
    if format_ != "HEIC":
        return saved(image, format_, **LOSSLESS.get(format_, {}), **options)
    file = io.BytesIO()
    fast = {"preset": "ultrafast"}
    pillow_heif.encode(image.mode, image.size, image.tobytes(), file, enc_params=fast, **options)
    return file.getvalue()


def decoded(data):
    """By a plain decoder. Where a format is lossy, this is the picture that the file holds."""
    is_heic = data[8:11] == b"hei"
    return pillow_heif.open_heif(data).to_pillow() if is_heic else Image.open(io.BytesIO(data))


def oriented(format_, orientation):
    """The file, and its picture when upright."""
    stored = Image.fromarray(STORED[orientation](np.array(IMAGE)))
    undo = STORED[{6: 8, 8: 6}.get(orientation, orientation)]
    upright = undo(np.array(decoded(encoded(stored, format_))))
    return encoded(stored, format_, exif=exif_with(orientation)), Image.fromarray(upright)


def chunk(kind, content):
    checksum = zlib.crc32(kind + content)
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


def png(width, height, rows=b"", depth=8, colour=0):
    """With no rows, it only claims its size."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def deep_png(values, colour):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return png(values.shape[1], len(values), rows, 16, colour)


def tiff(first, *rest):
    """Each page is an image, or an image and its tags."""
    images = []
    for page in (first, *rest):
        image, tags = page if isinstance(page, tuple) else (page, {})
        images.append(image := image.copy())
        image.encoderinfo = {"tiffinfo": tags}
    options = images[0].encoderinfo
    for image in images[1:]:
        image.encoderinfo = {"tiffinfo": {}} | image.encoderinfo
    return saved(images[0], "TIFF", save_all=True, append_images=images[1:], **options)


def pdf(*pages, objects=(), catalog="", trailer=""):
    """A page is its dictionary's entries and its content. The `objects` are numbered from 3."""
    first = 3 + len(objects)
    kids = " ".join(f"{first + 2 * number} 0 R" for number in range(len(pages)))
    bodies = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        *objects,
    ]
    for entries, content in pages:
        bodies.append(f"<< /Type /Page /Parent 2 0 R /Contents {len(bodies) + 2} 0 R {entries} >>")
        bodies.append(pdf_stream(content))
    text, offsets = "%PDF-1.7\n", []
    for number, body in enumerate(bodies, 1):
        offsets.append(f"{len(text):010} 00000 n \n")
        text += f"{number} 0 obj\n{body}\nendobj\n"
    table = f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n{''.join(offsets)}"
    end = f"trailer\n<< /Size {len(bodies) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}\n"
    return f"{text}{table}{end}%%EOF\n".encode()


def pdf_stream(content, entries=""):
    return f"<< /Length {len(content)} {entries} >>\nstream\n{content}\nendstream"


def marked_page(colour, turn=0):
    """A page with a mark in its top left corner, and how it looks at two pixels a point."""
    look = Image.new("RGB", (56, 84), "white")
    look.paste(tuple(255 * channel for channel in colour), (0, 0, 20, 40))
    content = f"{' '.join(map(str, colour))} rg 0 22 10 20 re f"
    return (f"/MediaBox [0 0 28 42] /Rotate {turn}", content), look.rotate(-turn, expand=True)


def video(frames, ticks=None, container="mov", display=None):
    """Lossless, with each frame at a number of tenths of a second."""
    file = io.BytesIO()
    with av.open(file, "w", container) as out:
        width, height = frames[0].size
        codec, pixels = ("png", "rgb24") if container == "mov" else ("ffv1", "bgr0")
        stream = out.add_stream(codec, 10, width=width, height=height, pix_fmt=pixels)
        if display:
            stream.set_display_rotation(*display)
        for image, tick in zip(frames, ticks or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = tick, Fraction(1, 10)
            out.mux(stream.encode(frame))
        out.mux(stream.encode(None))
    return file.getvalue()


def icc_profile(space, tags):
    """A version 2 profile, from the contents of its tags."""
    tags = {b"wtpt": icc_xyz(D50), **tags}
    table, body, start = b"", b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(content))
        body += content + b"\0" * (-len(content) % 4)
    kinds = b"prtrCMYKLab " if space == b"CMYK" else b"mntr" + space + b"XYZ "
    header = struct.pack(">I4xI12s12x4s28x", start + len(body), 0x02100000, kinds, b"acsp")
    return (
        (header + icc_xyz(D50)[8:]).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body
    )


D50 = 0.9642, 1, 0.8249


def icc_xyz(values):
    return struct.pack(">4s4x3i", b"XYZ ", *(round(value * 65536) for value in values))


def icc_curve(light):
    return (
        struct.pack(">4s4xI", b"curv", len(light)) + np.rint(light * 65535).astype(">u2").tobytes()
    )


def srgb_light(signal):
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def srgb_signal(light):
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


def display_p3_profile():
    """With the published colorants, which are adapted to D50."""
    colorants = {
        b"r": (0.51512, 0.24120, -0.00105),
        b"g": (0.29198, 0.69225, 0.04189),
        b"b": (0.15710, 0.06657, 0.78407),
    }
    tags = {c + b"XYZ": icc_xyz(xyz) for c, xyz in colorants.items()}
    curve = icc_curve(srgb_light(np.linspace(0, 1, 1024)))
    return icc_profile(b"RGB ", tags | {c + b"TRC": curve for c in colorants})


def one_colour_cmyk_profile(lab):
    """Every mixture of inks prints as this colour."""
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    colour = bytes([round(lab[0] * 2.55), lab[1] + 128, lab[2] + 128])
    table = struct.pack(">4s4x3Bx", b"mft1", 4, 3, 2) + identity + ramp * 4 + colour * 16 + ramp * 3
    return icc_profile(b"CMYK", {b"A2B0": table})


def twelve_bit(jpeg):
    """The same picture: 16 times the steps of quantization, over 16 times the range."""
    result, at = jpeg[:2], 2
    while (marker := jpeg[at + 1]) != 0xDA:
        end = at + 2 + int.from_bytes(jpeg[at + 2 : at + 4])
        body = jpeg[at + 4 : end]
        if marker == 0xDB:
            steps = np.frombuffer(body[1:], np.uint8).astype(">u2") * 16
            body = bytes([body[0] | 0x10]) + steps.astype(">u2").tobytes()
        elif marker == 0xC0:
            marker, body = 0xC1, b"\x0c" + body[1:]
        result, at = result + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body, end
    return result + jpeg[at:]


def encoded_video(frames, rate=10, container="matroska", codec="ffv1", pixels="bgr0", **options):
    """From PIL images or arrays. Lossless by default."""
    file, images = io.BytesIO(), [Image.fromarray(np.asarray(frame)) for frame in frames]
    with av.open(file, "w", container, options) as out:
        width, height = images[0].size
        stream = out.add_stream(codec, Fraction(rate), width=width, height=height, pix_fmt=pixels)
        for frame in [*map(av.VideoFrame.from_image, images), None]:
            out.mux(stream.encode(frame))
    return file.getvalue()
