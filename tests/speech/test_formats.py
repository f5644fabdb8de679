import io
import json

import av
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.speech.formats import FORMATS
from foveal.speech.segments import columns, lines_of, segments_of
from foveal.speech.transcript import Passage, Word, text_of, words_of


def passage(text, start=0, pace=0.3):
    words = [
        Word(f" {word}", [n], [-0.1], start + n * pace, start + (n + 1) * pace)
        for n, word in enumerate(text.split())
    ]
    return Passage(start, start + 30, "en", words)


def written(name, *passages, is_finished=True):
    form = FORMATS[name]()
    return form.opening() + "".join(map(form.passage, passages)) + form.ending(is_finished)


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        (
            [" It", "'s", ' "', "un", "like", "ly", '."', " 3", ".", "5"],
            ["It's", '"unlikely."', "3.5"],
        ),
        ([" Quoi", " ?", " «", " Oui", " »"], ["Quoi ?", "« Oui »"]),
        (["今天", b"\xe4\xb8", b"\x8b", "雨", "。", "OK"], ["今天", "下", "雨。", "OK"]),
        ([" 안녕", "하세요", " 네"], ["안녕하세요", "네"]),
    ],
)
def test_tokens_join_into_words(pieces, words):
    data = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
    found = words_of((n, each, 0.0) for n, each in enumerate(data))
    assert [word.text.strip() for word in found] == words
    assert [token for word in found for token in word.tokens] == [*range(len(pieces))]


@settings(max_examples=40)
@given(st.lists(st.text("ab日,.", min_size=1, max_size=14), max_size=60), st.floats(0.05, 1))
def test_segments_keep_every_word_within_a_subtitles_limits(texts, pace):
    words = passage(" ".join(texts), pace=pace).words
    segments = [*segments_of(words)]
    assert [word for segment in segments for line in lines_of(segment) for word in line] == words
    assert all(columns(line) <= 42 for segment in segments for line in lines_of(segment))
    assert all(segment[-1].end - segment[0].start <= 7 for segment in segments)


def test_segments_end_at_sentences_pauses_and_clauses():
    words = passage(
        "Dr. J. Watson came. He stayed When all the guests had left the old house by the sea, "
        "he locked each door and put out the lamps in the hall."
    ).words
    words[5].end -= 1
    assert [*map(text_of, segments_of(words))] == [
        "Dr. J. Watson came.",
        "He stayed",
        "When all the guests had left the old house by the sea,",
        "he locked each door and put out the lamps in the hall.",
    ]


def test_each_format_holds_the_same_words():
    passages = passage("Yes. A <b> & c"), passage("goes on.", 3599.9), passage("Next.", 3700)
    assert written("txt", *passages) == "Yes. A <b> & c goes on.\n\nNext.\n"
    assert written("srt", *passages[:2]) == (
        "1\n00:00:00,000 --> 00:00:00,300\nYes.\n\n2\n00:00:00,300 --> 00:00:01,500\nA <b> & c\n\n"
        "3\n00:59:59,900 --> 01:00:00,900\ngoes on.\n\n"
    )
    assert "\nA &lt;b&gt; &amp; c\n" in written("vtt", *passages)
    segments = json.loads(written("json", *passages))["segments"]
    assert [(s["id"], s["text"]) for s in segments[2:]] == [(2, " goes on."), (3, " Next.")]
    assert segments[0]["words"] == [{"word": "Yes.", "start": 0, "end": 0.3, "probability": 0.9048}]


@pytest.mark.parametrize(("name", "kind"), [("srt", "srt"), ("vtt", "webvtt")])
def test_ffmpeg_reads_unfinished_subtitles(name, kind):
    text = written(name, passage("One. Two."), passage("Three.", 3661.5), is_finished=False)
    with av.open(io.BytesIO(text.encode())) as file:
        cues = [(float(p.pts * p.time_base), bytes(p)) for p in file.demux() if p.size]
        assert file.format.name == kind
    assert cues == [(0, b"One."), (0.3, b"Two."), (3661.5, b"Three.")]


def test_scripts_without_spaces_get_none_between_passages():
    assert written("txt", passage("今天"), passage("下雨")) == "今天下雨\n"
    assert written("txt") == ""
