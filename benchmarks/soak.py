"""Thousands of mixed requests against one server: nothing may fail, change or leak.

A tenth are malformed and a tenth disconnect, under a KV pool so small that it forces preemption.
"""

import io
import json
import random
import re
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from PIL import Image

from benchmarks.common.flags import count, new_parser
from benchmarks.common.servers import Server, foveal_server
from benchmarks.common.workloads import CHAT, COMPLETIONS, asking, image_part
from foveal import FovealError
from tests.support import random_models

CLIENTS = 24
CONTEXT = 320
# Wide, so that the cache of image embeddings is full by the end of the warm-up.
TEXT = {"vocab_size": 300, "hidden_size": 512, "intermediate_size": 32, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
KV_BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 2  # Keys and values, layers, heads, channels, bf16.
FLAGS = (f"--max-model-len={CONTEXT}", "--num-threads=1", "--mm-processor-cache-gb=0.004")
WARM_UP = 0.4  # Of the requests.
MAX_GROWTH = 0.03  # Of resident memory, after the warm-up.
PATIENCE_SECONDS = 120

parser = new_parser(__doc__)
parser.add_argument("--requests", type=count, default=5000, help="the caches fill in 2,000")


class Request(NamedTuple):
    kind: str  # good, malformed or leaving.
    path: str
    body: bytes
    streams: bool = False


@dataclass
class Findings:
    outcomes: Counter[str] = field(default_factory=Counter)
    resident: list[float] = field(default_factory=list)  # In bytes, evenly through the run.
    preemptions: int = 0
    faults: list[str] = field(default_factory=list)


def tiny_checkpoint(folder: Path) -> Path:
    return random_models.save_llava(folder, TEXT, TOWER)


def make_request(number: int) -> Request:
    """The same for the same number."""
    draw = random.Random(number)
    kind = {3: "malformed", 7: "leaving"}.get(number % 10, "good")
    # A shared start gives the prefix cache hits.
    text = draw.choice(["", "the cat the cat the cat the cat. "])
    text += f"{number} " * draw.randint(1, 6)
    # The scheduler leaves each sequence a spare block, so only long answers cause preemption.
    length = draw.choice([draw.randint(1, 20), draw.randint(50, 100)])
    body: dict[str, Any] = {"max_tokens": length, "stream": draw.random() < 0.5}
    body |= {"ignore_eos": True, "return_token_ids": True, "temperature": 0}
    body |= draw.choice(
        [
            {},
            {"temperature": 1, "seed": number, "top_p": 0.9},
            {"temperature": 1, "seed": number, "n": 2},
            {"repetition_penalty": 1.2, "stop": ["a", "e"]},
            {"structured_outputs": {"regex": "[a-z]{3,30}"}, "ignore_eos": False},
        ]
    )
    if kind == "leaving":
        body["max_tokens"] = 100
    if kind != "malformed" and draw.random() < 0.15:
        body |= {"prompt": text, "logprobs": 1}
    else:
        images = [image_part(_image_file(draw)) for _ in range(draw.choice([1, 1, 2]))]
        body |= asking(*images, {"type": "text", "text": text}) | {"logprobs": True}
    data = _malformed(body, draw) if kind == "malformed" else json.dumps(body).encode()
    return Request(kind, COMPLETIONS if "prompt" in body else CHAT, data, body["stream"])


def _image_file(draw: random.Random) -> bytes:
    size = draw.randint(8, 120), draw.randint(8, 120)
    image = Image.frombytes("RGB", size, draw.randbytes(3 * size[0] * size[1]))
    image.save(file := io.BytesIO(), draw.choice(["PNG", "JPEG", "WEBP", "BMP"]))
    return file.getvalue()


def _malformed(body: dict[str, Any], draw: random.Random) -> bytes:
    def saying(*parts: Any) -> dict[str, Any]:
        return asking(*body["messages"][0]["content"], *parts)

    whole, file = json.dumps(body).encode(), _image_file(draw)
    change = draw.choice(
        [
            whole[: draw.randrange(len(whole))],
            draw.randbytes(200),
            b"[" * 5000,
            saying(image_part(file[: len(file) // 2])),
            saying(image_part(b"")),
            saying(image_part(b"no image")),
            saying({"type": "image_url", "image_url": {"url": "data:image/png;base64,%%%"}}),
            saying({"type": "image_url", "image_url": {"url": "file:///no/such.png"}}),
            saying({"type": "hologram"}),
            saying(*[image_part(file)] * 6),
            saying({"type": "text", "text": "far too long " * CONTEXT}),
            {"messages": []},
            {"messages": "hello"},
            {"temperature": -1},
            {"max_tokens": "many"},
            {"logit_bias": {"999999": 1}},
            {"structured_outputs": {"regex": "("}},
            {"model": "another"},
        ]
    )
    return change if isinstance(change, bytes) else json.dumps(body | change).encode()


def ask(server: Server, request: Request) -> tuple[int, Any]:
    """The status, and every choice's text, tokens, logprobs and end."""
    with server.ask(request.path, request.body, status=None) as reply:
        text = reply.read()
    if reply.status != 200:
        return reply.status, text
    events = re.findall(rb"^data: (\{.*)$", text, re.M) if request.streams else [text]
    choices: dict[int, dict[str, Any]] = {}
    for event in map(json.loads, events):
        if "error" in event:
            return event["error"]["code"], event
        for choice in event["choices"]:
            _join(choices, choice)
    return 200, choices


def leave(server: Server, request: Request, number: int) -> None:
    """Within the body, just after it, or once the answer has begun."""
    moment = number // 10 % 3
    with server.connect() as connection:
        sent = request.body[: None if moment else len(request.body) // 2]
        connection.request("POST", request.path, sent, {"Content-Length": str(len(request.body))})
        if moment == 2 and request.streams:
            with connection.getresponse() as response:
                response.readline()
        elif moment == 2:
            time.sleep(0.1)


def left_over(server: Server) -> dict[str, float]:
    """What is still held, once the server has had time to notice who has left."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        held, metrics = json.loads(server.read("/load")), server.metrics()
        for name in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"):
            held[name] = metrics[name]
        if not any(held.values()) or time.monotonic() > deadline:
            return {name: value for name, value in held.items() if value}
        time.sleep(0.05)


def _join(choices: dict[int, dict[str, Any]], choice: dict[str, Any]) -> None:
    whole = choices.setdefault(choice["index"], {"text": "", "ids": [], "logprobs": []})
    message, logprobs = choice.get("message") or choice.get("delta") or {}, choice["logprobs"] or {}
    whole["text"] += choice.get("text") or message.get("content") or ""
    whole["ids"] += choice.get("token_ids") or []
    whole["logprobs"] += logprobs.get("token_logprobs") or []
    whole["logprobs"] += [entry["logprob"] for entry in logprobs.get("content") or []]
    whole["end"] = choice["finish_reason"]


def soak(model: Path, requests: int) -> Findings:
    findings, answers = Findings(), {}

    def send(number: int) -> str:
        request = make_request(number)
        if request.kind == "leaving":
            leave(server, request, number)
            return "left"
        status, answer = ask(server, request)
        if request.kind == "good" and status == 200:
            answers[number] = answer
        elif request.kind == "good" or not 400 <= status < 500:
            findings.faults.append(f"{request.kind} request {number} got {status}: {answer!a:.300}")
        return f"{request.kind} {status}"

    pool = f"--kv-cache-memory-bytes={2 * CONTEXT * KV_BYTES_PER_TOKEN}"
    with foveal_server(model, *FLAGS, pool) as server, ThreadPoolExecutor(CLIENTS) as clients:
        for number, outcome in enumerate(clients.map(send, range(requests)), 1):
            findings.outcomes[outcome] += 1
            if number % max(1, requests // 50) == 0:
                findings.resident.append(server.metrics().get("process_resident_memory_bytes", 0))
        if held := left_over(server):
            findings.faults.append(f"the idle server still holds {held}")
        findings.preemptions = int(server.metrics()["num_preemptions_total"])
        # A client that has left cannot see its 5xx.
        if found := re.search(r'Traceback|ERROR|" 5\d\d', log := server.log.read_text()):
            findings.faults.append(f"the log has: {log[found.start() :][:2000]}")
    if not findings.preemptions:
        findings.faults.append("nothing was preempted, so the run shows too little")

    with foveal_server(model, *FLAGS, "--no-enable-prefix-caching") as server:
        for number, answer in answers.items():
            if ask(server, make_request(number)) != (200, answer):
                findings.faults.append(f"request {number} has another answer alone")
    return findings


def growth(resident: list[float]) -> float:
    """From just after the warm-up to the end, in medians of five readings."""
    warm = resident[int(WARM_UP * len(resident)) :]
    return median(warm[-5:]) / median(warm[:5]) - 1


def main(requests: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        findings = soak(tiny_checkpoint(Path(folder)), requests)
    print(", ".join(f"{name}: {count}" for name, count in sorted(findings.outcomes.items())))
    print(f"Preemptions: {findings.preemptions}")
    if not any(findings.resident):
        print("Resident memory was not checked: /metrics has it only on Linux")
    else:
        if (grown := growth(findings.resident)) > MAX_GROWTH:
            findings.faults.append(f"resident memory grew by {grown:.1%} after the warm-up")
        tenths = " ".join(f"{size / 2**20:.0f}" for size in findings.resident[4::5])
        print(f"Resident MiB at each tenth: {tenths} ({grown:+.1%} after the warm-up)")
    if findings.faults:
        raise FovealError("\n".join(findings.faults))
    print("No 5xx, no changed answer, no leaked block.")
