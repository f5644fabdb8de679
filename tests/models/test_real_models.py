"""The published SmolLM2 and SmolVLM weights against transformers."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from foveal import LLM
from foveal.hub.download import locate
from support.engines import engine_of
from support.families.reference import TransformersReference
from support.helpers import EXAMPLES, ISAS, answer, chat, generate, greedy, slow, user
from support.media_files import encoded_video

pytestmark = pytest.mark.real

LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO = Image.open(EXAMPLES / "cat.jpg")
FIVE_VIEWS = {"size": {"longest_edge": 768}}
AWKWARD_TEXTS = [
    "Steps:\n\n1. Add  12 and 345.\n 2. Halve it: ½ of 2024 isn't ²3",
    " naïve café 東京 🙂\r\n\tdone ",
]
STORY = (
    "A lighthouse keeper writes down the weather every morning at six. In 1912 he notes 14 storms, "
    "3 wrecks and one whale. Explain in a few sentences why such records matter to science today."
)
ANSWER = "In this image we can see a cat with green eyes. The background is blurred."
# Those two would take minutes on these models. The small checkpoints cover them.
FAST_ISAS = [isa for isa in ISAS if isa not in ("portable", "amx_emulated", "zen_emulated")] or [
    "portable"
]
RUNS = [(model, isa) for model in (LM, VLM) for isa in FAST_ISAS]

their_processor = functools.cache(transformers.AutoProcessor.from_pretrained)


@functools.cache
def case(model):
    """A conversation, as Foveal takes it and as transformers' inputs, and the text's first row."""
    processor = their_processor(model)
    if model == LM:
        messages = [{"role": "user", "content": STORY}]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        return messages, {}, inputs
    reply = {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]}
    theirs = [*user({"type": "image"}, "What is this?"), reply, *user(STORY)]
    text = processor.apply_chat_template(theirs, add_generation_prompt=True)
    inputs = processor(text=text, images=[PHOTO], return_tensors="pt", **FIVE_VIEWS)
    return [*user(PHOTO, "What is this?"), reply, *user(STORY)], FIVE_VIEWS, inputs


class WideProducts(torch.overrides.TorchFunctionMode):
    """A bf16 layer sums in float32 and rounds. Without BF16 instructions, this is far faster."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (torch.nn.functional.linear, torch.matmul) or "avx512_bf16" in ISAS:
            return function(*args, **kwargs or {})
        return function(*(x if x is None else x.float() for x in args)).to(args[0].dtype)


@functools.cache
def reference(model, dtype):
    [architecture] = transformers.AutoConfig.from_pretrained(model).architectures
    network = getattr(transformers, architecture).from_pretrained(model, dtype=dtype)
    with torch.no_grad(), WideProducts():
        return network(**case(model)[2]).logits[0].float().log_softmax(-1).numpy()


def mean_errors(model, only_text=False, **options):
    """Foveal's and bf16 transformers' mean distance from float32, over the reported logprobs."""
    messages, image_options, inputs = case(model)
    params = greedy(1, logprobs=5, prompt_logprobs=5)
    output = chat(LLM(model, **options), messages, params, mm_processor_kwargs=image_options)
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    rows = output.prompt_logprobs[1:] + output.outputs[0].logprobs
    if only_text:
        slot = their_processor(model).tokenizer.convert_tokens_to_ids("<image>")
        rows = [
            {} if id_ == slot else row
            for id_, row in zip(output.prompt_token_ids, rows, strict=True)
        ]
    places = tuple(np.array([(i, token) for i, row in enumerate(rows) for token in row]).T)
    ours = np.array([entry.logprob for row in rows for entry in row.values()])
    exact, theirs = (reference(model, dtype)[places] for dtype in ("float32", "bfloat16"))
    errors = np.abs(ours - exact).mean(), np.abs(theirs - exact).mean()
    print(f"{model} {options}: Foveal {errors[0]:.2g}, transformers in bf16 {errors[1]:.2g}")
    return errors


@pytest.mark.slow
@pytest.mark.parametrize(("model", "fast_isa"), RUNS)
def test_the_default_is_no_further_off_than_transformers_in_bf16(model, fast_isa, monkeypatch):
    monkeypatch.setenv("FOVEAL_ISA", fast_isa)
    ours, theirs = mean_errors(model)
    assert ours <= theirs


@pytest.mark.slow
def test_the_int8_tower_is_about_as_near_as_transformers_in_bf16():
    """Nothing is drawn at an image's own slots. accuracy.md gives the larger error there."""
    ours, theirs = mean_errors(VLM, only_text=True, mm_encoder_quantization="int8")
    assert ours <= 1.2 * theirs


@pytest.mark.parametrize("model", [LM, slow(VLM)])
def test_float32_matches_transformers(model):
    assert mean_errors(model, dtype="float32")[0] < 1e-4


@pytest.mark.parametrize("model", [LM, VLM])
def test_awkward_text_gets_transformers_token_ids(model):
    ours, theirs = LLM(model).get_tokenizer(), transformers.AutoTokenizer.from_pretrained(model)
    for text in AWKWARD_TEXTS:
        assert ours.encode(text) == theirs.encode(text)


