"""Images on their way in: sources, tiling, caches, limits and embeddings."""

import base64
import io

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from foveal import LLM, InputError
from foveal.media.images import load_image
from foveal.models.idefics3.processor import Idefics3Processor
from foveal.worker.tower import Tower
from support import checkpoints
from support.engines import client_of, engine_of
from support.helpers import answer, chat, generate, greedy, picture, saved, user, with_images
from support.insides import cached_embeddings

PROMPT = "The cat<image> sat."
IMAGE = picture()
WIDTH = checkpoints.TEXT_CONFIG["hidden_size"]


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.fixture(scope="module")
def processors(vision_folder):
    ours = client_of(LLM(vision_folder)).prompts.media.processor
    return ours, transformers.AutoProcessor.from_pretrained(vision_folder)


@given(
    st.integers(5, 200),
    st.integers(5, 200),
    st.sampled_from(
        [
            {},
            {"do_image_splitting": False},
            {"do_resize": False},
            {"size": {"longest_edge": 101}},
            {"size": {"width": 30, "height": 70}},
        ]
    ),
)
def test_pixels_and_layout_are_transformers(processors, width, height, overrides):
    ours, theirs = processors
    image, options = picture(width, height), ours.options(overrides)
    item = ours.process(image, options)
    expected = theirs(text="<image>", images=[image], **overrides)
    assert item.text == theirs.decode(expected.input_ids[0])
    pixels = np.reshape([view.patches(checkpoints.TILE) for view in item.views], -1)
    np.testing.assert_allclose(pixels, expected.pixel_values.ravel(), rtol=0, atol=1e-6)
    assert ours.dummy(options, image.size).text == item.text
    assert len(ours.dummy(options, None).views) >= len(item.views)


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000)])
def test_extreme_shapes_run(vlm, size):
    assert generate(vlm, with_images(PROMPT, picture(*size))).finished


def test_every_source_gives_the_same_pixels(tmp_path):
    pixels = np.array(IMAGE)
    IMAGE.save(tmp_path / "misnamed.jpg", "PNG")
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = saved(IMAGE.transpose(Image.Transpose.ROTATE_90), exif=exif)
    sources = [
        pixels,
        pixels / 255,
        pixels.astype(np.int64),
        torch.from_numpy(pixels).permute(2, 0, 1),
        saved(IMAGE, "WEBP", lossless=True),
        tmp_path / "misnamed.jpg",
        str(tmp_path / "misnamed.jpg"),
        sideways,
        Image.open(io.BytesIO(sideways)),
        IMAGE.convert("RGBA"),
    ]
    for source in sources:
        np.testing.assert_array_equal(load_image(source), pixels)


