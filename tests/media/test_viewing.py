"""A file gives the picture that an ordinary viewer shows, beside a clean twin of that picture."""

import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from foveal import InputError
from foveal.media.documents import pages_of
from foveal.media.images import load_image
from foveal.media.videos import load_video
from support import media_files as files
from support.helpers import chat, picture, saved, user
from support.media_files import IMAGE, encoded, url_part

COLOURS = np.array([(30, 170, 60), (200, 60, 50), (60, 90, 220), (128, 128, 128), (235, 200, 170)])
# From linear BT.709, as SMPTE EG 432-1 and ITU-R BT.2087 give them.
TO_P3 = np.array([(0.8225, 0.1775, 0), (0.0332, 0.9668, 0), (0.0171, 0.0724, 0.9105)])
TO_2020 = np.array([(0.6274, 0.3293, 0.0433), (0.0691, 0.9195, 0.0114), (0.0164, 0.0880, 0.8956)])
P3_COLOURS = 255 * files.srgb_signal(files.srgb_light(COLOURS / 255) @ TO_P3.T)


def swatches(colours):
    return Image.fromarray(np.rint(colours)[None].repeat(32, 0).repeat(32, 1).astype(np.uint8))


def assert_shows(image, colours, within):
    assert image.mode == "RGB"
    np.testing.assert_allclose(np.asarray(image, int)[16, 16::32], colours, 0, within)


@pytest.mark.parametrize("format_", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF", "HEIC"])
def test_a_display_p3_photo_has_its_srgb_twin_s_colours(format_):
    data = encoded(swatches(P3_COLOURS), format_, icc_profile=files.display_p3_profile())
    # The green's red channel triples any error, and a lossy format adds its own.
    assert_shows(load_image(data), COLOURS, within=2 if format_ in files.LOSSLESS else 9)


@pytest.mark.parametrize("mode", ["P", "RGBA", "RGB"])
def test_a_caller_s_image_is_converted_once_and_left_as_it_was(mode):
    stored = swatches(P3_COLOURS).convert(mode, palette=Image.Palette.ADAPTIVE)
    given = Image.open(io.BytesIO(saved(stored, icc_profile=files.display_p3_profile())))
    assert_shows(load_image(load_image(given)), COLOURS, within=2)
    assert given.tobytes() == stored.tobytes()


def test_grey_and_cmyk_profiles_are_applied():
    linear = files.icc_profile(b"GRAY", {b"kTRC": files.icc_curve(np.linspace(0, 1, 2))})
    grey = saved(Image.new("L", (32, 32), 55), icc_profile=linear)
    assert_shows(load_image(grey), [(128, 128, 128)], within=1)

    inks, profile = (
        Image.new("CMYK", (32, 32), (203, 13, 255, 0)),
        files.one_colour_cmyk_profile((60, -50, 45)),
    )
    cms = ImageCms.profileToProfile(
        inks, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
    )
    assert cms.getpixel((0, 0))[1] < 200  # Plain arithmetic gives 242.
    for format_ in ("JPEG", "TIFF"):
        assert_shows(
            load_image(saved(inks, format_, icc_profile=profile)), [cms.getpixel((0, 0))], 1
        )


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        b"junk",
        files.one_colour_cmyk_profile((0, 0, 0)),
    ],
    ids=["sRGB", "damaged", "of another space"],
)
def test_a_profile_that_a_viewer_passes_over_changes_no_pixel(profile):
    assert load_image(saved(IMAGE, icc_profile=profile)).tobytes() == IMAGE.tobytes()


def test_code_points_stand_in_for_a_profile():
    png = saved(swatches(P3_COLOURS))
    assert_shows(
        load_image(png[:33] + files.chunk(b"cICP", bytes([12, 13, 0, 1])) + png[33:]), COLOURS, 3
    )
    avif = encoded(swatches(P3_COLOURS), "AVIF")
    assert_shows(load_image(avif.replace(b"nclx\0\x01", b"nclx\0\x0c")), COLOURS, 9)
    heic = io.BytesIO()
    points = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6}
    pillow_heif.from_pillow(swatches(P3_COLOURS)).save(heic, full_range_flag=1, **points)
    assert_shows(load_image(heic.getvalue()), COLOURS, 9)


