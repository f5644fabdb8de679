"""What large inputs cost: photos' and PDFs' memory, long videos' time, and a neighbour's wait.

The model is tiny unless --model names one, so the figures are those of everything around it. `pdf`
always has its own, and needs reportlab. `videos` needs 3.2 GB in TMPDIR. Linux only.
"""

import io
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from benchmarks.common.checkpoints import locate
from benchmarks.common.flags import new_parser
from benchmarks.common.measuring import in_new_process, timed
from benchmarks.common.servers import HOST, NO_ACCESS_LOG, NO_DRAFTS, foveal_server, peak_resident
from benchmarks.common.workloads import CHAT, PHOTO, Request, asking, image_part
from foveal import LLM, FovealError, SamplingParams
from foveal.utils import system

FOVEAL = (sys.executable, "-m", "foveal")
PHOTOS, PHOTO_SIZE = 24, (8000, 6000)
CLIP_SECONDS, RATE = 25, 30
MINUTES, PAGES, JOBS = (10, 60), (20, 2000), 200
WATCH_SECONDS = 45
ONE_TOKEN = {"max_tokens": 1}


def write_photos(folder: Path) -> None:
    """Half of them are stored sideways, as a phone does, which costs a second copy."""
    folder.mkdir()
    for number in range(PHOTOS):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if number % 2 else 1
        photo = Image.open(PHOTO).rotate(number).resize(PHOTO_SIZE)
        photo.save(folder / f"{number}.jpg", quality=90, exif=exif)


def write_videos(folder: Path) -> None:
    """1080p H.264 at 6 Mbit/s with a keyframe every 250 frames: one clip, repeated."""
    import av

    folder.mkdir()
    scene = np.asarray(Image.open(PHOTO).resize((1920 + CLIP_SECONDS * RATE, 1080)))
    noise = np.random.default_rng(0).integers(0, 16, (1080 + RATE, 1920, 3), np.uint8)
    with av.open(folder / "clip.mp4", "w") as out:
        options = {"preset": "veryfast", "g": "250", "b": "6M"}
        stream = out.add_stream("libx264", RATE, options, width=1920, height=1080)
        for n in range(CLIP_SECONDS * RATE):
            pixels = scene[:, n : n + 1920] ^ noise[n % RATE :][:1080]
            out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        out.mux(stream.encode(None))
    for minutes in MINUTES:
        with av.open(folder / f"{minutes}.mp4", "w") as out, av.open(folder / "clip.mp4") as clip:
            stream = out.add_stream_from_template(clip.streams.video[0])
            for start in range(0, 60 * minutes, CLIP_SECONDS):
                clip.seek(0)
                for packet in filter(lambda p: p.size, clip.demux()):
                    shift = int(start / packet.time_base)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    out.mux(packet)