def test_transparency_goes_onto_white_and_deep_grey_is_scaled():
    assert load_image(Image.new("RGBA", (1, 1), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert load_image(saved(Image.new("P", (1, 1)), transparency=0)).getpixel((0, 0)) == (255,) * 3
    assert load_image(saved(Image.new("I;16", (1, 1), 257 * 100))).getpixel((0, 0)) == (100,) * 3
    for value in (100, 257 * 100):
        assert load_image(Image.new("I", (1, 1), value)).getpixel((0, 0)) == (100,) * 3


def test_every_kind_of_chat_part_gives_the_same_answer(vision_folder, tmp_path, served_folder):
    llm = LLM(vision_folder, allowed_local_media_path=tmp_path)
    IMAGE.save(tmp_path / "a b.png")
    encoded = base64.encodebytes(saved(IMAGE)).decode()
    parts = [
        url_part(f"data:image/png;base64,{encoded}"),
        url_part(f"data:image;base64,{encoded.rstrip().rstrip('=')}"),
        url_part(f"{served_folder}/a%20b.png"),
        {"image_url": (tmp_path / "a b.png").as_uri()},
        {"type": "input_image", "image_url": (tmp_path / "a b.png").as_uri()},
        {"type": "image", "image": IMAGE},
    ]
    for part in parts:
        assert answer(chat(llm, user(part, "x"))) == answer(chat(llm, user(IMAGE, "x")))
    with pytest.raises(InputError, match=r"could not be fetched.*404"):
        chat(llm, user(url_part(f"{served_folder}/missing.png")))


def test_a_message_reads_no_file_outside_the_allowed_folder(vision_folder, vlm, tmp_path):
    IMAGE.save(secret := tmp_path / "secret.png")
    (allowed := tmp_path / "allowed").mkdir()
    (allowed / "link.png").symlink_to(secret)
    confined = LLM(vision_folder, allowed_local_media_path=allowed)
    for llm, url, cause in [
        (vlm, secret.as_uri(), "need allowed_local_media_path"),
        (confined, str(secret), "is not an http"),
        (confined, f"{allowed.as_uri()}/../secret.png", "is outside"),
        (confined, (allowed / "link.png").as_uri(), "is outside"),
    ]:
        with pytest.raises(InputError, match=cause):
            chat(llm, user(url_part(url)))


def test_token_ids_take_images_whether_expanded_or_not(vlm):
    expected = generate(vlm, with_images(PROMPT * 2, IMAGE, picture(9, 40)))
    for ids in (vlm.get_tokenizer().encode(PROMPT * 2), expected.prompt_token_ids):
        prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": [IMAGE, picture(9, 40)]}}
        assert answer(generate(vlm, prompt)) == answer(expected)


def test_options_of_a_prompt_override_the_call_s_which_override_the_engine_s(vision_folder):
    def views(edge_of_call=None, edge_of_prompt=None):
        call, own = (
            edge and {"size": {"longest_edge": edge}} for edge in (edge_of_call, edge_of_prompt)
        )
        prompt = with_images(PROMPT, picture(30, 30), mm_processor_kwargs=own)
        ids = generate(llm, prompt, mm_processor_kwargs=call).prompt_token_ids
        return ids.count(llm.get_tokenizer().convert_tokens_to_ids("<image>")) / 9

    llm = LLM(vision_folder, mm_processor_kwargs={"size": {"longest_edge": 24}})
    assert (views(), views(48), views(48, 72)) == (1, 5, 10)


def test_a_repeated_image_is_processed_and_encoded_once(vlm, monkeypatch):
    processed = count_calls(monkeypatch, Idefics3Processor, "process")
    encoded = count_calls(monkeypatch, Tower, "begin")
    prompts = [with_images(f"{word}<image>", IMAGE.copy()) for word in ("cat", "dog")]
    for _ in range(2):
        vlm.generate(prompts, greedy(), use_tqdm=False)
    assert (len(processed), len(encoded)) == (1, 7)
    assert vlm.reset_prefix_cache()
    assert generate(vlm, prompts[0]).num_cached_tokens == 0
    assert (len(processed), len(encoded)) == (1, 14)
    vlm.reset_mm_cache()
    generate(vlm, prompts[0])
    assert (len(processed), len(encoded)) == (2, 14)


def test_cache_keys_cover_content_shape_and_options(vision_folder, vlm):
    square = {"do_image_splitting": False}
    variants = [
        (IMAGE, square),
        (picture(seed=1), square),
        (Image.frombytes("RGB", IMAGE.size[::-1], IMAGE.tobytes()), square),
        (IMAGE, square | {"size": {"longest_edge": 8}}),
    ]
    for image, options in variants:
        prompt = with_images(PROMPT + " on the mat" * 9, image, mm_processor_kwargs=options)
        assert answer(generate(vlm, prompt)) == answer(generate(LLM(vision_folder), prompt))


def test_both_caches_are_bounded(vision_folder, monkeypatch):
    monkeypatch.setattr("foveal.engine.startup.EMBEDDING_CACHE_BYTES", 0)
    llm = LLM(vision_folder, mm_processor_cache_gb=30_000 / 2**30)
    llm.generate([with_images(PROMPT, picture(seed=i)) for i in range(9)], greedy(), use_tqdm=False)
    assert 0 < client_of(llm).prompts.media.loader.cache.size <= 30_000
    # That is the costliest image's 90, and the share of small ones.
    assert 0 < cached_embeddings(engine_of(llm)) <= 120


def test_a_uuid_stands_for_a_cached_image(vlm):
    uuids = {"multi_modal_uuids": {"image": ["cat"]}}
    with pytest.raises(InputError, match="'cat' is not cached"):
        generate(vlm, with_images(PROMPT, None, **uuids))
    expected = answer(generate(vlm, with_images(PROMPT, IMAGE, **uuids)))
    assert answer(generate(vlm, with_images(PROMPT, None, **uuids))) == expected
    by_uuid = {"type": "image_url", "image_url": None, "uuid": "cat"}
    assert answer(chat(vlm, user(by_uuid))) == answer(chat(vlm, user(IMAGE)))


def test_embeddings_from_transformers_stand_for_their_images(vision_folder, processors):
    llm = LLM(vision_folder, dtype="float32", enable_mm_embeds=True)
    model = transformers.Idefics3Model.from_pretrained(vision_folder, dtype="float32")

    def embed(**options):
        pixels = processors[1](images=[IMAGE], return_tensors="pt", **options).pixel_values
        return model.get_image_features(pixels).pooler_output[0]

    def logprobs(output):
        return [entry.logprob for row in output.outputs[0].logprobs for entry in row.values()]

    whole, tiled, unsplit = embed(do_image_splitting=False), embed(), {"do_image_splitting": False}
    for data, options in [
        (whole[None], unsplit),
        ([whole.detach().numpy()], unsplit),
        ({"image_embeds": [tiled], "image_grid": torch.tensor([[2, 3]])}, {}),
    ]:
        expected = generate(llm, with_images(PROMPT, IMAGE, mm_processor_kwargs=options))
        actual = generate(llm, {"prompt": PROMPT, "multi_modal_data": {"image": data}})
        assert actual.prompt_token_ids == expected.prompt_token_ids
        assert logprobs(actual) == pytest.approx(logprobs(expected), abs=1e-4)

    np.save(file := io.BytesIO(), whole.detach().numpy())
    part = {"type": "image_embeds", "image_embeds": base64.b64encode(file.getvalue()).decode()}
    expected = chat(llm, user(IMAGE), mm_processor_kwargs=unsplit)
    assert logprobs(chat(llm, user(part))) == pytest.approx(logprobs(expected), abs=1e-4)


def test_embeddings_that_overflow_harm_no_other_request(vision_folder, vlm):
    llm = LLM(vision_folder, enable_mm_embeds=True, enable_prefix_caching=False)
    poison = with_images(PROMPT * 3, *[np.full((9, WIDTH), 3e38, np.float32)] * 3)
    expected = answer(generate(vlm, "The cat"))
    assert (
        answer(llm.generate([poison, "The cat"], greedy(logprobs=3), use_tqdm=False)[1]) == expected
    )
    assert answer(generate(llm, "The cat")) == expected


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (with_images("The cat", IMAGE), {}, r"0 <image> placeholder\(s\) for 1 image"),
        (with_images(PROMPT * 2, IMAGE), {}, r"2 <image> placeholder\(s\) for 1 image"),
        (PROMPT, {}, r"1 <image> placeholder\(s\) for 0 image"),
        ([60, 4], {}, r"1 <image> placeholder\(s\) for 0 image"),
        (with_images(PROMPT * 2, IMAGE, IMAGE), {"limit_mm_per_prompt": {"image": 1}}, "allows 1"),
        (with_images(PROMPT, IMAGE), {"limit_mm_per_prompt": {"image": {"count": 0}}}, "allows 0"),
        (with_images(PROMPT, IMAGE), {"max_model_len": 50}, "take 63 tokens.*max_model_len is 50"),
        (with_images(PROMPT * 2, IMAGE, b"text"), {}, "image 1: it is not an image"),
        (with_images(PROMPT, saved(IMAGE)[:200]), {}, "image 0: it cannot be read"),
        (with_images(PROMPT, "missing.png"), {}, "No such file"),
        (with_images(PROMPT, Image.new("RGB", (0, 5))), {}, "no pixels"),
        (with_images(PROMPT, np.full((5, 5, 3), 2.0)), {}, "from 0 to 1"),
        (with_images(PROMPT, np.zeros((5, 5, 5), np.uint8)), {}, "channels"),
        (with_images(PROMPT, 5), {}, "not int"),
        ({"prompt": PROMPT, "multi_modal_data": {"smell": []}}, {}, "does not support 'smell'"),
        ({"prompt": PROMPT, "multi_modal_data": {"audio": [0.0]}}, {}, "takes no audio"),
        (
            with_images(PROMPT, IMAGE, mm_processor_kwargs={"crop": 1}),
            {},
            "does not support 'crop'",
        ),
        (with_images(PROMPT, IMAGE, mm_processor_kwargs={"size": 9}), {}, "size must be a dict"),
        (with_images(PROMPT, np.zeros((9, WIDTH))), {}, "enable_mm_embeds"),
        (with_images(PROMPT, np.zeros((9, 5))), {"enable_mm_embeds": True}, f"tokens, {WIDTH}"),
        (with_images(PROMPT, np.zeros((8, WIDTH))), {"enable_mm_embeds": True}, "8 embeddings"),
        (with_images(PROMPT, np.full((9, WIDTH), np.nan)), {"enable_mm_embeds": True}, "NaN"),
    ],
)
def test_a_bad_image_is_refused_and_the_engine_goes_on(vision_folder, prompt, options, cause):
    llm = LLM(vision_folder, **options)
    with pytest.raises(InputError, match=cause):
        generate(llm, prompt)
    assert generate(llm, "The cat").finished


def test_identical_views_are_encoded_once(vision_folder, vlm, monkeypatch):
    page = Image.new("RGB", (72, 48), "white")
    page.putpixel((60, 40), (0, 0, 0))
    encoded = count_calls(monkeypatch, Tower, "begin")
    output = generate(vlm, with_images(PROMPT, page))
    assert len(encoded) == 3  # The blank tiles, the marked one, and the whole page.
    monkeypatch.setattr("foveal.media.views.View.digest", property(id))
    llm = LLM(vision_folder)
    encoded.clear()
    assert answer(generate(llm, with_images(PROMPT, page))) == answer(output)
    assert len(encoded) == 7
