"""Whisper against transformers, and with each feature that it gets from shared code."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from foveal import LLM, InputError, LoRARequest, ModelError, SamplingParams, cli
from foveal.errors import StepError
from foveal.media.spectrogram import whisper_features
from foveal.worker.runner import Runner
from foveal.worker.tower import Tower
from support import whisper
from support.engines import add, counting, drain, force_preemption, new_engine, settled
from support.helpers import all_logprobs, answer, every_logprob, generate, greedy, slow
from support.ops import normal
from support.random_checkpoint import hub_shapes
from support.sound import babble, encoded
from support.voices import TEXTS, spoken
from support.whisper import HEADER, Reference, with_audio

SECONDS = 2  # So the encoder makes 100 rows, which end inside a block.
CROSS_BLOCKS = 7
SOUNDS = [babble(seconds, seed) for seed, seconds in enumerate([1.3, 2, 0.2, 1])]
LONG_PROMPT = "<|startofprev|> " + "a quiz, " * 5 + HEADER
PROMPTS = [*map(with_audio, SOUNDS, [HEADER, LONG_PROMPT, "", LONG_PROMPT])]
WATCHED = greedy(40, logprobs=2, cross_attention=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return whisper.save_whisper(tmp_path_factory.mktemp("whisper"), SECONDS)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def exact(folder):
    return load(folder, dtype="float32")


@pytest.fixture(scope="module")
def alone(folder):
    llm = load(folder, enable_prefix_caching=False, speculative_config={"method": "none"})
    return [generate(llm, prompt, WATCHED) for prompt in PROMPTS]


@pytest.fixture
def passes(monkeypatch):
    """Counts how often the encoder runs, and how often its keys are stored."""
    counts, begin, run = {"encoded": 0, "stored": 0}, Tower.begin, Runner.run

    def counted_begin(*arguments):
        counts["encoded"] += 1
        return begin(*arguments)

    def counted_run(runner, chunks):
        counts["stored"] += sum(bool(chunk.encoded) for chunk in chunks)
        return run(runner, chunks)

    monkeypatch.setattr(Tower, "begin", counted_begin)
    monkeypatch.setattr(Runner, "run", counted_run)
    return counts


def load(folder, **options):
    return LLM(folder, max_logprobs=-1, **options)


def assert_same(outputs, expected):
    assert [*map(answer, outputs)] == [*map(answer, expected)]
    for one, other in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(*(o.outputs[0].cross_attention for o in (one, other)))


def assert_matches(llm, reference, **keywords):
    params = replace(every_logprob(), cross_attention=True)
    output = generate(llm, PROMPTS[1], params, **keywords)
    theirs = reference.run(SOUNDS[1], output, output_attentions=True)
    np.testing.assert_allclose(all_logprobs(output), theirs.logits[0].log_softmax(-1), 0, 1e-4)
    heads = [theirs.cross_attentions[layer][0, head] for layer, head in whisper.ALIGNMENT_HEADS]
    weights = torch.tensor(output.outputs[0].cross_attention).softmax(-1)
    np.testing.assert_allclose(weights, torch.stack(heads, 1)[-params.max_tokens :], 0, 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 7},
        {"backend": "torch"},
        slow({"tensor_parallel_size": 2}),
        slow({"tensor_parallel_size": 4, "mm_encoder_tp_mode": "data"}),  # One rank has no head.
    ],
    ids=str,
)
def test_logprobs_and_cross_attention_match_transformers(folder, reference, options):
    assert_matches(load(folder, dtype="float32", **options), reference)


def test_a_head_of_its_own_and_128_bins(tmp_path):
    whisper.save_whisper(tmp_path, SECONDS, tie_word_embeddings=False, num_mel_bins=128)
    settings = {"feature_size": 128, "chunk_length": SECONDS}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert_matches(load(tmp_path, dtype="float32"), Reference(tmp_path))


def test_the_default_is_no_further_off_than_transformers_in_bfloat16(folder, reference):
    output = generate(load(folder), PROMPTS[1], every_logprob())
    expected = reference.logprobs(SOUNDS[1], output)
    theirs = Reference(folder, torch.bfloat16).logprobs(SOUNDS[1], output)
    assert abs(all_logprobs(output) - expected).mean() <= abs(theirs - expected).mean()


@pytest.mark.real
@pytest.mark.slow
@pytest.mark.parametrize("size", ["tiny", "small"])
def test_real_weights_match_transformers(size):
    name, sentences = f"openai/whisper-{size}", ("train", "garden", "letter")
    samples = spoken(*sentences)[0]
    # It is given the right text, so that every precision scores the same tokens.
    prompt = with_audio(samples, " ".join([HEADER, *(TEXTS[each] for each in sentences)]))
    exact, default = (
        generate(load(name, dtype=dtype), prompt, every_logprob(1)) for dtype in ("float32", "auto")
    )
    reference = Reference(name)
    features = abs(
        whisper_features(samples, 80, 480_000) - reference.features(samples)[0].T.numpy()
    )
    expected = reference.logprobs(samples, exact)
    theirs = abs(Reference(name, torch.bfloat16).logprobs(samples, exact) - expected)
    wide, narrow = (abs(all_logprobs(output) - expected) for output in (exact, default))
    for what, errors in {"features": features, "float32": wide, "default": narrow}.items():
        print(f"{what}: mean {errors.mean():.1e}, largest {errors.max():.1e}")
    print(f"transformers in bfloat16: mean {theirs.mean():.1e}, largest {theirs.max():.1e}")
    assert features.max() < 1e-4 and wide.max() < 2e-4
    assert narrow.mean() <= theirs.mean()


@pytest.mark.parametrize("method", ["w8a16", slow("w4a16")])
def test_a_saved_quantized_model_is_the_one_made_while_loading(folder, tmp_path, method):
    assert cli.main(["quantize", str(folder), str(tmp_path), "-q", method]) == 0
    made, saved = load(folder, quantization=method), load(tmp_path)
    assert_same(saved.generate(PROMPTS, WATCHED), made.generate(PROMPTS, WATCHED))


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"quantization": "w8a16"}, 0.05),
        ({"quantization": "w8a8"}, 0.1),
        slow({"quantization": "w4a16"}, 0.5),
        slow({"mm_encoder_quantization": "int8"}, 0.1),
    ],
    ids=str,
)
def test_fewer_bits_stay_close(folder, reference, alone, options, bound):
    llm = load(folder, **options)
    output = generate(llm, PROMPTS[1], every_logprob())
    assert abs(all_logprobs(output) - reference.logprobs(SOUNDS[1], output)).mean() < bound
    assert answer(generate(llm, PROMPTS[1], WATCHED)) != answer(alone[1])


def test_the_cache_has_8_bits_unless_a_dtype_is_named(folder, reference, alone):
    for cache in "int8", "auto":
        llm = load(folder, dtype="bfloat16", kv_cache_dtype=cache)
        output = generate(llm, PROMPTS[1], every_logprob())
        assert abs(all_logprobs(output) - reference.logprobs(SOUNDS[1], output)).mean() < 0.05
        is_default = answer(generate(llm, PROMPTS[1], WATCHED)) == answer(alone[1])
        assert is_default == (cache == "int8")


def test_an_adapter_changes_the_encoder_and_both_attentions(folder, tmp_path):
    merged, tensors = Reference(folder), {}
    for name, shape in hub_shapes(folder).items():
        if name.endswith(("q_proj.weight", "v_proj.weight")):
            a, b = normal(3, shape[1], scale=0.2), normal(shape[0], 3, seed=1, scale=0.2)
            scope = f"base_model.model.{name.removesuffix('weight')}"
            tensors |= {f"{scope}lora_A.weight": a, f"{scope}lora_B.weight": b}
            merged.model.get_parameter(name).data += torch.tensor(b @ a)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 3}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    llm = load(folder, dtype="float32", enable_lora=True)
    generate(llm, PROMPTS[1])  # The base model's keys are cached now.
    assert_matches(llm, merged, lora_request=LoRARequest("tuned", 1, tmp_path))


@pytest.mark.parametrize("options", [{}, {"max_num_batched_tokens": 3, "num_threads": 3}], ids=str)
def test_a_batch_has_the_same_bits_and_so_has_the_prefix_cache(folder, alone, options):
    llm = load(folder, **options)
    assert_same(llm.generate(PROMPTS, WATCHED), alone)
    # The two long prompts have the same tokens, but no block of one may serve the other.
    again = [generate(llm, prompt, WATCHED) for prompt in PROMPTS[::-1]][::-1]
    assert_same(again, alone)


@pytest.mark.parametrize("caches", [True, False])
def test_preemption_changes_no_bit(folder, alone, caches):
    llm = load(folder, enable_prefix_caching=caches)
    scheduler = force_preemption(llm, 30)
    assert_same(llm.generate(PROMPTS, WATCHED), alone)
    assert scheduler.preemptions
    assert settled(llm).scheduler.pool.free == scheduler.pool.blocks


@pytest.mark.parametrize("method", ["self_draft", "suffix"])
def test_drafts_change_no_bit(folder, alone, method, cheap_models):
    llm, counts = counting(load(folder, speculative_config={"method": method}))
    for _ in range(2):
        assert_same(llm.generate(PROMPTS, WATCHED), alone)
    assert counts.accepted


def test_a_draft_model_that_would_hear_nothing_is_refused(folder):
    with pytest.raises(ModelError, match="cannot have an encoder: try the method self_draft"):
        load(folder, speculative_config={"model": folder})


def test_a_window_is_encoded_and_stored_once_for_all_that_ask_about_it(folder, alone, passes):
    llm = load(folder)
    params = [SamplingParams(n=3, max_tokens=3), WATCHED, WATCHED]
    outputs = llm.generate([PROMPTS[1], with_audio(SOUNDS[1]), PROMPTS[1]], params)
    retried = generate(llm, PROMPTS[1], WATCHED)
    assert_same([outputs[2], retried], [alone[1]] * 2)
    assert retried.num_cached_tokens >= 16
    assert passes == {"encoded": 1, "stored": 1}


def test_memory_does_not_grow_with_the_windows(exact):
    generate(exact, PROMPTS[1], WATCHED)
    touched = settled(exact).scheduler.pool.untouched
    for seed in range(10):
        generate(exact, with_audio(babble(1, 10 + seed)), greedy(20))
    assert settled(exact).scheduler.pool.untouched == touched


def test_the_smallest_cache_holds_one_window(folder, alone):
    block_bytes = 5 * 4096
    with pytest.raises(ModelError, match="not enough memory"):
        load(folder, kv_cache_memory_bytes=CROSS_BLOCKS * block_bytes)
    llm = load(folder, kv_cache_memory_bytes=2 * CROSS_BLOCKS * block_bytes)
    assert_same(llm.generate(PROMPTS, WATCHED), alone)


def test_keys_that_a_failed_request_was_to_store_are_stored_by_another(folder, alone, monkeypatch):
    engine, run = new_engine(folder), Runner.run

    def failing(runner, chunks):
        if any(chunk.scored_ids for chunk in chunks):
            raise RuntimeError
        return run(runner, chunks)

    monkeypatch.setattr(Runner, "run", failing)
    add(engine, "bad", PROMPTS[0], greedy(logprob_token_ids=[1]))
    add(engine, "good", PROMPTS[0], WATCHED)
    with pytest.raises(StepError) as failure:
        drain(engine)
    assert failure.value.request_ids == ["bad"]
    engine.abort("bad")
    assert_same(drain(engine)[-1:], alone[:1])


@pytest.mark.parametrize("has_times", [False, True])
@pytest.mark.parametrize("sound", range(len(SOUNDS)))
def test_answers_keep_to_the_format_as_in_transformers(exact, reference, sound, has_times):
    header = HEADER.removesuffix("<|notimestamps|>" * has_times)
    output = generate(exact, with_audio(SOUNDS[sound], header), greedy(24, ignore_eos=False))
    config = reference.model.generation_config
    times = range(config.no_timestamps_token_id, reference.model.config.vocab_size)
    theirs = reference.model.generate(
        reference.features(SOUNDS[sound]),
        language="en",
        task="transcribe",
        return_timestamps=has_times,
        max_new_tokens=24,
        force_unique_generate_call=True,
        suppress_tokens=config.suppress_tokens + [*times] * (not has_times),
    )
    assert output.prompt_token_ids + output.outputs[0].token_ids == theirs[0].tolist()


def test_the_model_writes_its_own_header(exact, reference):
    ids = generate(exact, with_audio(SOUNDS[0], "")).outputs[0].token_ids
    config = reference.model.generation_config
    assert ids[0] == reference.model.detect_language(reference.features(SOUNDS[0]))
    assert ids[1] in config.task_to_id.values()
    assert 0 <= ids[2] - config.no_timestamps_token_id <= 1 + config.max_initial_timestamp_index


def test_an_opening_steers_the_header_and_other_edits_add_to_the_format(exact):
    header = exact.get_tokenizer().encode("<|ja|><|translate|><|notimestamps|>", False)
    opening, bias = [[id_] for id_ in header], {0: 100, 1: 50}  # Both are suppressed at first.
    output = generate(exact, with_audio(SOUNDS[0], ""), greedy(5, opening=opening, logit_bias=bias))
    *opened, first, second = output.outputs[0].token_ids
    assert (opened, second) == (header, 1)
    assert first not in bias


def test_vllm_s_generation_config_leaves_the_model_free(folder):
    output = generate(load(folder, generation_config="vllm"), PROMPTS[0], every_logprob(12))
    assert output.outputs[0].token_ids == all_logprobs(output)[-12:].argmax(1).tolist()


def test_vllm_s_forms_of_prompt_agree(folder):
    limits = {"image": 0, "video": 0, "audio": 1}
    llm = LLM(model=folder, max_model_len=100, max_num_seqs=16, limit_mm_per_prompt=limits)
    implicit = with_audio(SOUNDS[0], "<|startoftranscript|>")
    explicit = {"encoder_prompt": with_audio(SOUNDS[0], ""), "decoder_prompt": implicit["prompt"]}
    first, second = llm.generate([implicit, explicit], greedy(logprobs=1))
    assert len(first.prompt_token_ids) == 1
    assert answer(first) == answer(second)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        (
            with_audio(babble(SECONDS + 0.01)),
            {},
            "longer than the 2 seconds .* `foveal transcribe`",
        ),
        (HEADER, {}, "audio"),
        (PROMPTS[0], {"opening": [[1], []]}, "opening has a token with no id"),
        (PROMPTS[0], {"opening": [[9999]]}, "opening has id 9999"),
    ],
)
def test_bad_requests_are_refused(exact, prompt, params, message):
    with pytest.raises(InputError, match=message):
        generate(exact, prompt, greedy(**params))


def test_only_an_encoder_decoder_has_cross_attention(llm):
    with pytest.raises(InputError, match="cross_attention needs an encoder-decoder"):
        generate(llm, "a", greedy(cross_attention=True))


def test_verify_compares_each_stage(folder, tmp_path, capsys):
    (path := tmp_path / "note.wav").write_bytes(encoded(SOUNDS[0]))
    assert cli.main(["verify", str(folder), "A cat.", "--audio", str(path)]) == 0
    stages = [line[:18].strip() for line in capsys.readouterr().out.splitlines() if "agree" in line]
    assert stages == ["token ids", "features", "audio embeddings", "logprobs"]
