"""What a program can see of Foveal. `record.py` stores it for a release, and the tests compare.

This folder uses public names alone, and no other test's helpers, so that no refactoring edits it.
"""

import enum
import importlib
import inspect
import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

import foveal

INPUTS = Path(__file__).with_name("inputs")
FOVEAL = [sys.executable, "-m", "foveal"]
JOB = ["batch", "model", "items.jsonl", "--output", "rows.jsonl"]
JOB += ["--max-tokens", "5", "--dtype", "float32", "--seed", "3", "--max-image-tokens", "9"]
LENGTHS = ["--model", "model", "--input-len", "8", "--output-len", "2"]
OFFLINE_BENCHMARKS = {
    "latency": [*LENGTHS, "--num-iters", "2", "--num-iters-warmup", "0"],
    "throughput": [*LENGTHS, "--num-prompts", "2"],
}
SERVING_BENCHMARK = ["bench", "serve", "--model", "model", "--num-prompts", "2"]
SERVING_BENCHMARK += ["--random-input-len", "8", "--random-output-len", "3", "--save-detailed"]
SERVING_BENCHMARK += ["--append-result", "--result-filename", "serve.json"]
SPECIAL_METHODS = ("__init__", "__call__", "__truediv__", "__len__")
# A plug-in is handed these, and has nothing to make them from.
HANDED = ("Matrix", "ModelFiles", "Ops", "Tensor", "Video", "Weights")


def run(folder, *words):
    done = subprocess.run([*FOVEAL, *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def describe(module, name):
    """A name's parameters, members and bases, by dotted path."""
    value = getattr(importlib.import_module(module), name)
    if inspect.isfunction(value):
        return {name: parameters(value)}
    if not inspect.isclass(value) or not value.__module__.startswith("foveal"):
        return {name: None}
    members = {
        member: parameters(found) if inspect.isfunction(found) or inspect.ismethod(found) else None
        for member, found in inspect.getmembers(value)
        if _is_offered(value, member) and not (member == "__init__" and name in HANDED)
    }
    for base in value.__mro__:
        fields = [field for field in inspect.get_annotations(base) if field[0] != "_"]
        members |= {field: None for field in fields if field not in members}
    if issubclass(value, tuple):
        members["__new__"] = parameters(value)
    if issubclass(value, Exception):
        members |= {f"is {base.__name__}": None for base in value.__mro__[1:-3]}
    return {name: None} | {f"{name}.{member}": found for member, found in members.items()}


def _is_offered(kind, member):
    if issubclass(kind, enum.Enum):
        return member in kind.__members__
    owner = next((base for base in kind.__mro__ if member in vars(base)), object)
    is_public = member[0] != "_" or member in SPECIAL_METHODS
    return is_public and owner.__module__.startswith("foveal")


def parameters(function):
    """Each as it would be written, without its annotation. A `*` starts a keyword-only one."""
    written = []
    for p in inspect.signature(function).parameters.values():
        stars = {p.KEYWORD_ONLY: "*", p.VAR_POSITIONAL: "...", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        written.append(stars + p.name + ("" if p.default is p.empty else f"={p.default!r}"))
    return written


def shape(value, path=""):
    """The path and the type of every value in some JSON. Keys that are tokens count as one."""
    if isinstance(value, list):
        return {f"{path}: list"}.union(*(shape(item, f"{path}[]") for item in value))
    if isinstance(value, dict):
        is_keyed = re.search(r"(prompt_logprobs|logprobs\.top_logprobs)\[]$", path)
        inner = (shape(item, f"{path}.{'*' if is_keyed else key}") for key, item in value.items())
        return {f"{path}: dict"}.union(*inner)
    # A later release may fill in what was null.
    return {path} if value is None else {path, f"{path}: {type(value).__name__}"}


def logprobs(model, placeholder):
    """Of a prompt with an image, in float32, which every processor gives to within 1e-4."""
    prompt = {
        "prompt": f"The cat{placeholder}sat on the mat",
        "multi_modal_data": {"image": Image.open(INPUTS / "1.png")},
    }
    params = foveal.SamplingParams(max_tokens=1, prompt_logprobs=0)
    [output] = foveal.LLM(model, dtype="float32").generate(prompt, params, use_tqdm=False)
    rows = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [row[token].logprob for token, row in rows]


@contextmanager
def server(folder):
    """Yields its address and the path of its log."""
    command, log = [*FOVEAL, "serve", "model", "--port", "0"], folder / "server.log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=folder, stderr=file) as process,
    ):
        try:
            while not (found := re.search(r"serving .* at (\S+)\n", log.read_text())):
                try:
                    raise AssertionError(f"status {process.wait(0.05)}: {log.read_text()}")
                except subprocess.TimeoutExpired:
                    pass
            yield found[1], log
        finally:
            process.kill()


def reply_shape(url, method, path, body):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url + path, data, method=method)
    request.add_header("Content-Type", "application/json")
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        kind, text = reply.headers.get_content_type(), reply.read().decode()
    seen = {f"status {reply.status}", kind}
    if kind == "text/event-stream":
        *events, end = re.findall(r"^data: (.*)$", text, re.M)
        return seen | shape([*map(json.loads, events)]) | {end}
    if path == "/metrics":
        return seen | set(re.findall(r"^# TYPE (vllm:\S+ \w+)$", text, re.M))
    return seen | shape(json.loads(text)) if kind == "application/json" and text else seen
