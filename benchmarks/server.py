"""What the server adds: its start, its cost per token, and a stream's waits beside a photo."""

import argparse
import http.client
import io
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from PIL import Image

from benchmarks.common.workloads import LM, PHOTO, VLM, WORKLOADS
from benchmarks.full_size import random_checkpoint
from foveal import LLM, SamplingParams
from foveal.bench.datasets.sample import data_url


@contextmanager
def server(model: str, *flags: str) -> Iterator[str]:
    """Its address, once it has answered /health."""
    command = [sys.executable, "-m", "foveal", "serve", model, "--port=0", *flags]
    command += ["--device=cpu", "--disable-uvicorn-access-log"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"serving .* at http://(\S+)", line) for line in process.stderr)
            address = next(filter(None, found))[1]
            with closing(http.client.HTTPConnection(address)) as connection:
                connection.request("GET", "/health")
                connection.getresponse().read()
            yield address
        finally:
            process.kill()


def token_times(address: str, path: str, **body: Any) -> Iterator[float]:
    with closing(http.client.HTTPConnection(address)) as connection:
        body = {"stream": True, "temperature": 0, "ignore_eos": True} | body
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        yield from (time.monotonic() for line in response if line.startswith(b"data: {"))


def ready_seconds() -> float:
    start = time.monotonic()
    with server(VLM):
        return time.monotonic() - start


def per_token(rounds: int) -> tuple[list[float], list[float]]:
    """In process and over HTTP, in turns, so that both meet the same noise."""
    chat, llm, offline, online = WORKLOADS["chat"], LLM(LM, device="cpu"), [], []
    gaps = 32  # The machine's speed changes within seconds, so the turns are short.
    params = SamplingParams(temperature=0, max_tokens=gaps + 1, ignore_eos=True)
    with server(LM) as address:
        prompt = chat.make_request(0).prompt  # Cached after the first round.
        for _ in range(rounds):
            metrics = llm.generate(prompt, params, use_tqdm=False)[0].metrics
            offline.append((metrics.last_token_ts - metrics.first_token_ts) / gaps)
            times = list(
                token_times(address, "/v1/completions", prompt=prompt, max_tokens=gaps + 1)
            )
            online.append((times[-1] - times[0]) / gaps)
    return offline, online


def waits_beside_photo(model: str, size: tuple[int, int], limit: float) -> tuple[list[float], bool]:
    """A text stream's gaps until the photo's first token or the limit, and which came first."""
    Image.open(PHOTO).resize(size).save(jpeg := io.BytesIO(), "JPEG", quality=90)
    url = data_url("image/jpeg", jpeg.getvalue())
    messages = [{"role": "user", "content": [{"image_url": url}, "What is this?"]}]
    answered, times = threading.Event(), []
    with server(model) as address:

        def ask() -> None:
            for _ in token_times(address, "/v1/chat/completions", messages=messages, max_tokens=1):
                answered.set()

        for now in token_times(address, "/v1/completions", prompt="Once", max_tokens=8000):
            times.append(now)
            if len(times) == 1:
                threading.Thread(target=ask, daemon=True).start()
            if answered.is_set() or now > times[0] + limit:
                break
        return [later - earlier for earlier, later in pairwise(times)], answered.is_set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--one-view", metavar="FOLDER", type=Path, help="keeps a random Qwen2.5-VL")
    parser.add_argument("--photo", default="4032x3024", help="the large photo's size")
    parser.add_argument("--seconds", type=float, default=240, help="the most to watch it for")
    arguments = parser.parse_args()

    if arguments.rounds:
        starts = [ready_seconds() for _ in range(5)]
        print(f"Ready: {median(starts):.2f} s ({min(starts):.2f} to {max(starts):.2f})")
        offline, online = per_token(arguments.rounds)
        added = median(b / a - 1 for a, b in zip(offline, online, strict=True))
        print(
            f"Per token: {median(offline) * 1000:.2f} ms in process, "
            f"{median(online) * 1000:.2f} ms over HTTP; the median pair differs by {added:+.1%}"
        )
    width, height = map(int, arguments.photo.split("x"))
    models = {"SmolVLM": VLM}
    if arguments.one_view:
        models = {"Qwen2.5-VL-3B": str(random_checkpoint("qwen2.5-vl-3b", arguments.one_view))}
    for name, model in models.items():
        gaps, is_whole = waits_beside_photo(model, (width, height), arguments.seconds)
        print(
            f"Beside a photo on {name}, {'until its answer at' if is_whole else 'for the first'} "
            f"{sum(gaps):.0f} s: longest wait {max(gaps):.2f} s, median {median(gaps):.2f} s"
        )


if __name__ == "__main__":
    main()