def pq(light):
    power = (light * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(light):
    display = light * 203 / 1000
    scene = display * (display @ [0.2627, 0.6780, 0.0593])[:, None] ** (-0.2 / 1.2)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


def clip(signal, **tags):
    """One frame, losslessly, in 10 bits."""
    deep = np.rint(signal * 65535).astype(np.uint16)[None].repeat(32, 0).repeat(32, 1)
    with av.open(file := io.BytesIO(), "w", "matroska") as out:
        stream = out.add_stream("ffv1", 10, width=deep.shape[1], height=32, pix_fmt="gbrp10le")
        frame = av.VideoFrame.from_ndarray(deep, "rgb48le").reformat(format="gbrp10le")
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        out.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    ("transfer", "curve"), [(16, pq), (18, hlg), (14, lambda x: x ** (1 / 2.4))]
)
def test_an_hdr_or_wide_video_looks_like_its_ordinary_twin(transfer, curve):
    colours = np.array(
        [(90, 170, 80), (200, 90, 80), (128, 128, 128), (40, 40, 40), (225, 200, 170)]
    )
    signal = curve((colours / 255) ** 2.4 @ TO_2020.T)
    [frame] = load_video(clip(signal, color_trc=transfer, color_primaries=9)).frames([0])
    assert_shows(frame, colours, within=6)  # A step of PQ's 8-bit signal is up to 4 of these.


def test_hdr_highlights_keep_their_order_and_their_hue():
    light = np.array([(0.8,) * 3, (1,) * 3, (1.3,) * 3, (4, 1, 1)]) @ TO_2020.T
    [frame] = load_video(clip(pq(light), color_trc=16, color_primaries=9)).frames([0])
    *greys, red = np.asarray(frame, int)[16, 16::32]
    assert 225 < greys[0][1] < greys[1][1] < greys[2][1]
    assert red[0] == 255 and abs(red[1] - 255 * 0.25 ** (1 / 2.4)) < 8


@pytest.mark.parametrize("format_", ["TIFF", "PNG", "JPEG", "BMP"])
def test_pixels_that_are_not_square_are_stretched(format_):
    fax = saved(stored := picture(204, 49), format_, dpi=(204, 98))
    twin = files.decoded(fax).resize((204, 102), Image.Resampling.BICUBIC)
    assert load_image(fax).tobytes() == twin.tobytes()
    assert [page.size for page in pages_of(fax)] == [(204, 102)]
    assert load_image(files.decoded(fax).resize((9, 9))).size == (9, 9)
    for dpi in ((300, 300), (300, 299), (300, 1)):
        assert load_image(saved(stored, format_, dpi=dpi)).size == stored.size


@pytest.mark.parametrize("format_", ["TIFF", "PNG"])
def test_a_sideways_fax_is_stretched_along_its_stored_side(format_):
    fax = saved(picture(204, 49), format_, dpi=(204, 98), exif=files.exif_with(6))
    assert load_image(fax).size == (102, 204)


def test_an_anamorphic_video_is_stretched():
    with av.open(file := io.BytesIO(), "w", "mp4") as out:
        stream = out.add_stream("mpeg4", 10, width=48, height=32)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        out.mux(stream.encode(av.VideoFrame.from_image(picture(48, 32))) + stream.encode(None))
    video = load_video(file.getvalue())
    assert video.size == next(video.frames([0])).size == (64, 32)


def test_the_reply_tells_of_the_pages_and_frames_that_went_unseen(vlm, caplog):
    scan = files.tiff(IMAGE, (picture(7, 9), {254: 1}), picture(), picture())
    animation = saved(IMAGE, "WEBP", save_all=True, append_images=[picture(56, 84, 1)])
    phone = saved(IMAGE, "MPO", save_all=True, append_images=[picture()])
    parts = [*map(url_part, (scan, saved(IMAGE), animation, phone)), Image.open(io.BytesIO(scan))]
    reports = chat(vlm, user(*parts)).media
    assert [report.omitted_frames for report in reports] == [2, 0, 1, 0, 2]
    assert "the model sees only the first" in caplog.text


PAGE = "/MediaBox [0 0 200 100] /Resources << /Font << /F 3 0 R >> >>"
HELVETICA = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"
JAPANESE = (
    "<< /Type /Font /Subtype /Type0 /BaseFont /HeiseiMin-W3 /Encoding /UniJIS-UCS2-H "
    "/DescendantFonts [<< /Type /Font /Subtype /CIDFontType0 /BaseFont /HeiseiMin-W3 "
    "/CIDSystemInfo << /Registry (Adobe) /Ordering (Japan1) /Supplement 2 >> "
    "/FontDescriptor << /FontName /HeiseiMin-W3 /Flags 6 /FontBBox [0 -200 1000 900] >> >>] >>"
)


