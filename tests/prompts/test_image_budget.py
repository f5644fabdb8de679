"""`max_image_tokens`, `detail: "low"`, and the report of what the model saw."""

import pytest

from foveal import LLM, InputError, MediaReport
from foveal.prompts.chat import ChatOptions
from support import families
from support.engines import client_of
from support.helpers import answer, chat, greedy, picture, user

SIZES = [(1000, 700), (90, 400), (31, 29), (900, 9)]


def seen(llm, image, part=(), **options):
    messages = user({"type": "image_pil", "image_pil": image, **dict(part)}, "?")
    prompt = client_of(llm).prompts.from_chat(messages, ChatOptions(), options)
    [span] = prompt.media
    slot = prompt.token_ids[span.report.offset]
    assert prompt.token_ids.index(slot) == span.report.offset
    assert prompt.token_ids.count(slot) == span.report.num_tokens
    return span.report


@pytest.mark.parametrize("name", families.tiered(families.VISION))
def test_every_family_keeps_to_a_budget_and_uses_a_larger_one(family, name, monkeypatch):
    llm = LLM(family(name).folder)
    monkeypatch.setattr("foveal.prompts.modalities.image.LOW_DETAIL_TOKENS", 1)
    ranges = []
    for image in (picture(*size) for size in SIZES):
        most, least = seen(llm, image), seen(llm, image, {"detail": "low"}).num_tokens
        assert most.original_size == image.size
        limits = sorted({least, (least + most.num_tokens) // 2, most.num_tokens})
        reports = [seen(llm, image, max_image_tokens=limit) for limit in limits]
        assert all(r.num_tokens <= limit for r, limit in zip(reports, limits, strict=True))
        assert (reports[0].num_tokens, reports[-1]) == (least, most)
        if least > 1:
            with pytest.raises(InputError, match=f"image 0: it takes at least {least} tokens"):
                seen(llm, image, max_image_tokens=least - 1)
        ranges.append(most.num_tokens - least)
    assert any(ranges) != name.startswith(("llava", "gemma"))


def test_gemma_4_steps_down_through_the_budgets_that_it_was_trained_with(family):
    llm = LLM(family("gemma4-small").folder, mm_processor_kwargs={"max_soft_tokens": 280})
    reports = (seen(llm, picture(70, 70), max_image_tokens=n) for n in (999, 255, 120))
    assert [report.num_tokens for report in reports] == [256, 121, 64]


def test_a_budget_is_the_family_s_own_option(vlm):
    messages = user(picture(60, 60))
    ours = chat(vlm, messages, mm_processor_kwargs={"max_image_tokens": 89})
    theirs = chat(vlm, messages, mm_processor_kwargs={"size": {"longest_edge": 48}})
    assert answer(ours) == answer(theirs)
    assert ours.media == [MediaReport("image", (60, 60), (48, 48), 1, 5, 45, ours.media[0].offset)]


def test_a_request_can_lower_the_engine_s_budget_but_not_raise_it(vision_folder):
    llm, image = LLM(vision_folder, max_image_tokens=50), picture(60, 60)
    asked = [seen(llm, image, max_image_tokens=n).num_tokens for n in (None, 9, 999)]
    assert asked == [45, 9, 45]


def test_a_uuid_s_cache_entry_covers_the_budget(vlm):
    counts = [seen(vlm, picture(), {"uuid": "a"}, max_image_tokens=n).num_tokens for n in (9, 99)]
    assert counts == [9, 63]


def test_only_the_low_detail_image_of_a_prompt_shrinks(vision_folder):
    llm = LLM(vision_folder, mm_processor_kwargs={"size": {"longest_edge": 144}})
    low = {"type": "image_pil", "image_pil": picture(60, 60), "detail": "low"}
    output = chat(llm, user(low, picture(60, 60)), greedy(1))
    assert [report.num_tokens for report in output.media] == [26 * 9, 37 * 9]
