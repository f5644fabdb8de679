"""The prompts and images of `foveal bench`."""

import io
import json
from itertools import islice

import pytest
from PIL import Image

from foveal import InputError
from foveal.bench.datasets import Custom, RandomMultimodal, RandomText
from foveal.media.urls import read_url
from foveal.prompts.modalities import MODALITIES
from foveal.prompts.tokenizer import load_tokenizer
from support.helpers import picture
from support.random_checkpoint import save_tokenizer, sentencepiece_tokenizer


@pytest.fixture
def tokenizer(text_folder):
    return load_tokenizer(text_folder)


@pytest.fixture
def take(tokenizer):
    def take(dataset, count, chat=True, seed=0):
        return list(islice(dataset.samples(tokenizer, chat, seed), count))

    return take


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("kind", ["byte-level", "llama", "gemma"])
def test_a_random_prompt_has_its_length_and_no_special_token(tokenizer, tmp_path, kind, chat):
    if kind != "byte-level":
        pieces = sentencepiece_tokenizer(["<s>", "</s>"], marks_start=kind == "llama")
        save_tokenizer(tmp_path, pieces, adds_bos=True, bos_token="<s>")
        tokenizer = load_tokenizer(tmp_path)
    samples = list(islice(RandomText(50, random_prefix_len=20).samples(tokenizer, chat, 0), 30))
    # A server adds BOS to a completion's prompt.
    assert {len(tokenizer.encode(sample.prompt, not chat)) for sample in samples} == {70}
    ids = [tokenizer.encode(sample.prompt, False) for sample in samples]
    assert not any(tokenizer.is_added(id_) for prompt in ids for id_ in prompt)
    assert len({tuple(prompt[:20]) for prompt in ids}) == 1
    assert len({tuple(prompt) for prompt in ids}) == 30


def test_lengths_cover_their_range_and_follow_the_seed(take, tokenizer):
    dataset = RandomText(10, 100, random_range_ratio=0.07)
    samples = take(dataset, 200)
    assert {len(tokenizer.encode(sample.prompt)) for sample in samples} == {9, 10, 11}
    assert {sample.output_tokens for sample in samples} == set(range(93, 108))
    assert take(dataset, 5) == samples[:5] != take(dataset, 5, seed=1)


def test_random_media_follow_their_buckets_and_limits(take):
    buckets = {(8, 16, 1): 1, "(24, 8, 3)": 3, (32, 32, 1): 0}
    dataset = RandomMultimodal(4, 4, 0, 0, 3, 0.5, {"image": 3}, buckets)
    samples = take(dataset, 40)
    assert {len(sample.media) for sample in samples} == {1, 2, 3, 4}
    assert max(sum(item.modality == "video" for item in s.media) for s in samples) == 1
    media = [item for sample in samples for item in sample.media]
    assert len(set(media)) == len(media)
    for modality, url in media:
        files = MODALITIES["video"].fetched(url, "") if modality == "video" else [read_url(url, "")]
        sizes = [Image.open(io.BytesIO(file), formats=["JPEG"]).size for file in files]
        assert sizes == {"image": [(16, 8)], "video": [(8, 24)] * 3}[modality]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_save_it(take, tmp_path, encoding):
    picture().save(tmp_path / "a.png")
    lines = [
        {"prompt": "é\u2028x", "output_tokens": 5.0, "id": 1},
        {"prompt": "b", "image_files": ["a.png", "data:image/png;base64,AAAA"]},
    ]
    text = "\r\n \r\n".join(json.dumps(line, ensure_ascii=False) for line in lines) + "\r\n\r\n"
    (tmp_path / "d.jsonl").write_bytes(text.encode(encoding))
    first, second, third = take(Custom(tmp_path / "d.jsonl", disable_shuffle=True), 3)
    assert (first.prompt, first.output_tokens, second.output_tokens) == ("é\u2028x", 5, 256)
    assert third == first
    assert read_url(second.media[0].url, "") == (tmp_path / "a.png").read_bytes()
    assert second.media[1].url == lines[1]["image_files"][1]


def test_a_file_s_order_lengths_and_template(take, tmp_path):
    path = tmp_path / "d.jsonl"
    path.write_text("".join(f'{{"prompt": "{n}", "output_tokens": 5}}\n' for n in range(10)))
    samples = take(Custom(path, custom_output_len=9), 10)
    prompts = [sample.prompt for sample in samples]
    assert prompts != sorted(prompts) == list("0123456789")
    assert {sample.output_tokens for sample in samples} == {9}
    [templated] = take(Custom(path), 1, chat=False)
    assert templated.prompt == f"<|im_start|>user\n{prompts[0]}<|im_end|>\n<|im_start|>assistant\n"
    assert take(Custom(path, skip_chat_template=True), 1, chat=False)[0].prompt == prompts[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a",}', "it is not JSON: .* column 1[56]"),
        (b'{"text": "a"}', 'it must be an object with a "prompt"'),
        (b'["a"]', "it must be an object"),
        (b'{"prompt": 3}', "prompt must be a string"),
        (b'{"prompt": "\xe9"}', "it is not UTF-8"),
        (b'{"prompt": "\\ud800"}', "the text has a lone surrogate"),
        (b'{"prompt": "a", "output_tokens": 0}', "output_tokens must be at least 1"),
        (b'{"prompt": "a", "image": "gone.png"}', "the image 'gone.png' cannot be read"),
        (b'{"prompt": "a", "image": "d.jsonl"}', "the image 'd.jsonl' cannot be read"),
        (b'{"prompt": "a", "images": [1]}', "each of images must be a string"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (tmp_path / "d.jsonl").write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(InputError, match=f"d.jsonl, line 3: {cause}"):
        Custom(tmp_path / "d.jsonl")
