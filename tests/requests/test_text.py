"""From tokens to streamed text: characters across tokens, and stop strings."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from foveal import SamplingParams
from foveal.prompts.tokenizer import load_tokenizer
from foveal.requests.choice import Choice
from foveal.requests.detokenizer import Detokenizer
from foveal.scheduler.sequence import Sequence

texts = st.text("ab cé東🙂\n", max_size=30)


@pytest.fixture(scope="module")
def byte_level(text_folder):
    return load_tokenizer(text_folder)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Llama 2's kind: a marker for spaces, byte fallback, and special tokens that normalize."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    backend, normalizers, decoders = (
        tokenizers.Tokenizer(model),
        tokenizers.normalizers,
        tokenizers.decoders,
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.add_tokens(
        [tokenizers.AddedToken(t, special=True, normalized=True) for t in pieces[:2]]
    )
    folder = tmp_path_factory.mktemp("sentencepiece")
    backend.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@given(prompt=texts.filter(bool), answer=texts)
def test_pieces_are_whole_characters_and_add_up_to_the_text(tokenizer, prompt, answer):
    prompt_ids, ids = tokenizer.encode(prompt), tokenizer.encode(answer)
    detokenizer = Detokenizer(tokenizer, prompt_ids)
    streamed = "".join(map(detokenizer.push, ids))
    assert prompt + streamed == tokenizer.decode(prompt_ids + ids)
    assert detokenizer.flush() == ""


@given(st.lists(st.integers(0, 396), max_size=40))
def test_any_ids_stream_as_they_decode(byte_level, ids):
    detokenizer = Detokenizer(byte_level, [])
    streamed = "".join(map(detokenizer.push, ids)) + detokenizer.flush()
    assert streamed == byte_level.decode(ids, skip_special_tokens=True)


def test_a_skipped_token_does_not_swallow_the_next_space(sentencepiece):
    detokenizer = Detokenizer(sentencepiece, sentencepiece.encode("b"))
    assert [detokenizer.push(id_) for id_ in [1, *sentencepiece.encode("a")]] == ["", " a"]


@pytest.mark.parametrize(("spaces", "text"), [(True, "a <x> <x>"), (False, "a <x><x>")])
def test_spaces_between_special_tokens(tmp_path, spaces, text):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}))  # Joins with spaces.
    backend.add_special_tokens(["<x>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    detokenizer = Detokenizer(load_tokenizer(tmp_path), [], False, spaces)
    assert "".join(map(detokenizer.push, [0, 1, 1])) == text


def test_a_guarded_token_stays_text_even_if_it_is_matched_after_normalizing(sentencepiece):
    assert 1 in sentencepiece.encode("a </s>")
    ids = sentencepiece.encode(sentencepiece.guard().protect("a </s>"))
    assert 1 not in ids
    assert sentencepiece.decode(ids, skip_special_tokens=True) == "a </s>"


def stream(tokenizer, text, **fields):
    ids = tokenizer.encode(text)
    choice = Choice(0, Sequence([60]), SamplingParams(**fields), tokenizer, (), len(ids))
    pieces = []
    while not choice.finish_reason:
        choice.append(ids.pop(0), None)
        pieces.append(choice.output(delta=True).text)
    return pieces, choice.output(delta=False)


@given(
    texts.filter(bool), st.lists(st.text("ab é", min_size=1, max_size=3), max_size=3), st.booleans()
)
def test_text_ends_at_the_first_stop_string_and_none_leaks(byte_level, text, stops, include):
    pieces, output = stream(byte_level, text, stop=stops, include_stop_str_in_output=include)
    found = [(text.index(s) + len(s), text.index(s), s) for s in stops if s in text]
    end, start, reason = min(found, default=(len(text), len(text), None))
    assert "".join(pieces) == output.text == text[: end if include else start]
    assert (output.finish_reason, output.stop_reason) == ("stop" if found else "length", reason)


def test_only_what_may_begin_a_stop_string_is_held_back(byte_level):
    assert stream(byte_level, "xzxq", stop="xq")[0] == ["", "xz", "", ""]


def test_stop_strings_wait_for_min_tokens(byte_level):
    assert stream(byte_level, "xzxzxz", stop="z", min_tokens=2)[1].text == "xzx"
