"""What large inputs cost: photos' memory, long videos' time, a neighbour's wait, and clean exits.

The model is tiny and random, so the figures are those of everything around it. Linux only.
"""

import argparse
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.common.processes import in_new_process
from benchmarks.server import server
from foveal import LLM, SamplingParams
from foveal.bench.datasets.sample import data_url

PHOTOS, PHOTO_SIZE = 24, (8000, 6000)
CLIP_SECONDS, RATE = 25, 30
CHAT = "/v1/chat/completions"


def write_model(folder: Path) -> None:
    from benchmarks.common.checkpoints import random_models

    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 400}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    folder.mkdir()
    tower["fullatt_block_indexes"] = [0]
    random_models.save_qwen2_5_vl(folder, tower, max_pixels=256 * 28 * 28, **sizes, **heads)


def write_photos(folder: Path) -> None:
    """Half of them are stored sideways, as a phone does, which costs a second copy."""
    from PIL import ExifTags, Image

    from benchmarks.common.workloads import PHOTO

    folder.mkdir()
    for number in range(PHOTOS):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if number % 2 else 1
        photo = Image.open(PHOTO).rotate(number).resize(PHOTO_SIZE)
        photo.save(folder / f"{number}.jpg", quality=90, exif=exif)


def write_videos(folder: Path) -> None:
    """1080p H.264 at 6 Mbit/s with a keyframe every 250 frames: one clip, repeated."""
    import av
    import numpy as np
    from PIL import Image

    from benchmarks.common.workloads import PHOTO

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
    for minutes in (10, 60):
        with av.open(folder / f"{minutes}.mp4", "w") as out, av.open(folder / "clip.mp4") as clip:
            stream = out.add_stream_from_template(clip.streams.video[0])
            for start in range(0, 60 * minutes, CLIP_SECONDS):
                clip.seek(0)
                for packet in filter(lambda p: p.size, clip.demux()):
                    shift = int(start / packet.time_base)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    out.mux(packet)


def post(address: str, body: dict[str, Any]) -> int:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST", CHAT, json.dumps(body), {"Content-Type": "application/json"})
        (reply := connection.getresponse()).read()
        return reply.status


def asking(*parts: object, **fields: object) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, **fields}


def seconds(address: str, body: dict[str, Any], status: int = 200) -> float:
    start = time.monotonic()
    if (found := post(address, body)) != status:
        raise RuntimeError(f"the server answered {found}")
    return time.monotonic() - start


def resident_megabytes(address: str) -> float:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return float(re.findall(r"^process_resident_memory_bytes (\S+)", text, re.M)[0]) / 1e6


def batch(model: str, items: Path, output: Path) -> tuple[int, float]:
    """Its exit status, and its peak memory in MB."""
    command = [
        sys.executable,
        "-m",
        "foveal",
        "batch",
        model,
        items,
        "-o",
        output,
        "--max-tokens=1",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    return os.waitstatus_to_exitcode(status), usage.ru_maxrss * 1024 / 1e6


def photos(model: str, folder: Path) -> None:
    in_new_process(write_photos, files := folder / "photos")
    status, peak = batch(model, files, folder / "photos.jsonl")
    print(f"{PHOTOS} photos in a job: status {status}, peak {peak:.0f} MB")
    bodies = [
        asking({"image_url": data_url("image/jpeg", p.read_bytes())}) for p in files.iterdir()
    ]
    with server(model) as address, ThreadPoolExecutor(PHOTOS) as pool:
        idle = resident_megabytes(address)
        list(pool.map(lambda body: seconds(address, body), bodies))
        print(f"A server: {idle:.0f} MB idle, {resident_megabytes(address):.0f} MB after them")


def videos(model: str, folder: Path) -> None:
    in_new_process(write_videos, files := folder / "videos")
    llm = LLM(model, mm_processor_kwargs={"num_frames": 8}, mm_processor_cache_gb=0)
    for minutes in (10, 60):
        path, times = files / f"{minutes}.mp4", []
        for _ in range(3):
            start = time.monotonic()
            llm.chat(asking({"video": path})["messages"], SamplingParams(max_tokens=1), False)
            times.append(time.monotonic() - start)
        size = path.stat().st_size / 1e9
        print(f"8 frames of {minutes} minutes ({size:.2f} GB): {median(times):.1f} s")


def neighbours(model: str, _: Path) -> None:
    """The longest wait of short requests, one after another, beside each heavy one."""
    from benchmarks.common.workloads import PHOTO

    def beside(name: str, work: Callable[[], float], body: dict[str, Any]) -> None:
        with ThreadPoolExecutor(1) as pool:
            heavy, waits = pool.submit(work), [seconds(address, body)]
            while not heavy.done():
                waits.append(seconds(address, body))
        print(f"Beside {name} ({heavy.result():.1f} s): longest wait {max(waits):.2f} s")

    image = asking({"image_url": data_url("image/jpeg", Path(PHOTO).read_bytes())})
    long_chat = asking("The cat sat. " * 607_000)
    scored = asking("a", n=16, max_tokens=1000, ignore_eos=True, logprobs=True, top_logprobs=20)
    with server(model, "--allowed-media-domains=127.0.0.1") as address, ExitStack() as stack:
        seconds(address, image)
        beside("7.9M characters", lambda: seconds(address, long_chat, 400), asking("a"))
        beside("16 x 1000 x 20 logprobs", lambda: seconds(address, scored), asking("a"))
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=64))
        slow = asking({"image_url": f"http://127.0.0.1:{silent.getsockname()[1]}/"})
        with ThreadPoolExecutor(64) as pool:
            stalled = lambda: max(pool.map(lambda _: seconds(address, slow, 400), range(64)))  # noqa: E731
            beside("64 stalled URLs", stalled, image)


def exits(model: str, folder: Path, runs: int = 200) -> None:
    (items := folder / "one.jsonl").write_text('{"prompt": "a"}\n')
    with ThreadPoolExecutor(3 * len(os.sched_getaffinity(0))) as pool:  # That keeps it busy.
        ends = pool.map(lambda n: batch(model, items, folder / f"{n}.jsonl")[0], range(runs))
        print(f"Exit statuses of {runs} one-item jobs: {dict(Counter(ends))}")


def main() -> None:
    parts = {part.__name__: part for part in (photos, videos, neighbours, exits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, help="videos needs 3.2 GB in TMPDIR")
    parser.add_argument("--model", help="in the place of the tiny one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not (model := arguments.model):
            in_new_process(write_model, Path(model := f"{scratch}/model"))
        for name in [arguments.only] if arguments.only else parts:
            parts[name](model, Path(scratch))


if __name__ == "__main__":
    main()
