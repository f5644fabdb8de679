"""Videos: their sources, the choice of frames, and each family against its reference."""

import base64
import io
import sys

import av
import numpy as np
import pytest
import torch

from foveal import LLM, InputError
from foveal.media.videos import FrameSampling, load_video
from foveal.models.minicpmv.processor import packed_frames, single_frames
from support.engines import client_of, shrink
from support.families.reference import Inputs
from support.helpers import (
    all_logprobs,
    answer,
    chat,
    every_logprob,
    generate,
    greedy,
    picture,
    saved,
    user,
)
from support.media_files import encoded_video

VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
FRAMES = [picture(170, 90, seed) for seed in range(7)]
SMALL = {"min_pixels": 3136, "max_pixels": 20_000}


def with_video(video, text=VIDEO + "x", **options):
    return {"prompt": text, "multi_modal_data": {"video": video}, "mm_processor_kwargs": options}


def numbered(count):
    """Frames whose colour is their number."""
    return [picture(32, 32).point(lambda _, number=number: number) for number in range(count)]


@pytest.fixture
def qwen(family):
    return LLM(family("qwen2.5-vl").folder, allowed_local_media_path="/")


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("fps", [2.0, 3.0, 0.07])
def test_qwen_matches_transformers_with_a_video_between_images(family, backend, fps):
    folder, reference = family("qwen2.5-vl")
    first, last = picture(60, 120), picture(90, 60)
    llm = LLM(folder, dtype="float32", backend=backend, max_logprobs=-1, max_num_batched_tokens=50)
    messages = user(first, {"type": "video", "video": FRAMES}, "The cat", last)
    output = chat(llm, messages, every_logprob(), mm_processor_kwargs={"fps": fps})

    # The image processor makes the patches. It puts each frame in both slots of time.
    images = reference.processor.image_processor
    stills = images([*FRAMES, FRAMES[-1]], return_tensors="pt")
    pairs = stills.pixel_values.reshape(4, 2, -1, 3, 2, 14 * 14)[:, :, :, :, 0].permute(
        0, 2, 3, 1, 4
    )
    grid = [4, *stills.image_grid_thw[0, 1:].tolist()]
    # The processor would miss its video, so token 0 keeps the place.
    text = output.prompt.replace("<|video_pad|>", "<|endoftext|>" * (np.prod(grid) // 4))
    tensors = dict(reference.processor(text=text, images=[first, last], return_tensors="pt"))
    ids = tensors.pop("input_ids")
    del tensors["attention_mask"]
    tensors["mm_token_type_ids"][ids == 0] = 2
    ids[ids == 0] = reference.config.video_token_id
    tensors |= {
        "pixel_values_videos": pairs.flatten(0, 1).flatten(1),
        "video_grid_thw": torch.tensor([grid]),
        "second_per_grid_ts": torch.tensor([2 / fps]),
    }
    assert output.prompt_token_ids == ids[0].tolist()
    expected = reference.logprobs(Inputs(ids[0].tolist(), [], tensors), output.outputs[0].token_ids)
    np.testing.assert_allclose(all_logprobs(output), expected, 0, 1e-4)


def test_a_video_s_positions_survive_the_cache_and_preemption_and_follow_its_rate(family):
    prompts = [with_video(FRAMES, VIDEO + " the cat" * 20, fps=fps) for fps in (0.1, 5)]
    params, folder = greedy(60, logprobs=3), family("qwen2.5-vl").folder
    alone = [generate(LLM(folder), prompt, params) for prompt in prompts]
    assert answer(alone[0]) != answer(alone[1])
    llm = LLM(folder, max_num_batched_tokens=19, speculative_config={"method": "none"})
    blocks = 2 * (len(alone[0].prompt_token_ids) // 16 + 2)
    scheduler = shrink(llm, blocks)
    for order in (1, -1):
        outputs = llm.generate(prompts[::order], params, use_tqdm=False)
        assert [*map(answer, outputs)] == [*map(answer, alone[::order])]
    assert scheduler.preemptions > 0
    assert outputs[0].num_cached_tokens > 72  # The whole video.


@pytest.mark.parametrize(
    ("name", "options", "groups"),
    [
        ("minicpmv-2.6", {}, [([0], None), ([1], None), ([2], None)]),
        ("minicpmv-4.0", {"video_max_slice_nums": 2}, [([0], None), ([1], None), ([2], None)]),
        ("minicpmv-4.5", {"fps": 2}, [([0], [0]), ([1], [5]), ([2], [10])]),
        (
            "minicpmv-4.5",
            {"fps": 2, "force_packing": 2, "video_max_slice_nums": 2},
            [([0, 1], [0, 5]), ([2], [10])],
        ),
    ],
)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_minicpm_matches_its_reference_with_a_video_before_an_image(
    family, name, options, groups, backend
):
    folder, reference = family(name)
    frames, image = [picture(640, 480, seed) for seed in range(3)], picture(100, 50)
    llm = LLM(folder, dtype="float32", backend=backend, max_logprobs=-1)
    output = chat(
        llm,
        user({"type": "video", "video": frames}, image, "x"),
        every_logprob(),
        mm_processor_kwargs=options,
    )
    part = {
        "groups": [([frames[i] for i in picks], times) for picks, times in groups],
        "sliced": "video_max_slice_nums" in options,
    }
    inputs = reference.prepare(user(part, image, "x"))
    assert output.prompt_token_ids == inputs.ids
    expected = reference.logprobs(inputs, output.outputs[0].token_ids)
    np.testing.assert_allclose(all_logprobs(output), expected, 0, 1e-4)


def test_every_source_gives_the_same_answer(qwen, tmp_path, served_folder):
    frames, data = FRAMES[:6], encoded_video(FRAMES[:6], rate=4)
    (path := tmp_path / "misnamed.mp4").write_bytes(data)
    array, options = np.stack(frames), SMALL | {"fps": 4}
    expected = chat(qwen, user({"type": "video", "video": frames}), mm_processor_kwargs=options)
    metadata = {
        "fps": 12,
        "total_num_frames": 18,
        "frames_indices": range(0, 18, 3),
        "do_sample_frames": False,
    }
    # The last is what qwen-vl-utils gives.
    floats = torch.from_numpy(array).permute(0, 3, 1, 2).float()
    for video in [
        data,
        path,
        str(path),
        [path],
        array,
        array[None],
        list(array),
        [[*map(saved, frames)]],
        [floats],
    ]:
        assert answer(generate(qwen, with_video(video, expected.prompt, **options))) == answer(
            expected
        )
    for video, own in [
        ((array, metadata), {}),
        ([floats], {"fps": [4.0], "do_sample_frames": False}),
    ]:
        assert answer(generate(qwen, with_video(video, expected.prompt, **SMALL, **own))) == answer(
            expected
        )

    stills = [base64.b64encode(saved(frame)).decode() for frame in frames]
    urls = [
        path.as_uri(),
        f"{served_folder}/{path.name}",
        f"data:video/mp4;base64,{base64.b64encode(data).decode()}",
        f"data:video/jpeg;base64,{','.join(stills)}",
    ]
    parts = [{"type": "video_url", "video_url": {"url": url}} for url in urls]
    for part in [
        *parts,
        {"type": "video", "video": [f"data:image/png;base64,{s}" for s in stills]},
    ]:
        assert answer(chat(qwen, user(part), mm_processor_kwargs=options)) == answer(expected)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4"), ("mpegts", "mpeg2video")],
)
def test_common_files_give_their_frames_in_order(container, codec):
    frames = numbered(250)[::10]
    video = load_video(encoded_video(frames, "30000/1001", container, codec, "yuv420p"))
    assert (video.count, video.size) == (25, (32, 32))
    assert video.rate == pytest.approx(29.97, rel=0.01)
    assert [np.mean(frame) for frame in video.frames([0, 9, 9, 24])] == pytest.approx(
        [0, 90, 90, 240], abs=4
    )


def test_a_phone_s_upright_video_is_turned_upright():
    file = io.BytesIO()
    with av.open(file, "w", "mov") as out:
        stream = out.add_stream("png", 10, width=170, height=90, pix_fmt="rgb24")
        stream.set_display_rotation(-90)
        for frame in [av.VideoFrame.from_image(FRAMES[0]), None]:
            out.mux(stream.encode(frame))
    [frame] = load_video(file.getvalue()).frames([0])
    np.testing.assert_array_equal(frame, np.rot90(FRAMES[0], -1))


def test_expanded_token_ids_bind_images_and_videos_in_their_order(qwen):
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    media = {"multi_modal_data": {"image": [picture(), picture(90, 60)], "video": FRAMES}}
    expected = generate(qwen, {"prompt": image + VIDEO + image} | media)
    for ids in (expected.prompt_token_ids, qwen.get_tokenizer().encode(expected.prompt)):
        assert answer(generate(qwen, {"prompt_token_ids": ids} | media)) == answer(expected)


@pytest.mark.parametrize(
    ("count", "options", "chosen", "times"),
    [
        (35, {}, [0, 7, 14, 20, 27, 34], [0, 2, 4]),
        (5, {}, [0, 1, 3, 4], [0, 0]),
        (1, {}, [0, 0], [0]),
        (40, {"fps": 1}, [0, 13, 26, 39], [0, 4]),
        (40, {"num_frames": 3}, [0, 20, 39, 39], [0, 5]),
        (3, {"do_sample_frames": False}, [0, 1, 2, 2], [0, 0]),
    ],
)
def test_qwen_samples_a_file_as_its_authors_do(qwen, count, options, chosen, times):
    [span] = (
        client_of(qwen)
        .prompts.from_prompt(with_video(encoded_video(numbered(count)), **options))
        .media
    )
    assert [frame[0, 0, 0] for view in span.item.views for frame in view.pixels] == chosen
    assert span.item.views[0].pixels.shape == (2, 336, 336, 3)  # At least 128 tokens.
    assert span.item.positions[::144, 0].tolist() == times


@pytest.mark.parametrize(("frames", "tokens"), [(32, 720), (768, 276)])
def test_qwen_s_frames_shrink_as_a_video_grows(qwen, frames, tokens):
    processor = client_of(qwen).prompts.media.processor
    item = processor.dummy_video(processor.options({}), (1920, 1080), frames)
    assert len(item.positions) == tokens * frames // 2


class Clip:
    presampled, times = False, None

    def __init__(self, seconds, rate=30):
        self.count, self.rate = seconds * rate, rate


@pytest.mark.parametrize(
    ("seconds", "fps", "frames", "packing"),
    [
        (10, 3, 30, 1),
        (60, 3, 180, 1),
        (61, 3, 183, 2),
        (100, 5, 500, 3),
        (1000, 5, 540, 3),
        (2, 60, 60, 1),
    ],
)
def test_minicpm_4_5_packs_more_as_a_video_grows(seconds, fps, frames, packing):
    chosen = packed_frames(Clip(seconds), FrameSampling.read({}, fps), None)
    assert (len(chosen.indices), len(chosen.times), chosen.packing) == (frames, frames, packing)
    assert chosen.indices[0] == int(30 * seconds / frames / 2)


def test_minicpm_4_5_s_times_are_truncated_as_its_authors_do():
    times = packed_frames(Clip(10, rate=10), FrameSampling.read({}, 10), None).times
    assert [step for step, time in enumerate(times) if time != step] == [43, 81, 86, 91]


def test_earlier_minicpm_takes_a_frame_a_second_up_to_64():
    sampling = FrameSampling.read({}, 1)
    assert single_frames(Clip(3), sampling).indices == [0, 30, 60]
    assert single_frames(Clip(128), sampling).indices == list(range(30, 128 * 30, 60))


@pytest.mark.parametrize("name", ["qwen2", "llava-1.5", "pixtral-mistral", "minicpmv-2.5"])
def test_a_model_without_video_says_so(family, name):
    llm = LLM(family(name).folder)
    with pytest.raises(InputError, match="takes no videos"):
        generate(llm, with_video(FRAMES))
    with pytest.raises(InputError, match="takes no videos"):
        chat(llm, user({"type": "video_url", "video_url": {"url": "data:,"}}))


def test_a_bad_video_is_refused_and_the_engine_goes_on(qwen, family, tmp_path):
    with av.open(str(path := tmp_path / "a.mp4"), "w", options={"movflags": "faststart"}) as out:
        stream = out.add_stream("mpeg4", 10, width=170, height=90)
        for frame in [*map(av.VideoFrame.from_image, FRAMES), None]:
            out.mux(stream.encode(frame))
    playlist = f"ffconcat version 1.0\nfile {path.name}\n".encode()
    (tmp_path / "list.mp4").write_bytes(playlist)
    for prompt, cause in [
        (with_video(b"text"), "video 0: it is not a video"),
        (with_video(b""), "it is not a video"),
        (with_video(saved(FRAMES[0])), "it is not a video"),
        (with_video(tmp_path / "list.mp4"), "it is not a video"),
        (with_video(path.read_bytes()[:20_000]), r"cut off after \d of 7 frames"),
        (with_video(tmp_path / "missing.mp4"), "No such file"),
        (with_video([[]]), "no frames"),
        (with_video([FRAMES[0], 5]), "video 0: frame 1: expected a PIL image"),
        (with_video(np.zeros((9, 9, 3))), "must be 4-D"),
        (with_video({"video_embeds": np.zeros((4, 96))}), "not for a video"),
        (with_video((FRAMES, {"speed": 2})), "does not support 'speed'"),
        (with_video((FRAMES, {"fps": 2, "frames_indices": [0]})), "7 frames, but 1 frames_indices"),
        (with_video(FRAMES, fps=0), "fps must be above 0"),
        (with_video(FRAMES, fps=1e-9), "seconds apart"),
        (with_video(FRAMES, fps=[1, 2]), "one for each video"),
        (with_video(FRAMES, fps=1, num_frames=2), "num_frames goes with neither"),
        (with_video(FRAMES, "x"), r"0 <\|video_pad\|> placeholder\(s\) for 1 video"),
    ]:
        with pytest.raises(InputError, match=cause):
            generate(qwen, prompt)
    for part, cause in [
        ({"video": [str(path)]}, "is not an http"),
        ({"video": FRAMES, "fps": 1}, "does not support 'fps'"),
    ]:
        with pytest.raises(InputError, match=cause):
            chat(qwen, user({"type": "video"} | part))
    assert generate(qwen, with_video(path, **SMALL)).finished
    with pytest.raises(InputError, match=r"1 video\(s\), but limit_mm_per_prompt allows 0"):
        generate(
            LLM(family("qwen2.5-vl").folder, limit_mm_per_prompt={"video": 0}), with_video(FRAMES)
        )


def test_only_a_file_needs_the_media_extra(qwen, monkeypatch):
    data = encoded_video(FRAMES)
    monkeypatch.setitem(sys.modules, "av", None)
    assert generate(qwen, with_video(FRAMES)).finished
    with pytest.raises(InputError, match="the extra `media`"):
        generate(qwen, with_video(data))
