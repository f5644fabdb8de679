"""The audio routes, through OpenAI's client, on the real whisper-tiny."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from support.servers import running_server, wait_until
from support.sound import encoded
from support.voices import melody, spoken, voice, words_in, words_of

pytestmark = pytest.mark.real

MODEL = "openai/whisper-tiny"
PARTS = 1.5, "train", 40, "garden", 0.5, "letter"  # The long pause makes two windows of them.
SAMPLES, SPANS = spoken(*PARTS)
TALK, NOTE = encoded(SAMPLES), encoded(voice("train"))


@pytest.fixture(scope="module")
def server():
    with running_server(MODEL, "--num-threads", 1) as up:
        yield up


@pytest.fixture
def ask(server):
    def create(data=TALK, **fields):
        return server.client.audio.transcriptions.create(file=("a", data), model=MODEL, **fields)

    return create


def test_every_format_and_a_stream_have_the_same_text(ask):
    reply = ask()
    assert words_in(reply.text) == words_of(*PARTS)
    assert reply.usage.seconds == np.ceil(len(SAMPLES) / 16_000)
    assert ask(response_format="text") == reply.text + "\n"
    *deltas, done = ask(stream=True)
    assert [event.type for event in deltas] == ["transcript.text.delta"] * 2
    assert done.type == "transcript.text.done"
    assert "".join(event.delta for event in deltas) == done.text == reply.text
    for name, start in ("srt", "1\n00:00:01,"), ("vtt", "WEBVTT\n\n00:00:01."):
        cues = ask(response_format=name)
        assert cues.startswith(start)
        lines = [
            line for cue in cues.split(" --> ")[1:] for line in cue.split("\n\n")[0].split("\n")[1:]
        ]
        assert " ".join(lines) == reply.text


def test_word_times(ask):
    reply = ask(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    type(reply).model_validate(reply.to_dict())  # The client itself checks no types.
    assert " ".join(word.word for word in reply.words) == reply.text == ask().text
    assert (reply.language, reply.duration) == ("en", pytest.approx(len(SAMPLES) / 16_000, 1e-3))
    assert np.abs(np.subtract([(s.start, s.end) for s in reply.segments], SPANS)).max() < 0.5
    times = [time for word in reply.words for time in (word.start, word.end)]
    assert times == sorted(times)
    assert ask(response_format="verbose_json").words is None


def test_logprobs_spell_the_text(ask):
    reply = ask(NOTE, include=["logprobs"])
    assert "".join(each.token for each in reply.logprobs).strip() == reply.text
    assert all(-5 < each.logprob <= 0 for each in reply.logprobs)


def test_the_language_is_detected_and_can_be_translated(server, ask):
    french = encoded(voice("bonjour"))
    reply = ask(french, response_format="verbose_json")
    assert reply.language == "fr" and "suis" in reply.text
    assert ask(french, response_format="verbose_json", language="de-AT").language == "de"
    english = server.client.audio.translations.create(file=("a", french), model=MODEL).text
    assert "see you" in english


def test_a_prompt_steers_the_spelling_and_stays_text(ask):
    assert "THE STATION" in ask(NOTE, prompt="THE EVENING TRAIN LEFT THE STATION EARLY.").text
    reply = ask(NOTE, prompt="<|startoftranscript|><|fr|><|0.00|>", response_format="verbose_json")
    assert reply.language == "en" and "morning train" in reply.text


def test_sound_without_speech_gives_no_text(ask):
    for samples in np.zeros(48_000), melody(5):
        assert ask(encoded(samples)).text == ""
        assert [event.text for event in ask(encoded(samples), stream=True)] == [""]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data": b"This is no recording."}, "the file"),
        ({"data": b""}, "the file"),
        ({"data": NOTE[:40_000], "stream": True}, "cut off"),
        ({"language": "klingon"}, "language"),
        ({"temperature": 9}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "verbose_json"),
        ({"response_format": "srt", "stream": True}, "json or text"),
        ({"chunking_strategy": {"type": "server_vad"}}, "not supported"),
        ({"extra_body": {"use_beam_search": True}}, "not supported"),
        ({"extra_body": {"top_p": 7}}, "top_p"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_requests_name_their_cause(ask, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(**{"data": NOTE} | fields)


def test_a_body_must_be_a_form(server):
    status, _, reply = server.request("/v1/audio/transcriptions", {"file": "a.wav"})
    assert status == 415 and "multipart/form-data" in reply["error"]["message"]


def test_requests_at_once_get_their_own_answers(ask):
    names = ["train", "garden", "letter"]
    with ThreadPoolExecutor() as threads:
        replies = threads.map(ask, [encoded(voice(name)) for name in names])
        assert [words_in(reply.text) for reply in replies] == [*map(words_of, names)]


@pytest.mark.slow
def test_a_client_that_leaves_stops_its_work(server, ask):
    before = server.metric("request_success_total")
    with ask(encoded(spoken(*("train", "garden", "letter") * 90)[0]), stream=True) as stream:
        next(stream)
    states = "num_requests_running", "num_requests_waiting"
    wait_until(lambda: not any(map(server.metric, states)))
    assert words_in(ask(NOTE).text) == words_of("train")
    assert server.metric("request_success_total") - before < 10  # The recording has 28 windows.