def test_photos_get_transformers_token_ids_and_pixels():
    text = "<|im_start|>User:<image>\nWhat is this?<end_of_utterance>\nAssistant:"
    prompts = LLM(VLM)._client.prompts
    for size in [(1024, 768), (300, 2000), (513, 512), (4000, 30)]:
        image = PHOTO.resize(size)
        expected = their_processor(VLM)(text=text, images=[image])
        prompt = prompts.from_prompt({"prompt": text, "multi_modal_data": {"image": image}})
        assert prompt.token_ids == expected.input_ids[0], size
        pixels = [view.patches(512).reshape(3, 512, 512) for view in prompt.media[0].item.views]
        np.testing.assert_allclose(pixels, expected.pixel_values[0], 0, 1e-6, err_msg=str(size))


@pytest.mark.slow
def test_smolvlm_in_nf4_still_sees_the_cat():
    llm = LLM(VLM, quantization="bitsandbytes", max_image_tokens=100)
    messages = user(PHOTO, "Describe this photo in one sentence.")
    output = chat(llm, messages, greedy(24, ignore_eos=False))
    assert " cat" in output.outputs[0].text


def test_less_work_gives_smollm_s_very_answer():
    guessing = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2}
    fast = LLM(LM, speculative_config=guessing)
    plain, fast = (
        generate(llm, STORY * 2, greedy(48)) for llm in (LLM(LM, screened_head=False), fast)
    )
    assert answer(fast) == answer(plain)


def test_greedy_text_is_transformers_text():
    inputs = case(LM)[2]
    network = transformers.LlamaForCausalLM.from_pretrained(LM, dtype="float32")
    ids = network.generate(**inputs, max_new_tokens=24)[0, inputs["input_ids"].shape[1] :].tolist()
    [choice] = chat(LLM(LM, dtype="float32"), case(LM)[0], greedy(24)).outputs
    assert choice.token_ids == ids
    assert choice.text == transformers.AutoTokenizer.from_pretrained(LM).decode(ids)


@pytest.mark.slow
def test_real_weights_give_the_same_bits_under_pressure():
    prompts, params = [STORY * 6, STORY, AWKWARD_TEXTS[0]], greedy(24, logprobs=5)
    calm = LLM(LM, num_threads=1, enable_prefix_caching=False)
    tight = LLM(
        LM,
        num_threads=2,
        max_num_batched_tokens=37,
        max_model_len="auto",
        kv_cache_memory_bytes=21 * 372_736,
    )
    outputs = tight.generate(prompts * 2, params, use_tqdm=False)
    assert list(map(answer, outputs)) == [answer(generate(calm, p, params)) for p in prompts] * 2
    assert engine_of(tight).scheduler.preemptions > 0
    assert any(output.num_cached_tokens for output in outputs)


@pytest.mark.parametrize(
    ("script", "word"), [("describe.py", " cat"), ("complete.py", "France is ")]
)
def test_examples(script, word):
    done = subprocess.run([sys.executable, EXAMPLES / script], capture_output=True, check=True)
    assert word in done.stdout.decode()


def page():
    image = Image.new("RGB", (512, 200), "white")
    for row, text in enumerate(["Quarterly report", "Sales rose to 4,800 units in March."]):
        ImageDraw.Draw(image).text((30, 40 + 70 * row), text, "black", font_size=34 - 10 * row)
    return image


def assert_as_exact_as_transformers(model, ours, theirs, options, **their_options):
    """Returns the answer in the default precision."""
    reference = TransformersReference(locate(model))
    inputs, params = (
        reference.prepare(theirs, **their_options),
        greedy(40, logprobs=5, ignore_eos=False, skip_special_tokens=False),
    )
    errors = {}
    for dtype in ("float32", "bfloat16"):
        output = chat(LLM(model, dtype=dtype), ours, params, mm_processor_kwargs=options)
        assert output.prompt_token_ids == inputs.ids
        [choice] = output.outputs
        top = np.array([[*row][:5] for row in choice.logprobs])
        own = np.array(
            [
                [row[id_].logprob for id_ in ids]
                for row, ids in zip(choice.logprobs, top, strict=True)
            ]
        )

        def at_top(*dtype, choice=choice, top=top):
            return np.take_along_axis(
                reference.logprobs(inputs, choice.token_ids, *dtype)[-len(top) :], top, 1
            )

        exact = at_top()
        errors[dtype] = np.abs(own - exact)
    with WideProducts():
        assert errors["bfloat16"].mean() <= np.abs(at_top(torch.bfloat16) - exact).mean()
    assert errors["float32"].max() < 1e-3
    return choice.text


@pytest.mark.slow
def test_granite_docling_reads_a_page():
    messages, options = user(page(), "Convert this page to docling."), {"do_image_splitting": False}
    model = "ibm-granite/granite-docling-258M"
    text = assert_as_exact_as_transformers(model, messages, messages, options, **options)
    assert text.startswith("<doctag>")
    assert "Quarterly report" in text


@pytest.mark.slow
def test_smolvlm2_watches_a_video():
    frames = np.stack(
        [PHOTO.resize((400, 300)).crop((4 * n, 20, 4 * n + 320, 260)) for n in range(15)]
    )
    ours, theirs = (
        user({"type": "video", "video": video}, "What animal is this?")
        for video in (encoded_video(frames, 5), frames)
    )
    metadata = [{"fps": 5, "total_num_frames": 15, "duration": 3}]
    model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    text = assert_as_exact_as_transformers(
        model, ours, theirs, {}, video_metadata=metadata, do_sample_frames=True
    )
    assert "cat" in text.lower()