def ink(document):
    [page] = pages_of(document)
    return np.asarray(page.load().convert("L")) < 128


def written(text, font=HELVETICA, mode=0):
    return files.pdf((PAGE, f"BT /F 40 Tf {mode} Tr 20 30 Td {text} Tj ET"), objects=[font])


@pytest.mark.parametrize("text", ["<54088A08>", "<00418A08>"])
def test_letters_whose_font_is_not_embedded_are_drawn_or_the_font_is_named(text):
    """Which of the two depends on the fonts of the host."""
    try:
        assert ink(written(text, JAPANESE))[:, 125:].any()
    except InputError as error:
        assert "needs the font 'HeiseiMin-W3'" in str(error)


def test_text_that_is_blank_by_design_is_no_missing_font():
    assert not ink(written("<54088A08>", JAPANESE, mode=3)).any()  # A scan's layer for searching.
    assert ink(written("<004100203000>", JAPANESE)).any()
    glyphs = (
        "<< /Type /Font /Subtype /Type3 /FontBBox [0 0 1 1] /FontMatrix [1 0 0 1 0 0] "
        "/FirstChar 97 /LastChar 97 /Widths [1] "
        "/Encoding << /Differences [97 /a] >> /CharProcs << /a 4 0 R >> >>"
    )
    objects = [glyphs, files.pdf_stream("1 0 0 0 0 0 d1")]
    assert not ink(files.pdf((PAGE, "BT /F 40 Tf (a) Tj ET"), objects=objects)).any()


@pytest.mark.parametrize("appearance", ["/AP << /N 5 0 R >>", ""])
def test_a_filled_field_shows_without_a_form(appearance):
    field = "<< /Subtype /Widget /FT /Tx /T (sum) /V (4711) /F 4 /Rect [10 10 190 90] "
    field += f"/DA (/F 40 Tf 0 g) {appearance} >>"
    entries = "/Subtype /Form /BBox [0 0 180 80] /Resources << /Font << /F 3 0 R >> >>"
    objects = [HELVETICA, field, files.pdf_stream("BT /F 40 Tf 10 20 Td (4711) Tj ET", entries)]
    page = (f"{PAGE} /Annots [4 0 R]", "")
    twin = ink(files.pdf(page, objects=objects, catalog="/AcroForm << /Fields [4 0 R] >>"))
    assert twin.any() and np.array_equal(ink(files.pdf(page, objects=objects)), twin)


def test_a_pdf_may_lack_its_last_bytes_but_no_object():
    whole = written("(4711)")
    for missing in range(1, 8):
        assert np.array_equal(ink(whole[:-missing]), ink(whole))
    for cut in (
        whole[: whole.index(b"xref") - 30],
        whole + b"5 0 obj\n<< /Length 9 >>\nstream\nBT",
    ):
        with pytest.raises(InputError, match="it is cut off"):
            pages_of(cut)


def test_a_large_arithmetic_jpeg_equals_its_huffman_twin():
    """The file is `jpegtran -arithmetic` of that twin. A comment pushes it over 64 KiB."""
    data = (Path(__file__).parent / "data" / "arithmetic.jpg").read_bytes()
    large = data[:2] + b"\xff\xfe" + (65_002).to_bytes(2) + b" " * 65_000 + data[2:]
    assert load_image(large).tobytes() == load_image(data).tobytes()
    assert np.abs(np.asarray(load_image(large), int) - load_image(saved(IMAGE, "JPEG"))).max() <= 2


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(options):
    for seed in range(8):
        whole = saved(picture(56, 84, seed), "JPEG", exif=files.exif_with(6), **options)
        for missing in (1, 2):
            assert load_image(whole[:-missing]).tobytes() == load_image(whole).tobytes()
        for missing in (9, 40, len(whole) // 2):
            with pytest.raises(InputError, match="truncated"):
                load_image(whole[:-missing])


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_12_bit_jpeg_looks_like_its_8_bit_twin(mode):
    twin = saved(swatches(COLOURS).convert(mode), "JPEG", subsampling=0, exif=files.exif_with(3))
    deep = files.twelve_bit(twin)
    assert np.abs(np.asarray(load_image(deep), int) - load_image(twin)).max() <= 2
    with pytest.raises(InputError):
        load_image(deep[:-40])
