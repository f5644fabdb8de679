"""How far Foveal and llama.cpp are from fp32 on the decoded weights of the same real GGUF files."""

import argparse
import json
import socket
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import numpy as np

from benchmarks.common import checkpoints  # noqa: F401  It puts `support` on the path.
from benchmarks.common.workloads import LM, VLM
from foveal import LLM, SamplingParams
from foveal.hub.download import locate
from support import llama_cpp
from support.helpers import all_logprobs, every_logprob, generate
from support.servers import DIRECT, wait_until

PROGRAMS = llama_cpp.TREE / "build" / "bin"
SKIPPED = 4  # The first positions, which have little context.


def their_logprobs(path: Path, ids: list[int], candidates: np.ndarray) -> np.ndarray:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = ["-m", path, "--host", "127.0.0.1", "--port", str(port), "-c", "512"]

    def ask(prompt: list[int]) -> dict[int, float]:
        body = json.dumps({"prompt": prompt, "n_predict": 1, "n_probs": 200, "temperature": -1})
        try:
            with DIRECT.open(
                urllib.request.Request(f"http://127.0.0.1:{port}/completion", body.encode())
            ) as reply:
                top = json.load(reply)["completion_probabilities"][0]["top_logprobs"]
        except OSError:  # It is still starting.
            return {}
        return {each["id"]: each["logprob"] for each in top}

    with subprocess.Popen([PROGRAMS / "llama-server", *flags], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: ask(ids[:1]))
            rows = [ask(ids[: SKIPPED + i + 1]) for i in range(len(candidates))]
        finally:
            server.kill()
    return np.array(
        [[row[token] for token in own] for row, own in zip(rows, candidates, strict=True)]
    )


def errors(path: Path) -> list[float]:
    """The mean error of the five likeliest tokens' logprobs, along a text that the model wrote."""
    exact = LLM(path, dtype="float32", max_logprobs=-1)
    story = SamplingParams(temperature=0.8, seed=0, max_tokens=160, ignore_eos=True)
    output = generate(exact, "The history of the lighthouse begins", story)
    ids = [*output.prompt_token_ids, *output.outputs[0].token_ids]
    models = (
        exact,
        LLM(path, max_logprobs=-1),
        LLM(path, max_logprobs=-1, quantize_activations=False),
    )
    rows = [all_logprobs(generate(llm, ids, every_logprob(1)))[SKIPPED:] for llm in models]
    top = np.argsort(-rows[0], axis=1)[:, :5]
    truth, *ours = (np.take_along_axis(each, top, axis=1) for each in rows)
    return [np.abs(each - truth).mean() for each in (their_logprobs(path, ids, top), *ours)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not PROGRAMS.is_dir():
        parser.error("FOVEAL_LLAMA_CPP must name llama.cpp's source tree, with its build/bin")
    print("| | llama.cpp | Foveal | With exact inputs |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        for model in LM, VLM:
            llama_cpp.convert(
                [locate(model), "--outtype", "bf16", "--outfile", whole := Path(root, "bf16.gguf")]
            )
            for form in "Q8_0", "Q4_K_M":
                path = Path(root, f"{form}.gguf")
                subprocess.run(
                    [PROGRAMS / "llama-quantize", whole, path, form],
                    check=True,
                    capture_output=True,
                )
                print(
                    f"| {model}, {form} |",
                    *(f"{error:.3f} |" for error in errors(path)),
                    flush=True,
                )


if __name__ == "__main__":
    main()
