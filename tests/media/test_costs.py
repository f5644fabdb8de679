"""Media cost the work and the memory that their answer needs, and no more."""

import ctypes
import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from foveal import LLM, InputError
from foveal.media.decoding import pdf, process, process_main, video_file
from foveal.media.documents import pages_of, split_pages
from foveal.media.videos import load_video
from foveal.prompts.chat import ChatOptions
from foveal.prompts.multimodal.decode_queue import Claim
from support import media_files as files
from support.engines import client_of
from support.helpers import chat, picture, saved, user
from support.media_files import file_part, url_part

FRAMES = 150
CLOSED = {"x264-params": "keyint=20:scenecut=0:bframes=3:b-adapt=0"}
OPEN = {"x264-params": CLOSED["x264-params"] + ":open-gop=1"}
OLDER = {"g": "20", "bf": "2"}


def moving(container, codec, options, rate=25):
    """Every frame differs from the others."""
    scene = np.asarray(picture(16 + FRAMES // 4, 12).resize((64 + FRAMES, 48)))
    with av.open(file := io.BytesIO(), "w", container) as out:
        stream = out.add_stream(codec, rate, options, width=64, height=48, pix_fmt="yuv420p")
        for number in range(FRAMES):
            pixels = np.ascontiguousarray(scene[:, number : number + 64])
            out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        out.mux(stream.encode(None))
    return file.getvalue()


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each frame that is decoded."""
    frames, frames_of = [], video_file.frames_of
    monkeypatch.setattr(
        video_file,
        "frames_of",
        lambda packets: (frames.append(1) or f for f in frames_of(packets)),
    )
    return frames


@pytest.mark.parametrize(
    ("container", "codec", "options", "seeks"),
    [
        ("mp4", "libx264", CLOSED, True),
        ("mp4", "libx264", OPEN, True),
        ("matroska", "libx264", OPEN, True),
        ("mpegts", "libx264", OPEN, True),
        ("flv", "libx264", CLOSED, True),
        ("webm", "libvpx-vp9", {"g": "20", "deadline": "realtime"}, True),
        ("mp4", "libx265", {"x265-params": "keyint=20:log-level=none"}, True),
        ("mpegts", "mpeg2video", OLDER, True),
        ("mpeg", "mpeg2video", OLDER, False),
        ("avi", "mpeg4", OLDER, False),
        ("avi", "libx264", CLOSED, False),
        ("avi", "libx264", OPEN, False),
        ("mp4", "libx264", {"x264-params": "keyint=20:intra-refresh=1:bframes=0"}, False),
    ],
)
def test_seeking_gives_the_frames_that_decoding_all_gives(
    decoded, container, codec, options, seeks
):
    data = moving(container, codec, options)
    with av.open(io.BytesIO(data)) as plain:
        every = [frame.to_image().tobytes() for frame in plain.decode(video=0)]
    video = load_video(data)
    for indices in ([0, 59, 60, 60, 61, 99, 149], range(3, FRAMES, 37), [138], [0, 145]):
        decoded.clear()
        assert [every.index(frame.tobytes()) for frame in video.frames(indices)] == list(indices)
    assert not seeks or len(decoded) < 40


def test_a_video_that_cannot_fit_is_refused_before_it_is_decoded(family, decoded):
    llm = LLM(family("qwen2.5-vl").folder, max_model_len=512)
    with pytest.raises(InputError, match=r"maximum context length .* lower num_frames") as raised:
        chat(llm, user({"video": moving("mp4", "libx264", CLOSED, rate=1)}))
    assert "max_image_tokens" not in str(raised.value)
    assert len(decoded) == 1


@pytest.mark.parametrize("kind", ["pdf", "tiff", "images"])
def test_pages_that_cannot_fit_are_refused_before_any_is_decoded(vlm, monkeypatch, kind):
    parts = {
        "pdf": lambda n: [file_part(files.pdf(*[files.marked_page((0, 0, 0))[0]] * n))],
        "tiff": lambda n: [file_part(files.tiff(*[files.IMAGE] * n))],
        "images": lambda n: [url_part(saved(files.IMAGE, "JPEG"))] * n,
    }[kind]
    assert (
        len(chat(vlm, user(*parts(12))).media) == 12
    )  # They fit, though 12 square ones would not.
    too_many = user(*parts(200))
    monkeypatch.setattr(pdf, "draw_page", lambda *_: pytest.fail("a page was drawn"))
    monkeypatch.setattr(Image.Image, "resize", lambda *_: pytest.fail("an image was decoded"))
    with pytest.raises(InputError, match=r"image 16\b.*maximum context length is 1024 tokens"):
        chat(vlm, too_many)


COLOURS = [(1, 0, 0), (0, 1, 0), (0, 0, 1)] * 3
PAGES, LOOKS = zip(*map(files.marked_page, COLOURS), strict=True)


def test_a_pdf_is_sent_and_opened_once_for_all_its_pages(monkeypatch, tmp_path):
    sent, data, send = [], files.pdf(*PAGES), process.send
    monkeypatch.setattr(process, "send", lambda *given: sent.append(given[2]) or send(*given))
    (path := tmp_path / "a.pdf").write_bytes(files.pdf(*PAGES[::-1]))
    ours, theirs = pages_of(data), [*split_pages(path, data)]
    path.unlink()  # Only a file that has stayed open can still be drawn.
    for first, second, look in zip(ours, theirs[::-1], LOOKS, strict=True):
        assert first.load().tobytes() == second.load().tobytes() == look.tobytes()
    assert b"".join(sent) == data


def test_a_large_pdf_is_reopened_before_it_fills_the_memory(monkeypatch):
    monkeypatch.setattr(process_main, "KEPT_BYTES", len(data := files.pdf(*PAGES)) // 2)
    decode, documents = process_main.PdfDecoder(), []
    decode(data, True, None, None, 144)
    for number, look in enumerate(LOOKS):
        assert decode(b"", False, None, None, 144, number)[1] == look.tobytes()
        documents.append(decode.document)
    assert [number for number, each in enumerate(documents) if each is None] == [3, 7]


@pytest.mark.parametrize(
    "options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}, {"mode": "I;16B"}]
)
def test_a_tiff_s_page_is_found_without_parsing_those_before_it(monkeypatch, tmp_path, options):
    grey = [picture(seed=seed).convert("L") for seed in range(9)]
    first, *rest = grey
    if "mode" in options:  # Pillow writes this mode big-endian.
        doubled = (np.asarray(page).repeat(2).tobytes() for page in grey)
        first, *rest = (Image.frombytes("I;16B", first.size, pixels) for pixels in doubled)
    first.save(path := tmp_path / "a.tif", save_all=True, append_images=rest, **options)
    data, load = path.read_bytes(), TiffImagePlugin.ImageFileDirectory_v2.load
    for pages in (pages_of(data), [*split_pages(path, data)]):
        assert [page.load().tobytes() for page in pages] == [
            page.convert("RGB").tobytes() for page in grey
        ]
        places = set()
        with monkeypatch.context() as patch:
            patch.setattr(
                TiffImagePlugin.ImageFileDirectory_v2,
                "load",
                lambda self, file, places=places: places.add(file.tell()) or load(self, file),
            )
            pages[-1].load()
        assert len(places) == 1


def test_a_slow_pdf_holds_up_no_other_pdf_or_image(vision_folder, monkeypatch):
    monkeypatch.setattr("foveal.utils.system.usable_cores", lambda *_: 2)
    llm, send = LLM(vision_folder), process.send
    is_drawing, is_free = threading.Event(), threading.Event()

    def slowly(pipe, fields, data):
        if fields["arguments"].get("number") == 1:
            is_drawing.set()
            assert is_free.wait(20)
        send(pipe, fields, data)

    def prepare(*parts):
        return Claim(queue).run(
            lambda: client_of(llm).prompts.from_chat(user(*parts), ChatOptions())
        )

    monkeypatch.setattr(process, "send", slowly)
    queue = client_of(llm).decode_queue
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(prepare, file_part(files.pdf(*PAGES[:2])))
        assert is_drawing.wait(20)
        assert len(prepare(file_part(files.pdf(PAGES[0])), picture()).media) == 2
        is_free.set()
        assert len(slow.result().media) == 2


MAPPED = """
import ctypes, sys, foveal

class Totals(ctypes.Structure):
    size = ctypes.c_size_t
    _fields_ = [("before", size * 4), ("mapped", size), ("after", size * 5)]

totals = ctypes.CDLL(None).mallinfo2
totals.restype = Totals
from PIL import Image
prompt = {"prompt": "<image>", "multi_modal_data": {"image": Image.new("RGB", (9, 9))}}
foveal.LLM(sys.argv[1]).generate(prompt, use_tqdm=False)
bytearray(30 << 20)  # By default, freeing this sends every smaller block to an arena.
before, block = totals().mapped, bytearray(16 << 20)
print(totals().mapped - before)
"""


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="it is about glibc")
def test_a_block_of_pixels_is_mapped_on_its_own_so_that_freeing_returns_it(vision_folder):
    assert int(subprocess.check_output([sys.executable, "-c", MAPPED, vision_folder])) >= 16 << 20
