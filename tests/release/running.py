"""The commands whose results a release stores. `record.py` runs them, and the tests do so again.

This uses only names that the manual shows, since it must run on every release.
"""

import json
import re
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image

import foveal

INPUTS = Path(__file__).with_name("inputs")
FOVEAL = [sys.executable, "-m", "foveal"]

SMALL = ["--dtype", "float32", "--max-image-tokens", "9"]
QUICK = ["--max-tokens", "4", *SMALL]
PROMPT = "At {shop} in {year}: {question}"
HALF_JOB = ["batch", "model", "items.jsonl", "-o", "half.jsonl", "--max-tokens", "5", "--seed", "3"]
HALF_JOB += SMALL
JOBS = {
    "rows": ["batch", "model", "scans", "-o", "rows.jsonl", *QUICK],
    "pages": ["ocr", "model", "scans", "-o", "pages", "--prompt", "Read", "--dpi", "72", *QUICK],
    **{
        kind: ["batch", "model", "shops.csv", "-o", f"table.{kind}", "--prompt", PROMPT, *QUICK]
        for kind in ("xlsx", "csv", "parquet")
    },
}

LENGTHS = ["--model", "model", "--input-len", "8", "--output-len", "2"]
OFFLINE_BENCHMARKS = {
    "latency": [*LENGTHS, "--num-iters", "2", "--num-iters-warmup", "0"],
    "throughput": [*LENGTHS, "--num-prompts", "2"],
}
SERVING_BENCHMARK = ["bench", "serve", "--model", "model", "--num-prompts", "2"]
SERVING_BENCHMARK += ["--random-input-len", "8", "--random-output-len", "3", "--save-detailed"]
SERVING_BENCHMARK += ["--append-result", "--result-filename", "serve.json"]


def logprobs(model, placeholder="<image>"):
    """Those of a prompt with an image, in float32, which every processor gives to within 1e-4."""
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
    """Serves the folder's `model`, and yields the server's address and the path of its log."""
    command, log = [*FOVEAL, "serve", "model", "--port", "0"], folder / "server.log"
    with log.open("w") as file, subprocess.Popen(command, cwd=folder, stderr=file) as process:
        try:
            while not (found := re.search(r"serving .* at (\S+)\n", log.read_text())):
                with suppress(subprocess.TimeoutExpired):
                    raise AssertionError(f"status {process.wait(0.05)}: {log.read_text()}")
            yield found[1], log
        finally:
            process.kill()


def status(url, method, path, body):
    """Raises for the status of an error."""
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(url + path, data, headers, method=method)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return reply.status
