"""SmolLM2 and SmolVLM, as llama.cpp converts them."""

import pytest
from PIL import Image

from foveal import LLM
from foveal.hub.download import locate
from support import llama_cpp
from support.helpers import EXAMPLES, chat, greedy, user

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