def batch(model: Path, items: Path, output: Path) -> tuple[int, float]:
    """Its exit status, and its peak memory in MB."""
    command = [*FOVEAL, "batch", model, items, "-o", output, "--max-tokens=1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    return os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024 / 1e6


def photos(model: Path, folder: Path) -> None:
    in_new_process(write_photos, files := folder / "photos")
    status, peak = batch(model, files, folder / "photos.jsonl")
    print(f"{PHOTOS} photos in a job: status {status}, peak {peak:.0f} MB")
    bodies = [asking(image_part(path.read_bytes())) | ONE_TOKEN for path in files.iterdir()]
    with foveal_server(model) as server, ThreadPoolExecutor(PHOTOS) as pool:
        before = server.metrics()
        list(pool.map(lambda body: server.read(CHAT, body), bodies))
        sizes = (m["process_resident_memory_bytes"] / 1e6 for m in (before, server.metrics()))
        print("A server: {:.0f} MB idle, {:.0f} MB after them".format(*sizes))


def videos(model: Path, folder: Path) -> None:
    in_new_process(write_videos, files := folder / "videos")
    llm = LLM(model, mm_processor_kwargs={"num_frames": 8}, mm_processor_cache_gb=0)
    for minutes in MINUTES:
        chat = asking({"video": (path := files / f"{minutes}.mp4")})["messages"]
        times = [timed(llm.chat, chat, SamplingParams(**ONE_TOKEN), False)[0] for _ in range(3)]
        size = path.stat().st_size / 1e9
        print(f"8 frames of {minutes} minutes ({size:.2f} GB): {median(times):.1f} s")


def neighbours(model: Path, _: Path) -> None:
    """The longest wait of short requests, one after another, beside each heavy one."""

    def seconds(body: dict[str, Any], status: int = 200) -> float:
        return timed(server.read, CHAT, ONE_TOKEN | body, status)[0]

    def beside(name: str, work: Callable[[], float], body: dict[str, Any]) -> None:
        heavy, waits = pool.submit(work), [seconds(body)]
        while not heavy.done():
            waits.append(seconds(body))
        print(f"Beside {name} ({heavy.result():.1f} s): longest wait {max(waits):.2f} s")

    long_chat = asking("The cat sat. " * 607_000)
    scored = {"n": 16, "max_tokens": 1000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    with (
        foveal_server(model, f"--allowed-media-domains={HOST}") as server,
        socket.create_server((HOST, 0), backlog=64) as silent,
        ThreadPoolExecutor(1 + 64) as pool,
    ):
        seconds(image := asking(image_part(PHOTO.read_bytes())))
        beside("7.9M characters", lambda: seconds(long_chat, 400), asking("a"))
        beside("16 x 1000 x 20 logprobs", lambda: seconds(asking("a") | scored), asking("a"))
        slow = [asking({"image_url": f"http://{HOST}:{silent.getsockname()[1]}/"})] * 64
        beside("64 stalled URLs", lambda: max(pool.map(seconds, slow, [400] * 64)), image)


def stream(model: Path, _: Path) -> None:
    """A text stream's gaps, until the first token about a photo of 12 megapixels."""
    Image.open(PHOTO).resize((4032, 3024)).save(jpeg := io.BytesIO(), "JPEG", quality=90)
    question = Request("What is this?", [jpeg.getvalue()]).body(1)
    with ThreadPoolExecutor(1) as pool, foveal_server(model, NO_ACCESS_LOG, NO_DRAFTS) as server:
        tokens = server.token_times(Request("Once"), 8000)
        times, answer = [next(tokens)], pool.submit(server.read, CHAT, question)
        for now in tokens:
            times.append(now)
            if (answer.done() and answer.result()) or now > times[0] + WATCH_SECONDS:
                break
    gaps = np.diff(times)
    print(f"In {sum(gaps):.0f} s: longest wait {max(gaps):.2f} s, median {median(gaps):.2f} s")


def exits(model: Path, folder: Path) -> None:
    (items := folder / "one.jsonl").write_text('{"prompt": "a"}\n')
    with ThreadPoolExecutor(3 * system.usable_cores()) as pool:  # That keeps the machine busy.
        ends = pool.map(lambda n: batch(model, items, folder / f"{n}.jsonl")[0], range(JOBS))
        print(f"Exit statuses of {JOBS} one-item jobs: {dict(Counter(ends))}")


def pdf(_: Path, folder: Path) -> None:
    from benchmarks.common.pages import write_pages

    model = locate("tiny-reader", folder)
    for pages in PAGES:
        write_pages(path := folder / f"{pages}.pdf", pages)
        result, start, first, peak = folder / f"{pages}/{pages}.md", time.monotonic(), 0.0, 0
        with subprocess.Popen(
            [*FOVEAL, "ocr", model, path, "-o", result.parent, "--dpi=72"]
        ) as ocr:
            while ocr.poll() is None:
                peak = max(peak, peak_resident(ocr.pid))
                time.sleep(0.1)
                if not first and result.exists() and "<!-- page 1 -->" in result.read_text():
                    first = time.monotonic() - start
        if ocr.returncode:
            raise FovealError(f"foveal ocr exited with status {ocr.returncode}")
        times = f"the first written after {first:.1f} s, all after {time.monotonic() - start:.0f} s"
        print(f"A PDF of {pages} pages: peak {peak / 1e6:.0f} MB, {times}")


PARTS = {part.__name__: part for part in (photos, videos, neighbours, stream, exits, pdf)}
parser = new_parser(__doc__, "--checkpoints")
parser.add_argument("parts", nargs="+", choices=PARTS)
parser.add_argument("--model", help="on the hub, or a random one such as qwen2.5-vl-3b")


def main(parts: list[str], model: str | None, checkpoints: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = locate(model, checkpoints) if model else locate("tiny-qwen2.5-vl", Path(scratch))
        for name in parts:
            PARTS[name](path, Path(scratch))
