"""SmolLM2 and SmolVLM, as llama.cpp converts, quantizes and runs them."""

import zlib
from pydoc_data.topics import topics

import numpy as np
import pytest
from PIL import Image

from foveal import LLM
from foveal.hub.download import locate
from support import llama_cpp
from support.helpers import EXAMPLES, chat, generate, greedy, user

pytestmark = [pytest.mark.slow, pytest.mark.real, llama_cpp.needs_tree]

LM, VLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = "Why is the sky blue?  12 café\n\n\tdoors,   3 x 4 = <|im_end|> 猫 🐈"
PASSAGES, LENGTH = 32, 256  # The second half of each is scored: 4,064 positions in all.
SCORED = LENGTH // 2 - 1
MANUAL = " ".join(" ".join(topics.values()).split()[: PASSAGES * LENGTH])  # Python's own.
# In Q8_0: llama.cpp's error, and the standard error of ours less it, as the last test prints them.
# They are from the tree in llama-cpp-python 0.3.38, built for AVX-512, on Python 3.11's manual.
RECORDED, RECORDED_TEXT = {LM: (0.0727, 0.0007), VLM: (0.0597, 0.0006)}, 2642447248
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


def scorer(path):
    """From a passage to the top five tokens at each position, their fp32 logprobs, and ours."""
    engines = (LLM(path, dtype="float32"), 5), (LLM(path, max_logprobs=100), 100)

    def score(ids):
        exact, ours = (
            generate(llm, ids, greedy(1, prompt_logprobs=top, detokenize=False)).prompt_logprobs
            for llm, top in engines
        )
        top = [[token for token, each in row.items() if each.rank <= 5] for row in exact[-SCORED:]]
        logprobs = (
            [[row[t].logprob for t in own] for row, own in zip(rows[-SCORED:], top, strict=True)]
            for rows in (exact, ours)
        )
        return np.array(top), *map(np.array, logprobs)

    return score, engines[0][0].get_tokenizer()


@pytest.mark.skipif(zlib.crc32(MANUAL.encode()) != RECORDED_TEXT, reason="this is another manual")
@pytest.mark.parametrize("name", RECORDED)
def test_q8_0_is_no_further_from_float32_than_llama_cpp_was_recorded_to_be(tmp_path, name):
    llama_cpp.convert([locate(name), "--outtype", "q8_0", "--outfile", path := tmp_path / "m.gguf"])
    (score, tokenizer), (their_error, noise) = scorer(path), RECORDED[name]
    passages = np.reshape(tokenizer.encode(MANUAL)[: PASSAGES * LENGTH], (PASSAGES, LENGTH))
    error = np.mean([abs(ours - exact) for _, exact, ours in map(score, passages.tolist())])
    print(f"{name}: Foveal {error:.4f}")
    assert error < their_error + 3 * noise


@llama_cpp.needs_programs
@pytest.mark.parametrize("form", ["Q8_0", "Q4_K_M"])
@pytest.mark.parametrize("name", [LM, VLM])
def test_integer_products_are_no_further_from_float32_than_llama_cpp(
    converted, tmp_path, name, form
):
    """Either engine's roundings are noise, so the difference is judged by its standard error over
    the passages. That is about 1% of the error, so a loss of 5% would fail."""
    llama_cpp.run("llama-quantize", converted[name], path := tmp_path / "model.gguf", form)
    (text := tmp_path / "manual.txt").write_text(MANUAL, "utf-8")
    (score, _), errors = scorer(path), []
    for ids, every_logprob in llama_cpp.score(path, text, PASSAGES, LENGTH):
        top, exact, ours = score(ids)
        theirs = np.take_along_axis(every_logprob, top, axis=1)
        errors.append([abs(each - exact).mean() for each in (ours, theirs)])
    (our_error, their_error), gaps = np.mean(errors, axis=0), np.diff(errors)
    noise = gaps.std(ddof=1) / len(gaps) ** 0.5
    print(f"{name}, {form}: Foveal {our_error:.4f}, llama.cpp {their_error:.4f}, ± {noise:.4f}")
    assert len(errors) == PASSAGES and noise < 0.02 * their_error
    assert our_error < their_error + 3 * noise and their_error < 0.15
