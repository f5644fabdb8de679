"""The chat models that hear, against transformers."""

import base64
import functools
import json

import numpy as np
import pytest
import torch

from foveal import LLM, InputError, ModelError
from foveal.cli import main
from foveal.prompts.chat import ChatOptions
from support.checkpoints import copy_with
from support.engines import client_of
from support.helpers import (
    all_logprobs,
    answer,
    chat,
    every_logprob,
    generate,
    greedy,
    picture,
    slow,
    user,
)
from support.sound import babble, encoded

GEMMA, QWEN, UNIFIED = "gemma4-audio", "qwen3-asr", slow("gemma4-unified-audio")
# Noise fills the bins that a tone leaves empty, in which float32's rounding would be all there is.
HISS = np.random.default_rng(0).normal(0, 0.01, 70 * 16_000).astype(np.float32)
SPEECH = babble(70) + HISS
FLOAT32 = {"dtype": "float32"}
FRAMES = [picture(64, 48, seed) for seed in range(3)]


def audio(samples):
    return {"type": "audio", "audio": samples}


def conversation(name, *recordings):
    parts = map(audio, recordings or (SPEECH[:141_234], SPEECH[-5000:]))
    if name.startswith("gemma"):
        return user("The cat", FRAMES[0], " sat on", *parts)
    return [{"role": "system", "content": "The cat"}, *user(*parts)]


def errors(saved, messages, theirs=None, **options):
    """How far each logprob is from the float32 reference's: ours, and its own in bfloat16."""
    llm = LLM(saved.folder, max_logprobs=-1, max_num_batched_tokens=50, **options)
    output, inputs = (
        chat(llm, messages, every_logprob()),
        saved.reference.prepare(theirs or messages),
    )
    assert output.prompt_token_ids == inputs.ids
    logprobs = functools.partial(saved.reference.logprobs, inputs, output.outputs[0].token_ids)
    exact = logprobs()
    return np.abs(all_logprobs(output) - exact), lambda: np.abs(logprobs(torch.bfloat16) - exact)


@pytest.fixture(scope="module")
def llm(family):
    return functools.cache(lambda name: LLM(family(name).folder, max_model_len=4096))


@pytest.mark.parametrize("backend", ["native", slow("torch")])
@pytest.mark.parametrize("name", [GEMMA, QWEN, slow("qwen3-asr-hf"), UNIFIED])
def test_float32_matches_the_reference(family, name, backend):
    # transformers pads a short recording to the length of a longer one, which changes its end.
    messages = conversation(name) if name == GEMMA else conversation(name, SPEECH[:141_234])
    assert errors(family(name), messages, dtype="float32", backend=backend)[0].max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", [GEMMA, QWEN, UNIFIED])
def test_another_recording_fails_that_comparison(family, name):
    ours, theirs = (conversation(name, SPEECH[at : at + 20_000]) for at in (0, 160))
    assert errors(family(name), ours, theirs, dtype="float32")[0][-1].max() > 100 * 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", [GEMMA, QWEN, UNIFIED])
def test_bfloat16_is_no_further_off_than_the_reference_s_own(family, name):
    ours, theirs = errors(family(name), conversation(name, SPEECH[:200_000]))
    assert ours.mean() <= theirs().mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "length"), [(GEMMA, 161), (GEMMA, 480_000), (QWEN, 300), (QWEN, 32_000)]
)
def test_the_shortest_recording_and_a_round_one_match_too(family, name, length):
    messages = conversation(name, SPEECH[5000 : 5000 + length])
    assert errors(family(name), messages, **FLOAT32)[0].max() < 1e-4


@pytest.mark.parametrize("name", [GEMMA, QWEN, UNIFIED])
def test_any_length_gets_the_reference_s_tokens_and_is_foreseen(family, llm, name):
    prompts = client_of(llm(name)).prompts
    processor = prompts.media.processor
    for length in [161, 320, 321, 800, 801, 7999, 15_999, 16_000, 16_160, 17_281, 128_159]:
        messages = user(audio(SPEECH[:length]))
        prompt = prompts.from_chat(messages, ChatOptions())
        assert prompt.token_ids == family(name).reference.prepare(messages).ids, length
        assert processor.dummy_audio(None, length).text == prompt.media[0].item.text


