"""SmolLM2 and SmolVLM, as llama.cpp converts, quantizes and runs them."""

import json
import socket
import subprocess
import urllib.request

import numpy as np
import pytest
from PIL import Image

from foveal import LLM, SamplingParams
from foveal.hub.download import locate
from support import llama_cpp
from support.helpers import EXAMPLES, all_logprobs, chat, every_logprob, generate, greedy, user
from support.servers import DIRECT, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.real, llama_cpp.needs_tree]

LM, VLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = "Why is the sky blue?  12 café\n\n\tdoors,   3 x 4 = <|im_end|> 猫 🐈"
SMALL = {"mm_processor_kwargs": {"size": {"longest_edge": 512}}}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    paths = {name: tmp_path_factory.mktemp("real") / "model-BF16.gguf" for name in (LM, VLM)}
    llama_cpp.convert(
        *([locate(name), "--outtype", "bf16", "--outfile", path] for name, path in paths.items()),
        [
            locate(VLM),
            "--mmproj",
            "--outtype",
            "f32",
            "--outfile",
            paths[VLM].with_name("mmproj.gguf"),
        ],
    )
    return paths


@pytest.mark.parametrize("name", [LM, VLM])
def test_the_prompt_and_the_answer_are_those_of_the_original(converted, name):
    messages = user(*[Image.open(EXAMPLES / "cat.jpg")] * (name == VLM), TEXT)
    options = SMALL if name == VLM else {}
    ours, theirs = (
        chat(LLM(each, **options), messages, greedy(24)) for each in (converted[name], name)
    )
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    assert ours.outputs[0].text == theirs.outputs[0].text


def their_logprobs(path, ids, start, candidates):
    """llama.cpp's, for some candidates after each of the longer prefixes of `ids`."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [
        llama_cpp.program("llama-server"),
        "-m",
        path,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-c",
        "512",
    ]

    def ask(prompt):
        body = {"prompt": prompt, "n_predict": 1, "n_probs": 200, "temperature": -1}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()
        )
        try:
            with DIRECT.open(request) as reply:
                top = json.load(reply)["completion_probabilities"][0]["top_logprobs"]
        except OSError:  # It is still starting.
            return None
        return {each["id"]: each["logprob"] for each in top}

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: ask(ids[:1]))
            rows = [ask(ids[: start + i + 1]) for i in range(len(candidates))]
        finally:
            server.kill()
    return np.array(
        [[row[token] for token in own] for row, own in zip(rows, candidates, strict=True)]
    )


@pytest.mark.parametrize("form", ["Q8_0", "Q4_K_M"])
@pytest.mark.parametrize("name", [LM, VLM])
def test_integer_products_are_no_further_from_float32_than_llama_cpp(
    converted, tmp_path, name, form
):
    path = tmp_path / "model.gguf"
    subprocess.run(
        [llama_cpp.program("llama-quantize"), converted[name], path, form],
        check=True,
        capture_output=True,
    )
    exact = LLM(path, dtype="float32", max_logprobs=-1)
    story = SamplingParams(temperature=0.8, seed=0, max_tokens=160, ignore_eos=True)
    output = generate(exact, "The history of the lighthouse begins", story)
    ids = [*output.prompt_token_ids, *output.outputs[0].token_ids]
    truth, ours = (
        all_logprobs(generate(llm, ids, every_logprob(1)))[4:]
        for llm in (exact, LLM(path, max_logprobs=-1))
    )
    top = np.argsort(-truth, axis=1)[:, :5]
    truth, ours = (np.take_along_axis(each, top, axis=1) for each in (truth, ours))
    errors = [np.abs(each - truth).mean() for each in (ours, their_logprobs(path, ids, 4, top))]
    print(f"{name} in {form}: Foveal {errors[0]:.4f}, llama.cpp {errors[1]:.4f}")
    assert errors[0] <= errors[1] < 0.3
