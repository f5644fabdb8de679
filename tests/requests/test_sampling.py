"""Every sampling field, through the public API."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from foveal import LLM, InputError, RepetitionDetectionParams, SamplingParams
from support import checkpoints
from support.helpers import all_logprobs, generate, greedy, token_ids

PROMPT = token_ids(20)
EOS = 2


@pytest.fixture(scope="module")
def llm(text_folder):
    return LLM(text_folder, max_logprobs=-1)


def tokens(llm, params):
    return generate(llm, PROMPT, params).outputs[0].token_ids


def test_greedy_applies_bias_then_repetition_then_frequency_and_presence(llm):
    allowed, bias = [*PROMPT[:6], 7, 8, 9], {7: 1.5, PROMPT[0]: 2.0}
    params = greedy(
        60,
        logprobs=-1,
        allowed_token_ids=allowed,
        logit_bias=bias,
        frequency_penalty=0.4,
        presence_penalty=-0.7,
    )
    [choice] = generate(llm, PROMPT, params).outputs
    for step, (token, logprobs) in enumerate(zip(choice.token_ids, choice.logprobs, strict=True)):
        seen = Counter(choice.token_ids[:step])
        scores = {
            t: logprobs[t].logprob + bias.get(t, 0) - 0.4 * seen[t] + 0.7 * (t in seen)
            for t in allowed
        }
        assert token == max(scores, key=scores.get)
    assert len(set(choice.token_ids)) > 3


def test_repetition_penalty_is_transformers(text_folder):
    model = transformers.LlamaForCausalLM.from_pretrained(text_folder, dtype="float32")
    prompt = token_ids(200)
    expected = model.generate(
        torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=1.8, eos_token_id=None
    )
    llm = LLM(text_folder, dtype="float32")
    [penalized], [plain] = (
        generate(llm, prompt, greedy(30, repetition_penalty=p)).outputs for p in (1.8, 1)
    )
    assert penalized.token_ids == expected[0, 200:].tolist() != plain.token_ids


def test_reported_logprobs_come_before_every_edit(llm):
    plain = generate(llm, PROMPT, greedy(1, logprobs=-1)).outputs[0].logprobs[0]
    params = SamplingParams(temperature=0.5, max_tokens=1, logprobs=2, allowed_token_ids=[9])
    [choice] = generate(llm, PROMPT, params).outputs
    top = sorted(plain, key=lambda token: -plain[token].logprob)
    assert choice.logprobs == [{token: plain[token] for token in [9, *top[:2]]}]
    assert next(iter(choice.logprobs[0])) == 9
    assert plain[9].rank == top.index(9) + 1
    assert choice.cumulative_logprob == plain[9].logprob
    assert np.exp([entry.logprob for entry in plain.values()]).sum() == pytest.approx(1)


@pytest.mark.parametrize("fields", [{"top_k": 4}, {"top_p": 0.3}, {"min_p": 0.3}])
def test_draws_follow_the_filtered_distribution(llm, fields):
    [row] = all_logprobs(generate(llm, [60], greedy(1, logprobs=-1, prompt_logprobs=0)))
    weights = np.exp(row / 0.8) / np.exp(row / 0.8).sum()
    order = np.argsort(-weights)
    kept = min(
        fields.get("top_k", len(row)),
        np.searchsorted(weights[order].cumsum(), fields.get("top_p", 2)) + 1,
        (weights >= fields.get("min_p", 0) * weights.max()).sum(),
    )
    expected = weights[order[:kept]] / weights[order[:kept]].sum()
    params = SamplingParams(n=2000, temperature=0.8, max_tokens=1, seed=0, **fields)
    counts = Counter(choice.token_ids[0] for choice in generate(llm, [60], params).outputs)
    assert counts.keys() == set(order[:kept])
    np.testing.assert_allclose([counts[t] / 2000 for t in order[:kept]], expected, atol=0.04)


def test_a_seed_fixes_every_choice_and_choices_differ(llm):
    def choices(n, seed):
        params = SamplingParams(n=n, seed=seed, ignore_eos=True)
        return [(c.index, *c.token_ids) for c in generate(llm, PROMPT, params).outputs]

    assert choices(3, seed=5)[:2] == choices(2, seed=5) != choices(2, seed=6)
    assert len({choice[1:] for choice in choices(3, seed=5)}) == 3


def test_requests_without_a_seed_differ_but_follow_the_engine_s(text_folder):
    def two_answers(seed):
        llm = LLM(text_folder, seed=seed)
        return [tokens(llm, SamplingParams(seed=-1)) for _ in range(2)]

    first, second = two_answers(1)
    assert first != second
    assert two_answers(1) == [first, second] != two_answers(2)


def test_end_of_text_stops_unless_ignored_or_too_early(llm):
    def run(**fields):
        [choice] = generate(llm, PROMPT, greedy(6, logit_bias={EOS: 100}, **fields)).outputs
        return choice

    stopped = run(ignore_eos=False, skip_special_tokens=False)
    assert (stopped.token_ids, stopped.text) == ([EOS], "")
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", None)
    assert run(ignore_eos=False, min_tokens=3).token_ids.index(EOS) == 3
    assert (run().token_ids, run().text, run().finish_reason) == ([EOS] * 6, "", "length")
    assert run(skip_special_tokens=False).text == "<|im_end|>" * 6


def test_stop_token_ids(llm):
    plain = tokens(llm, greedy(8))
    stop = plain[3]
    [choice] = generate(llm, PROMPT, greedy(8, stop_token_ids=[stop])).outputs
    assert choice.token_ids == plain[: plain.index(stop) + 1]
    assert (choice.finish_reason, choice.stop_reason) == ("stop", stop)
    assert stop not in tokens(llm, greedy(8, stop_token_ids=[stop], min_tokens=8))


def test_bad_words_are_banned_with_and_without_a_space(llm):
    encode = llm.get_tokenizer().encode
    [x], [z], [cat], [spaced] = encode("x"), encode("z"), encode(" cat"), encode(" ")
    wanted = {"allowed_token_ids": [x, z, cat, spaced], "logit_bias": {cat: 90, z: 60, x: 30}}
    assert tokens(llm, greedy(4, **wanted)) == [cat] * 4
    assert tokens(llm, greedy(4, bad_words=["cat", "zz"], **wanted)) == [z, x, z, x]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_repeat_ngram_size_bans_what_transformers_bans(llm, size):
    import torch
    from transformers import NoRepeatNGramLogitsProcessor

    ids, bias = [60, 61, 60, 62], {token: 100 - 6 * (token - 60) for token in range(60, 76)}
    params = greedy(12, logit_bias=bias, no_repeat_ngram_size=size)
    [choice] = generate(llm, {"prompt_token_ids": [*ids]}, params).outputs
    for _ in range(12):
        scores = NoRepeatNGramLogitsProcessor(size)(torch.tensor([ids]), torch.zeros(1, 80))
        ids.append(next(token for token in bias if scores[0, token] == 0))
    assert choice.token_ids == ids[4:]


def test_a_request_with_no_token_left_fails_alone(llm):
    impossible = greedy(allowed_token_ids=[EOS], min_tokens=2, ignore_eos=False)
    failed, fine = llm.generate([PROMPT] * 2, [impossible, greedy()], use_tqdm=False)
    assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
    assert fine.outputs[0].token_ids == tokens(llm, greedy())


def test_repetition_detection(llm):
    rule = RepetitionDetectionParams(max_pattern_size=3, min_pattern_size=2, min_count=3)
    params = greedy(50, allowed_token_ids=[60], repetition_detection=rule)
    [choice] = generate(llm, PROMPT, params).outputs
    assert (choice.token_ids, choice.finish_reason) == ([60] * 6, "repetition")


def test_the_context_bounds_the_answer(text_folder):
    llm = LLM(text_folder, max_model_len=32)
    assert len(tokens(llm, greedy(None))) == len(tokens(llm, greedy(99))) == 12


def test_detokenize_false_gives_no_text(llm):
    [choice] = generate(llm, PROMPT, greedy(detokenize=False, logprobs=0)).outputs
    assert choice.text == ""
    assert [e.decoded_token for row in choice.logprobs for e in row.values()] == [None] * 4


def test_prompt_logprobs_are_right_in_slices_and_on_a_cache_hit(llm, monkeypatch):
    prompt, params = token_ids(70, seed=3), greedy(1, prompt_logprobs=1)
    first = generate(llm, prompt, params).prompt_logprobs
    assert generate(llm, prompt).num_cached_tokens == 64
    monkeypatch.setattr("foveal.worker.runner.SLICE_LOGITS", 9 * checkpoints.VOCABULARY)
    assert generate(llm, prompt, params).prompt_logprobs == first
    assert first[0] is None
    assert [next(iter(row)) for row in first[1:]] == prompt[1:]
    forced = greedy(1, logprobs=1, allowed_token_ids=[prompt[50]])
    assert generate(llm, prompt[:50], forced).outputs[0].logprobs == [first[50]]


def test_generation_config_gives_defaults_only_when_no_params_are_passed(text_folder, tmp_path):
    config = {"top_k": 1, "max_new_tokens": 3, "eos_token_id": [60, 61]}
    folder = checkpoints.copy_with(text_folder, tmp_path, generation_config=config)
    llm = LLM(folder, override_generation_config={"temperature": 0.5})
    assert llm.get_default_sampling_params() == SamplingParams(
        temperature=0.5, top_k=1, max_tokens=3
    )
    assert llm.generate(PROMPT, use_tqdm=False)[0].outputs[0].token_ids == tokens(llm, greedy(3))
    assert len(tokens(llm, SamplingParams(ignore_eos=True))) == 16
    assert tokens(llm, SamplingParams(allowed_token_ids=[61])) == [61]
    assert LLM(folder, generation_config="vllm").get_default_sampling_params() == SamplingParams()


def test_temperature_zero_resets_the_filters_and_a_tiny_one_is_raised():
    assert SamplingParams(temperature=0, top_p=0.5, top_k=3, min_p=0.1) == SamplingParams(
        temperature=0
    )
    assert SamplingParams(temperature=1e-9).temperature == 0.01


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"temperature": 2.1},
        {"temperature": float("nan")},
        {"temperature": "1"},
        {"top_p": 0},
        {"top_k": -2},
        {"top_k": 1.5},
        {"min_p": 1.1},
        {"seed": "a"},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"stop": [""]},
        {"stop": "a", "detokenize": False},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": [checkpoints.VOCABULARY]},
        {"allowed_token_ids": []},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {10**6: 1}},
        {"bad_words": "cat"},
        {"logprobs": 21},
        {"prompt_logprobs": -1},
        {"best_of": 3},
        {"structured_outputs": {"regex": "a", "choice": ["b"]}},
        {"logits_processors": [print]},
    ],
)
def test_a_bad_field_is_refused_by_name(text_folder, fields):
    llm = LLM(text_folder)
    with pytest.raises(InputError, match=rf"\b{next(iter(fields))}\b"):
        generate(llm, PROMPT, SamplingParams(**fields))


def test_from_optional_and_clone():
    params = SamplingParams.from_optional(temperature=None, max_tokens=None, stop="a")
    params.clone().stop.append("b")
    assert params == SamplingParams(max_tokens=None, stop=["a"])


def test_a_field_changed_after_construction_is_checked_too(llm):
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(InputError, match="top_p"):
        generate(llm, PROMPT, params)