def test_gemma_hears_a_long_recording_as_equal_clips_and_loses_none_of_it(llm):
    whole = chat(llm(GEMMA), user(audio(SPEECH[:500_001])))
    halves = chat(llm(GEMMA), user(audio(SPEECH[:250_000]), audio(SPEECH[250_000:500_001])))
    assert (whole.prompt_token_ids, answer(whole)) == (halves.prompt_token_ids, answer(halves))
    [report] = whole.media
    assert (report.modality, report.views, report.seconds) == ("audio", 2, 500_001 / 16_000)


@pytest.mark.parametrize("name", [GEMMA, QWEN])
def test_every_way_in_gives_one_answer(llm, name, tmp_path, served_folder):
    model, samples = llm(name), SPEECH[:20_000]
    (path := tmp_path / "note").write_bytes(file := encoded(samples, codec="pcm_f32le"))
    text = base64.b64encode(file).decode()
    expected = chat(model, user(audio(samples) | {"uuid": "a"}))
    for part in [
        {"type": "input_audio", "input_audio": {"data": text, "format": "mp3"}},
        {"type": "input_audio", "input_audio": {"data": f"data:audio/wav;base64,{text}"}},
        {"type": "input_audio", "input_audio": None, "uuid": "a"},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{text}"}},
        {"audio_url": f"{served_folder}/note"},
        audio((np.stack([samples, -samples], axis=1), 16_000)),
    ]:
        assert answer(chat(model, user(part))) == answer(expected)
    assert answer(chat(model, [{"role": "user", "images": [text]}])) == answer(expected)
    tensor = torch.from_numpy(samples)
    for data in [samples, (samples, 16_000), [(samples, 16e3)], samples.tolist(), tensor, path]:
        prompt = {"prompt": expected.prompt, "multi_modal_data": {"audio": data}}
        assert answer(generate(model, prompt)) == answer(expected)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "input_audio", "input_audio": {"data": "a!"}}, "base64 is invalid"),
        ({"type": "input_audio", "input_audio": {"data": 5}}, "audio 0: expected samples"),
        ({"type": "input_audio", "input_audio": {}}, "audio 0: it is missing"),
        ({"type": "audio_url", "audio_url": "/etc/passwd"}, "not an http, https, data or file URL"),
        ({"type": "audio_url", "audio_url": "file:///etc/passwd"}, "allowed_local_media_path"),
        (audio(encoded(np.zeros(400_000), rate=1000)), "take 51.. tokens.*`foveal transcribe`"),
        ("Write it down", "no place for the user message that begins 'Write it down'"),
        (FRAMES[0], "takes no images, only audio"),
    ],
    ids=range(8),
)
def test_bad_input_is_refused(llm, part, cause):
    with pytest.raises(InputError, match=cause):
        chat(llm(QWEN), user(part, audio(SPEECH[:8000])))


def test_a_video_s_soundtrack_follows_its_frames(family, llm):
    file = encoded(SPEECH[:9000], "mov", frames=FRAMES)
    model, video = llm(GEMMA), {"type": "video", "video": file}
    muted = {"mm_processor_kwargs": {"use_audio_in_video": False}}
    together = chat(model, user(video, "What?"))
    apart = chat(model, user(video, audio(file), "What?"), **muted)
    assert (together.prompt_token_ids, answer(together)) == (apart.prompt_token_ids, answer(apart))
    [both], [seen, heard] = together.media, apart.media
    assert (both.omitted_audio, seen.omitted_audio, seen.seconds) == (False, True, None)
    assert (both.num_tokens, both.seconds) == (seen.num_tokens + heard.num_tokens, heard.seconds)
    expanded = {"prompt_token_ids": together.prompt_token_ids, "multi_modal_data": {"video": file}}
    assert answer(generate(model, expanded)) == answer(together)

    deaf = LLM(family(GEMMA).folder, max_model_len=512, limit_mm_per_prompt={"audio": 0})
    assert answer(chat(deaf, user(video))) == answer(chat(model, user(video), **muted))
    with pytest.raises(InputError, match="use_audio_in_video needs a model that takes audio"):
        chat(deaf, user(video), mm_processor_kwargs={"use_audio_in_video": True})


