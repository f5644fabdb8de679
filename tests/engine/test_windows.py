"""Layers with a sliding window give up the blocks behind it, and no bit changes."""

import pytest

from foveal import LLM, ModelError, SamplingParams
from foveal.backends.ops import BLOCK_TOKENS, NULL_BLOCK
from foveal.layers.block import CacheSpec
from foveal.worker.kv_layout import KVLayout
from support.engines import client_of, engine_of, kv_blocks_of
from support.helpers import answer, generate, greedy, token_ids

WINDOW, STEP = 37, 32
PROMPT = token_ids(8 * WINDOW)
# The second shares a prefix that ends far behind the first one's window.
PROMPTS = [PROMPT, PROMPT[:150] + token_ids(70, 1), PROMPT, [60]]
PARAMS = SamplingParams(n=2, seed=3, max_tokens=60, ignore_eos=True, logprobs=3)


@pytest.fixture(params=["gemma2", "mistral", "qwen2"])
def folder(request, family):
    return family(request.param).folder


def keeping_every_block(monkeypatch, folder, **options):
    with monkeypatch.context() as patch:
        patch.setattr(KVLayout, "of", lambda specs, _, of=KVLayout.of: of(specs, 0))
        llm = LLM(folder, enable_prefix_caching=False, **options)
    assert engine_of(llm).scheduler.capacity.windows == (0,)
    return llm


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}], ids=str)
def test_a_window_holds_itself_and_one_step_with_the_same_bits(folder, monkeypatch, isa, options):
    whole = keeping_every_block(monkeypatch, folder, **options)
    llm, held = LLM(folder, max_num_batched_tokens=STEP, **options), []
    [engine] = client_of(llm).engines
    windows = engine.scheduler.capacity.windows
    cache = kv_blocks_of(llm)[:-1][:400]
    cache[...] = float("nan") if options else 0x7FC0  # Whatever was there before must not matter.
    engine.observer.step = lambda _: held.extend(
        len(set(table) - {NULL_BLOCK})
        for sequence in engine.scheduler.running
        for window, table in zip(windows, sequence.tables, strict=True)
        if window
    )
    outputs = [generate(llm, prompt, PARAMS) for prompt in PROMPTS]
    assert [*map(answer, outputs)] == [answer(generate(whole, p, PARAMS)) for p in PROMPTS]
    assert [output.num_cached_tokens for output in outputs] == [0, 144, 288, 0]
    assert max(held) <= (WINDOW + STEP) // BLOCK_TOKENS + 2


@pytest.mark.parametrize(
    "drafts", [None, {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_max": 1}]
)
def test_a_cache_too_small_for_the_whole_context_serves_it(folder, monkeypatch, drafts):
    sizes = {"max_model_len": 400, "max_num_batched_tokens": STEP}
    whole = keeping_every_block(monkeypatch, folder, **sizes)
    size = kv_blocks_of(whole)[:25].nbytes * 9 // 10
    with pytest.raises(ModelError, match="not enough memory"):
        keeping_every_block(monkeypatch, folder, kv_cache_memory_bytes=size, **sizes)
    llm = LLM(folder, kv_cache_memory_bytes=size, speculative_config=drafts, **sizes)
    for params in (PARAMS, greedy(60, logprobs=1)):
        expected = [answer(generate(whole, prompt, params)) for prompt in PROMPTS]
        assert [*map(answer, llm.generate(PROMPTS, params, use_tqdm=False))] == expected


@pytest.mark.parametrize(
    ("windows", "length", "groups", "size"),
    [
        ([0] * 30, 99, (0,), 30),
        ([8, 0] * 13, 99, (8, 0), 13),
        ([8, 0] * 13, 8, (0,), 26),
        ([0] * 21 + [8] * 7, 99, (0, 0, 0, 8), 7),
        (([8] * 5 + [0]) * 10 + [8] * 2, 99, (8, 0, 8, 8, 8), 13),
    ],
)
def test_layers_form_few_groups_with_little_padding(windows, length, groups, size):
    layout = KVLayout.of([CacheSpec(2, 16, window) for window in windows], length)
    assert (layout.windows, {*layout.shapes}) == (groups, {(size, 2, 16)})
    assert len(set(layout.places)) == len(windows)
    assert [groups[group] for group, _ in layout.places] == [w * (w < length) for w in windows]
