"""Every family on several ranks, against one rank, which test_families holds to the references."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from foveal import LLM, InputError, ModelError, SamplingParams, register_model
from foveal.models import FAMILIES
from foveal.models.decoders.transformer import LLAMA
from foveal.prompts.chat import ChatOptions
from foveal.worker.worker import Worker
from support import checkpoints, families
from support.engines import client_of, engine_of, shrink
from support.families.quantized import four_bit, int8, plain, quantize
from support.helpers import (
    EXAMPLES,
    all_logprobs,
    answer,
    chat,
    every_logprob,
    generate,
    picture,
    slow,
    user,
)
from support.servers import both_ways, image_part, running_server

IMAGES = [picture(640, 480), picture(31, 50, seed=1)]
STORY = "Then the dog came, and they ran 12 miles in the rain. " * 2


def conversation(name, images=IMAGES):
    if name in families.TEXT:
        return [{"role": "user", "content": STORY}]
    return user("The cat", images[0], " sat on", images[1], STORY)


def logprobs(llm, messages):
    """Of the prompt, so that all runs see the same tokens."""
    return all_logprobs(chat(llm, messages, every_logprob(1)))


def embeddings(llm, messages):
    spans = client_of(llm).prompts.from_chat(messages, ChatOptions()).media
    return np.concatenate([engine_of(llm).embeddings(span) for span in spans])


def assert_same_bits_in_any_batch(llm, name):
    chats = [
        conversation(name),
        conversation(name, IMAGES[::-1]),
        [{"role": "user", "content": "A"}],
    ]
    params = SamplingParams(seed=7, max_tokens=40, ignore_eos=True, logprobs=3)
    alone = [llm.reset_prefix_cache() and chat(llm, messages, params) for messages in chats]
    llm.reset_prefix_cache()
    engine, blocks = (
        engine_of(llm),
        max(len(output.prompt_token_ids) for output in alone) // 16 + 4,
    )
    shrink(llm, blocks, step_tokens=23)
    engine.slice_flops = 1e5  # The tower pauses inside its ops.
    assert [*map(answer, llm.chat(chats, params, use_tqdm=False))] == [*map(answer, alone)]


@pytest.mark.parametrize("quantization", [None, slow("bitsandbytes")])
@pytest.mark.parametrize("name", families.TIERED)
def test_two_ranks_are_within_the_noise_of_one(family, name, quantization):
    def load(**options):
        return LLM(family(name).folder, max_logprobs=-1, quantization=quantization, **options)

    messages, one = conversation(name), load()
    expected = logprobs(one, messages)
    noise = np.abs(expected - logprobs(load(dtype="float32"), messages)).mean()
    for mode in ["weights", "data"] if name in families.VISION else ["weights"]:
        two = load(tensor_parallel_size=2, mm_encoder_tp_mode=mode)
        assert np.abs(logprobs(two, messages) - expected).mean() <= noise, mode
        if mode == "data":
            np.testing.assert_array_equal(embeddings(two, messages), embeddings(one, messages))
        assert_same_bits_in_any_batch(two, name)


@pytest.mark.parametrize(
    ("name", "ranks", "weights", "options"),
    [
        ("idefics3", 4, "plain", {}),  # The tower has three heads.
        ("qwen2.5-vl", 2, "stored", {"backend": "torch", "mm_encoder_tp_mode": "data"}),
        ("gemma2", 2, "plain", {"backend": "torch"}),
        ("qwen2.5-vl", 3, "stored", {}),
        ("pixtral-mistral", 3, "in flight", {}),
        ("minicpmv-2.6", 4, "stored", {"mm_encoder_tp_mode": "data"}),
        ("llava-1.5", 3, "plain", {"mm_encoder_tp_mode": "data"}),  # Two views.
        ("qwen3.5-moe", 3, "plain", {}),  # More ranks than key heads.
        ("gemma4-sparse", 4, "plain", {}),  # The ranks differ in their local heads.
        slow("gpt-oss", 3, "stored", {}),
        slow("gemma4-small", 4, "stored", {}),
        *(slow(name, 2, "in flight", {"backend": "torch"}) for name in families.ALL),
    ],
)
def test_any_count_of_ranks_has_the_same_weights(family, tmp_path, name, ranks, weights, options):
    folder = family(name).folder
    if weights == "stored":
        folder, _ = quantize(folder, tmp_path, [four_bit(nested=True), int8, four_bit(), plain])
    options = options | {"quantization": "bitsandbytes" if weights == "in flight" else None}
    expected, found = (
        logprobs(
            LLM(folder, dtype="float32", max_logprobs=-1, tensor_parallel_size=size, **options),
            conversation(name),
        )
        for size in (1, ranks)
    )
    np.testing.assert_allclose(found, expected, 0, 1e-4)


@pytest.mark.parametrize(("mode", "least", "most"), [("weights", 0.5, 0.56), ("data", 0.6, 0.75)])
def test_a_rank_holds_its_share(vision_folder, vlm, mode, least, most):
    llm = LLM(vision_folder, tensor_parallel_size=2, mm_encoder_tp_mode=mode)
    [whole] = engine_of(vlm).executor.call_all(Worker.weight_bytes)
    assert least < np.mean(engine_of(llm).executor.call_all(Worker.weight_bytes)) / whole < most


def test_a_script_needs_no_main_guard(family, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
from foveal import LLM, SamplingParams
from PIL import Image

print("started")
for size in (1, 2):
    llm = LLM({str(family("qwen2.5-vl").folder)!r}, quantization="bitsandbytes",
              load_format="bitsandbytes", tensor_parallel_size=size, dtype="float16",
              max_model_len=4096, hf_overrides={{"max_position_embeddings": 4096}},
              mm_processor_kwargs={{"min_pixels": 784, "max_pixels": 1003520, "fps": 1}})
    image = Image.open({str(EXAMPLES / "cat.jpg")!r}).resize((90, 60))
    messages = [{{"role": "user", "content": [{{"type": "image_pil", "image_pil": image}}]}}]
    print(llm.chat(messages, SamplingParams(temperature=0, max_tokens=3))[0].outputs[0].token_ids)
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    started, one, two = done.stdout.splitlines()
    assert (started, one) == ("started", two)
    assert done.stderr.count("float16 runs as bfloat16") == 2  # Once a model, and not once a rank.


def test_the_server_takes_vllm_s_flags(family):
    folder, flags = family("minicpmv-2.6").folder, ["--trust-remote-code", "--dtype", "float32"]
    expected = chat(
        LLM(folder, dtype="float32"),
        user(IMAGES[0], "x"),
        SamplingParams(temperature=0, max_tokens=5),
    )
    with running_server(folder, "-tp", 2, *flags, "--mm_encoder_tp_mode", "data") as server:
        [choice] = both_ways(server.client, messages=user(image_part(IMAGES[0]), "x"), max_tokens=5)
    assert choice["content"] == expected.outputs[0].text


def test_a_rank_s_error_at_loading_is_the_caller_s(text_folder, tmp_path):
    damaged = checkpoints.copy_with(text_folder, tmp_path, lambda t: t.pop("model.norm.weight"))
    with pytest.raises(ModelError, match=r"model\.norm\.weight is missing"):
        LLM(damaged, tensor_parallel_size=2)


def test_a_registered_family_reaches_the_ranks(text_folder, llm, monkeypatch):
    monkeypatch.setitem(FAMILIES, "Mine", LLAMA)
    options = {"hf_overrides": {"architectures": ["Mine"]}, "distributed_executor_backend": "mp"}
    assert answer(generate(LLM(text_folder, **options), "x")) == answer(generate(llm, "x"))
    register_model("Mine", replace(LLAMA, build=lambda *arguments: LLAMA.build(*arguments)))
    with pytest.raises(InputError, match="register it as 'module:NAME'"):
        LLM(text_folder, **options)
