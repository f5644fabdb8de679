"""Guessed tokens change how many steps an answer takes, and nothing else."""

from types import SimpleNamespace

import pytest

from foveal import LLM, InputError, SamplingParams, StructuredOutputsParams
from foveal.engine import engine
from foveal.engine.speculation import speculator
from foveal.engine.speculation.ngram import NgramProposer
from foveal.engine.speculation.payoff import DraftPayoff
from foveal.requests.observer import Observer
from foveal.scheduler.sequence import Sequence
from foveal.worker.worker import Worker
from support.engines import settled, shrink
from support.helpers import answer, chat, generate, greedy, picture, token_ids, user

NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 5,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
FEW = [60, 61, 62]  # Among so few tokens, a random model soon repeats itself.


class Counts(Observer):
    steps = guessed = right = 0

    def step(self, tokens):
        self.steps += 1

    def draft(self, tokens, right):
        self.guessed += tokens
        self.right += right


def speculating(folder, **options):
    llm = LLM(folder, speculative_config=NGRAM, **options)
    settled(llm).observer = counts = Counts()
    return llm, counts


@pytest.mark.parametrize(
    ("tokens", "guesses"),
    [
        ([1, 2, 3, 4], []),
        ([1, 2, 7, 8, 9, 5, 2, 6, 1, 2], [7, 8, 9]),  # The longer match.
        ([2, 7, 2, 8, 9, 0x10000, 2], [8, 9, 0x10000]),  # The later one.
        ([9, 4, 5, 4], [5, 4, 5]),
    ],
)
def test_a_guess_is_what_followed_before(tokens, guesses):
    proposer, sequence = NgramProposer(1, 2), Sequence(tokens[:2])
    proposer.propose({sequence: 3}, None)
    sequence.token_ids += tokens[2:]
    assert proposer.propose({sequence: 3}, None) == {sequence: guesses}
    assert proposer.propose({sequence: 1}, None) == {sequence: guesses[:1]}


def test_guesses_stop_while_they_cost_more_than_they_save(text_folder, monkeypatch):
    now = 0

    def run(worker, chunks, run=Worker.run):
        nonlocal now
        now += 9 if len(chunks[0].draws) > 1 else 1
        return run(worker, chunks)

    monkeypatch.setattr(speculator, "DraftPayoff", DraftPayoff)
    monkeypatch.setattr(Worker, "run", run)
    for module in (engine, speculator):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now))
    fast, counts = speculating(text_folder)
    generate(fast, token_ids(21), greedy(90, allowed_token_ids=FEW))
    assert 0 < counts.guessed <= 2 * NGRAM["num_speculative_tokens"]


@pytest.mark.parametrize(
    "params",
    [
        greedy(400),  # It takes that long to repeat itself on every instruction set.
        greedy(90, logprobs=2, prompt_logprobs=1, allowed_token_ids=FEW),
        greedy(90, frequency_penalty=0.3, repetition_penalty=1.1, allowed_token_ids=FEW),
        SamplingParams(seed=1, n=3, max_tokens=90, logprobs=1, allowed_token_ids=FEW),
        SamplingParams(
            seed=2, max_tokens=90, min_tokens=60, stop_token_ids=[62], allowed_token_ids=FEW
        ),
    ],
)
def test_the_answer_has_the_same_bits_in_fewer_steps(text_folder, llm, params):
    fast, counts = speculating(text_folder)
    expected = generate(llm, token_ids(21), params)
    assert answer(generate(fast, token_ids(21), params)) == answer(expected)
    assert 0 < counts.right < counts.guessed
    assert counts.steps < len(expected.outputs[0].token_ids)

    # What the guesses left in the prefix cache is right too.
    longer = token_ids(21) + expected.outputs[0].token_ids
    again = generate(fast, longer)
    assert again.num_cached_tokens == (len(longer) - 1) // 16 * 16
    assert answer(again) == answer(generate(llm, longer))


def test_guesses_keep_within_the_pool_the_step_and_the_context(text_folder):
    prompts, params = (
        [token_ids(9, seed) for seed in range(4)],
        greedy(None, logprobs=1, allowed_token_ids=FEW),
    )
    fast, counts = speculating(text_folder, max_model_len=64, max_num_batched_tokens=9)
    scheduler = shrink(fast, 7)
    expected, found = (
        llm.generate(prompts, params, use_tqdm=False)
        for llm in (LLM(text_folder, max_model_len=64), fast)
    )
    assert [*map(answer, found)] == [*map(answer, expected)]
    assert scheduler.preemptions and counts.right
    assert scheduler.pool.free == 7


def test_three_axes_of_positions_and_grammars(family):
    folder = family("qwen2.5-vl").folder
    (fast, counts), plain = speculating(folder), LLM(folder)
    digits = StructuredOutputsParams(regex="[01]{30}")
    for params in (
        greedy(40, logprobs=1, allowed_token_ids=FEW),
        SamplingParams(seed=0, max_tokens=40, structured_outputs=digits),
    ):
        assert answer(chat(fast, user(picture()), params)) == answer(
            chat(plain, user(picture()), params)
        )
    assert counts.right


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"method": "eagle"}, "method='eagle'"),
        ({"model": "a/draft"}, "model='a/draft'"),
        ({"num_speculative_tokens": None}, "num_speculative_tokens must be an integer"),
        ({"prompt_lookup_min": 4}, "prompt_lookup_max must be at least 4"),
        ({"draft_tensor_parallel_size": 1}, "draft_tensor_parallel_size"),
    ],
)
def test_what_cannot_be_done_is_refused(text_folder, change, cause):
    with pytest.raises(InputError, match=cause):
        LLM(text_folder, speculative_config=NGRAM | change)