def test_gemma_can_go_without_audio_and_then_needs_none_of_its_tensors(family, llm, tmp_path):
    def strip(tensors):
        for name in [name for name in tensors if "audio" in name]:
            del tensors[name]

    whole, stripped = family(GEMMA).folder, copy_with(family(GEMMA).folder, tmp_path, strip)
    with pytest.raises(ModelError, match=r'audio_tower.* is missing.*{"audio_config": null}'):
        LLM(stripped)
    for folder in whole, stripped:
        model = LLM(folder, max_model_len=512, hf_overrides={"audio_config": None})
        assert answer(chat(model, user(FRAMES[0]))) == answer(chat(llm(GEMMA), user(FRAMES[0])))
        with pytest.raises(InputError, match="takes no audio, only images and videos"):
            chat(model, user(audio(SPEECH[:9000])))


@pytest.mark.slow
@pytest.mark.parametrize("name", [GEMMA, QWEN, UNIFIED])
def test_the_bits_do_not_depend_on_the_batch_or_the_chunks(family, llm, name):
    chats = [conversation(name, SPEECH[at : 3 * at]) for at in (3000, 20_000, 70_000)]
    small = LLM(family(name).folder, max_num_batched_tokens=17, enable_prefix_caching=False)
    together = small.chat(chats, greedy(logprobs=3), use_tqdm=False)
    assert [*map(answer, together)] == [answer(chat(llm(name), each)) for each in chats]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mode"), [(GEMMA, "weights"), (QWEN, "weights"), (GEMMA, "data")])
def test_two_ranks_match_the_reference(family, name, mode):
    messages = conversation(name, SPEECH[:141_234])
    options = {"tensor_parallel_size": 2, "mm_encoder_tp_mode": mode}
    assert errors(family(name), messages, **FLOAT32, **options)[0].max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", [GEMMA, QWEN])
def test_a_quantized_model_hears(family, name):
    def error(theirs):
        options = {"quantization": "w8a16", "mm_encoder_quantization": "int8"}
        return errors(family(name), ours, theirs, **options)[0][-10:].mean()

    ours, other = (conversation(name, SPEECH[at : at + 40_000]) for at in (0, 100_000))
    assert error(ours) < error(other) / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", [GEMMA, QWEN])
def test_a_saved_quantized_model_is_the_one_made_while_loading(family, name, tmp_path):
    folder = family(name).folder
    assert not main(["quantize", str(folder), str(tmp_path), "-q", "w4a16"])
    made, saved = LLM(folder, quantization="w4a16"), LLM(tmp_path)
    assert answer(chat(saved, conversation(name))) == answer(chat(made, conversation(name)))


@pytest.mark.slow
@pytest.mark.parametrize("name", [GEMMA, QWEN])
def test_verify_compares_each_stage(family, name, tmp_path, capsys):
    (path := tmp_path / "note.wav").write_bytes(encoded(SPEECH[:40_000]))
    folder, twin = family(name).folder, family(name).reference.folder
    assert not main(["verify", str(folder), f"--audio={path}", f"--reference={twin}"])
    stages = [line[:18].strip() for line in capsys.readouterr().out.splitlines() if "agree" in line]
    assert stages == ["token ids", "features", "audio embeddings", "logprobs"]


@pytest.mark.parametrize("name", [GEMMA, QWEN])
def test_the_recipe_asks_as_a_chat_would(llm, name):
    prompts = client_of(llm(name)).prompts
    raw = prompts.media.processor.speech.prompt(None, False, "Foveal")
    instruction = raw.partition("\n")[2].partition("<|audio|>")[0]
    messages = user(instruction, audio(SPEECH[:8000]))
    if name == QWEN:
        messages = [{"role": "system", "content": "Foveal"}, *user(audio(SPEECH[:8000]))]
    asked = prompts.from_prompt({"prompt": raw, "multi_modal_data": {"audio": SPEECH[:8000]}})
    assert asked.token_ids == prompts.from_chat(messages, ChatOptions()).token_ids
    assert "Foveal" in raw and "German" in prompts.media.processor.speech.prompt("de", False, "")


@pytest.mark.slow
def test_chat_and_batch_take_a_browser_s_recording(family, llm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "note.webm").write_bytes(file := encoded(babble(1, rate=48_000), "webm", 48_000))
    expected = chat(llm(GEMMA), user(audio(file), "What?"), greedy(ignore_eos=False))
    common = [str(family(GEMMA).folder), "--max-tokens=4", "--temperature=0"]
    assert not main(["chat", *common, "--file=note.webm", "What?"])
    assert capsys.readouterr().out.strip() == expected.outputs[0].text.strip()
    assert not main(["batch", *common, "note.webm", "--prompt=What?", "-o", "out.jsonl"])
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert row["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
