"""What each family's processor does beyond the shared suite: its options, tables and traps."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal import LLM, InputError
from foveal.models.minicpmv.model import buckets
from foveal.models.minicpmv.slicing import plan_slices
from foveal.prompts.chat import ChatOptions
from foveal.worker.tower import Outline
from support.engines import client_of, engine_of
from support.families.minicpmv import QUERIES, SLICING, authors_buckets
from support.helpers import (
    all_logprobs,
    answer,
    chat,
    every_logprob,
    generate,
    picture,
    user,
    with_images,
)

PUBLISHED_LIMITS = {"min_pixels": 3136, "max_pixels": 12_845_056}
MARKER = "(<image>./</image>)"


@pytest.fixture(scope="module")
def prompts(family):
    names = ("qwen2.5-vl", "pixtral-hf", "pixtral-mistral", "llava-1.5")
    return {name: client_of(LLM(family(name).folder)).prompts for name in names}


@pytest.mark.parametrize("name", ["qwen2.5-vl", "pixtral-hf", "pixtral-mistral", "llava-1.5"])
@settings(max_examples=40)
@given(width=st.integers(8, 700), height=st.integers(8, 700))
def test_random_sizes_get_the_reference_s_tokens_and_pixels(family, prompts, name, width, height):
    messages = user(picture(width, height))
    prompt, expected = (
        prompts[name].from_chat(messages, ChatOptions()),
        family(name).reference.prepare(messages),
    )
    assert prompt.token_ids == expected.ids
    [view], [patches] = prompt.media[0].item.views, expected.patches
    size = {"qwen2.5-vl": 14, "llava-1.5": 7}.get(name, 8)
    np.testing.assert_allclose(view.patches(size), patches, 0, 1e-4)
    processor = prompts[name].media.processor
    assert processor.dummy(processor.options({}), (width, height)).text == prompt.media[0].item.text


@pytest.mark.parametrize(
    ("size", "tokens"),
    [
        ((20, 20), 4),
        ((70, 98), 8),
        ((640, 480), 391),
        ((1920, 1080), 2691),
        ((4032, 3024), 15_552),
        ((8000, 6000), 16_170),
        (None, 16_384),
    ],
)
def test_qwen_at_its_published_limits(prompts, size, tokens):
    processor = prompts["qwen2.5-vl"].media.processor
    assert len(processor.dummy(processor.options(PUBLISHED_LIMITS), size).positions) == tokens


@pytest.mark.parametrize(
    ("name", "options", "theirs"),
    [
        (
            "qwen2.5-vl",
            {"max_pixels": 9000},
            {"size": {"shortest_edge": 3136, "longest_edge": 9000}},
        ),
        (
            "qwen2.5-vl",
            {"min_pixels": 300_000, "max_pixels": 400_000},
            {"size": {"shortest_edge": 300_000, "longest_edge": 400_000}},
        ),
        ("qwen2.5-vl", {"size": {"shortest_edge": 784, "longest_edge": 900}}, None),
        ("pixtral-hf", {"size": {"longest_edge": 41}}, None),
    ],
)
def test_options_change_the_answer_as_they_change_the_reference_s(family, name, options, theirs):
    folder, reference = family(name)
    messages = user(picture(333, 150), "x")
    output = chat(
        LLM(folder, dtype="float32", max_logprobs=-1),
        messages,
        every_logprob(),
        mm_processor_kwargs=options,
    )
    inputs = reference.prepare(messages, **theirs or options)
    assert output.prompt_token_ids == inputs.ids != reference.prepare(messages).ids
    expected = reference.logprobs(inputs, output.outputs[0].token_ids)
    np.testing.assert_allclose(all_logprobs(output), expected, 0, 1e-4)


def test_qwen_s_tower_takes_memory_in_proportion_to_its_patches(family):
    engine = engine_of(LLM(family("qwen2.5-vl").folder))
    processor = engine.builder.prompts.media.processor
    options = processor.options(PUBLISHED_LIMITS)
    small, large = (
        engine.executor.rank.tower.memory_bytes(
            Outline.of(processor.dummy(options, (n * 1008, n * 756)).views[0])
        )
        for n in (1, 4)
    )
    assert large <= 16 * small


def test_a_pixtral_image_of_one_patch_is_not_expanded_twice(family):
    llm, dot = LLM(family("pixtral-hf").folder), picture(1, 1)
    expected = generate(llm, with_images("a[IMG]b", dot))
    for ids in (expected.prompt_token_ids, llm.get_tokenizer().encode("a[IMG]b")):
        prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": dot}}
        assert generate(llm, prompt).prompt_token_ids == expected.prompt_token_ids


def test_pixtral_s_template_gets_strings_and_parts_where_it_needs_them(family):
    llm = LLM(family("pixtral-hf").folder)
    messages = [
        *user(picture(), "a"),
        {"role": "assistant", "content": [{"type": "text", "text": "b"}]},
        *user("c"),
    ]
    assert chat(llm, messages).prompt == "<s>[INST][IMG]a[/INST]b</s>[INST]c[/INST]"
    older = "{% for part in messages[0].content %}{{ part.get('content', '[IMG]') }}{% endfor %}"
    assert chat(llm, messages[:1], chat_template=older).prompt == "[IMG]a"


@pytest.mark.parametrize(("size", "expected"), SLICING.items())
def test_minicpm_slices_as_its_authors_do(size, expected):
    plan = plan_slices(size, most=9, side=448, patch=14)
    sliced = ((plan.columns, plan.rows), plan.overview, plan.slice)
    assert (sliced if plan.rows else (None, plan.overview, None)) == expected


def test_minicpm_s_buckets_round_as_its_authors_do():
    assert buckets(25, 70)[5] == 13
    inexact = [n for n in range(1, 71) if (buckets(n, 70) != np.arange(n) * 70 // n).any()]
    assert inexact == [25, 49, 50, 55, 58]
    for patches in range(1, 1300):
        np.testing.assert_array_equal(buckets(patches, 70), authors_buckets(patches))


def test_minicpm_numbers_a_cached_image_anew_and_takes_its_options(family):
    llm, image = LLM(family("minicpmv-2.6").folder), picture(640, 480)

    def text(**options):
        output = generate(llm, with_images(MARKER * 2, image, image), mm_processor_kwargs=options)
        return llm.get_tokenizer().decode(output.prompt_token_ids).replace("<unk>" * QUERIES, "U")

    layout = "<image>U</image><slice>U</slice><slice>U</slice>"
    assert text() == f"<image_id>0</image_id>{layout}<image_id>1</image_id>{layout}"
    assert text(max_slice_nums=1, use_image_id=False) == "<image>U</image>" * 2


def test_an_unk_in_a_raw_minicpm_prompt_takes_no_embedding(family):
    prompts = client_of(LLM(family("minicpmv-4.0").folder)).prompts
    prompt = prompts.from_prompt(
        with_images(f"<unk>{MARKER}<unk><unk>{MARKER}<unk>", picture(), picture())
    )
    opening = prompts.tokenizer.convert_tokens_to_ids("<image>")
    assert [(prompt.token_ids[s.start - 1], s.end - s.start) for s in prompt.media] == [
        (opening, QUERIES)
    ] * 2


def test_minicpm_4_5_thinks_only_when_asked(family):
    llm = LLM(family("minicpmv-4.5").folder)
    assert chat(llm, user("x")).prompt.endswith("<think>\n\n</think>\n\n")
    assert chat(llm, user("x"), chat_template_kwargs={"enable_thinking": True}).prompt.endswith(
        "assistant\n<think>\n"
    )


@pytest.mark.parametrize(
    "name", ["gemma2", "llava-1.5", "pixtral-hf", "pixtral-mistral", "minicpmv-2.5", "minicpmv-4.0"]
)
def test_a_chat_and_its_rendered_prompt_have_exactly_one_bos(family, name):
    llm = LLM(family(name).folder)
    output, bos = chat(llm, user("x")), llm.get_tokenizer().bos_token_id
    assert (output.prompt_token_ids[0], output.prompt_token_ids.count(bos)) == (bos, 1)
    assert answer(generate(llm, output.prompt)) == answer(output)


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        (
            "llava-1.5",
            {"mm_processor_kwargs": {"size": 9}},
            "does not support 'size'; it takes nothing",
        ),
        ("pixtral-hf", {"mm_processor_kwargs": {"size": {"longest_edge": 97}}}, "at most 96"),
        ("pixtral-hf", {"multi_modal_data": {"image": np.zeros((1, 4, 78))}}, "image_grid gives"),
        (
            "qwen2.5-vl",
            {"mm_processor_kwargs": {"min_pixels": 9, "max_pixels": 8}},
            "more than max_pixels",
        ),
        (
            "qwen2.5-vl",
            {"mm_processor_kwargs": {"min_pixels": 10**12}},
            "min_pixels must be at most",
        ),
        (
            "qwen2.5-vl",
            {"multi_modal_data": {"image": np.zeros((1, 4, 96))}},
            "image_grid_thw gives",
        ),
        (
            "qwen2.5-vl",
            {
                "multi_modal_data": {
                    "image": {"image_embeds": np.zeros((4, 96)), "image_grid_thw": [[1, 0, 4]]}
                }
            },
            "image_grid_thw must be at least 1",
        ),
        ("minicpmv-2.5", {"mm_processor_kwargs": {"use_image_id": True}}, "'use_image_id'"),
        ("minicpmv-2.6", {"mm_processor_kwargs": {"force_packing": 2}}, "'force_packing'"),
        ("minicpmv-2.6", {"mm_processor_kwargs": {"max_slice_nums": 0}}, "at least 1"),
        ("minicpmv-2.6", {"prompt_token_ids": [60, 61]}, "give the prompt as text"),
    ],
)
def test_bad_options_and_embeddings_are_refused(family, name, fields, cause):
    llm = LLM(family(name).folder, enable_mm_embeds=True)
    placeholder = client_of(llm).prompts.media.processor.placeholders["image"].text
    with pytest.raises(InputError, match=cause):
        generate(llm, with_images(placeholder, picture()) | fields)
    assert generate(llm, "The cat").finished
