"""Recordings as people save them, and their log-mel features."""

import io
import tracemalloc
import wave

import numpy as np
import pytest

from foveal import InputError
from foveal.media.audio import all_samples, load_audio
from foveal.media.spectrogram import whisper_features
from support import media_files
from support.helpers import picture, saved
from support.sound import babble, encoded

CLEAN = babble(3)
FRAMES = [picture(32, 32)] * 50  # Five seconds.
# These formats say how much of the start is the codec's delay, and are checked against a cut.
EXACT = [
    *[("wav", codec) for codec in ("pcm_u8", "pcm_s16le", "pcm_s24le", "pcm_f64le", "pcm_mulaw")],
    *[(container, None) for container in ("flac", "aiff", "mp3", "ogg", "webm", "ipod", "mp4")],
    *[("w64", "pcm_s32le"), ("au", "pcm_s16be"), ("wv", "wavpack"), ("matroska", "flac")],
]


def heard(source):
    return all_samples(load_audio(source))


def distance(samples, expected=CLEAN):
    return np.linalg.norm(samples[: len(expected)] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("container", "codec"), EXACT)
def test_a_file_gives_its_sound_unless_it_is_cut_off(container, codec):
    file = encoded([babble(3, rate=48_000)] * 2, container, 48_000, codec)
    audio = load_audio(file)
    samples = all_samples(audio)
    assert samples.dtype == np.float32 and distance(samples) < 0.1
    assert [audio.seconds, len(samples) / 16_000] == pytest.approx([3, 3], abs=0.04)
    with pytest.raises(InputError, match="cut off"):
        load_audio(file[: len(file) * 2 // 3])


@pytest.mark.parametrize("rate", [8000, 11_025, 16_000, 44_100, 192_000])
def test_any_rate_gives_the_same_sound_and_nothing_folds_down(rate):
    samples = babble(3, rate=rate)
    if rate > 40_000:
        samples += (
            0.3
            * np.sin(2 * np.pi * 15_000 / rate * np.arange(len(samples)))
            * np.hanning(len(samples))
        )
    for source in encoded(samples, rate=rate), (samples, rate):
        assert len(heard(source)) == len(CLEAN) and distance(heard(source)) < 0.002


@pytest.mark.parametrize(
    "gains", [(1, 1), (1, 0), (0, 1), (1, -1), (0, 0, 1, 0, 0, 0), (0, 1, 0, 0, 0, 0, 0, -1)]
)
def test_speech_on_one_channel_or_in_opposite_phase_is_the_mono_original(gains):
    channels = np.outer(gains, CLEAN).astype(np.float32)
    for source in encoded(channels, codec="pcm_f32le"), (channels, 16_000), (channels.T, 16_000):
        np.testing.assert_array_equal(heard(source), CLEAN)


def test_a_speaker_on_each_channel_is_heard_however_quiet():
    other = babble(3, seed=1)
    assert distance(heard((np.stack([CLEAN, other]), 16_000)), (CLEAN + other) / 2) < 1e-6
    assert distance(heard((np.stack([CLEAN, other / 100]), 16_000)) - CLEAN, other / 100) < 1e-4


def test_a_jingle_in_phase_does_not_hide_speech_that_is_not():
    jingle = 3 * babble(3, seed=1)
    channels = np.hstack([[jingle, jingle], [CLEAN, -CLEAN]])
    np.testing.assert_array_equal(heard((channels, 16_000)), channels[0])


@pytest.mark.parametrize(
    ("dtype", "zero", "top"), [("u1", 128, 128), ("i2", 0, 2**15), (">i4", 0, 2**31)]
)
def test_integers_are_scaled(dtype, zero, top):
    assert distance(heard(np.rint(CLEAN * top + zero).astype(dtype))) < 0.05


@pytest.mark.parametrize("container", ["mp3", "mp4"])
def test_cover_art_changes_nothing(container):
    with_cover = encoded(CLEAN, container, frames=FRAMES[:1], is_cover=True)
    np.testing.assert_array_equal(heard(with_cover), heard(encoded(CLEAN, container)))


def test_a_soundtrack_keeps_the_video_s_clock():
    samples = heard(encoded(CLEAN, "mov", codec="pcm_f32le", frames=FRAMES, delay=1.5))
    np.testing.assert_array_equal(samples, np.pad(CLEAN, (24_000, 0)))


def test_joined_files_are_heard_whole_though_their_formats_differ():
    first = encoded(CLEAN, "mp3")
    second = encoded([babble(3, rate=22_050)] * 2, "mp3", 22_050)
    samples = heard(first + second)
    assert len(samples) / 16_000 == pytest.approx(6, abs=0.3)
    assert samples[50_000:].std() == pytest.approx(CLEAN.std(), rel=0.1)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_that_was_written_to_a_pipe_is_whole(size):
    file = bytearray(encoded(CLEAN))
    for at in 4, file.index(b"data") + 4:
        file[at : at + 4] = size.to_bytes(4, "little")
    assert distance(heard(file)) < 0.001


def test_a_browser_s_recording_states_no_duration_and_has_one():
    file = encoded(babble(3, rate=48_000), "webm", 48_000, live="1")
    assert load_audio(file).seconds == pytest.approx(3, abs=0.04)


@pytest.mark.parametrize("start", [1, 16_000, 40_001, 99_999])
def test_reading_from_the_middle_gives_the_same_bits(start):
    audio = load_audio(encoded(babble(3, rate=44_100), "mp4", 44_100))
    np.testing.assert_array_equal(np.hstack([[], *audio.blocks(start)]), all_samples(audio)[start:])


def test_a_long_file_takes_the_memory_of_a_few_seconds(tmp_path):
    with wave.open(str(path := tmp_path / "long.wav"), "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframes(bytes(8000 * 600))
    heard(encoded(CLEAN))
    tracemalloc.start()
    try:
        count = sum(map(len, load_audio(path).blocks()))
        assert count == 16_000 * 600 and tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("container", ["wav", "flac", "mp3", "adts", "mp4"])
def test_a_long_file_is_refused_before_it_is_decoded(container, monkeypatch):
    file = encoded(CLEAN, container)
    monkeypatch.setenv("FOVEAL_MAX_AUDIO_SECONDS", "2")
    with pytest.raises(
        InputError, match="lasts at least 3 seconds, but FOVEAL_MAX_AUDIO_SECONDS is 2"
    ):
        load_audio(file)
    monkeypatch.setenv("FOVEAL_MAX_AUDIO_SECONDS", "3")
    assert len(heard(file)) >= len(CLEAN)


def damaged():
    file = bytearray(encoded(babble(9), "mp4"))
    start, end = len(file) // 4, len(file) // 2
    file[start:end] = b"\xff" * (end - start)
    return file


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "it is empty"),
        (lambda: b"<html>Not found</html>", "it is not an audio file"),
        (lambda: b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.wav\n", "not an audio file"),
        (lambda: saved(FRAMES[0]), "it is not an audio file"),
        (lambda: media_files.video(FRAMES[:2]), "it has no sound"),
        (lambda: empty_wav(), "it has no sound"),
        (lambda: "missing.wav", "No such file"),
        (damaged, "its sound is damaged, at [23] seconds"),
        (lambda: encoded(CLEAN * 2**15, codec="pcm_f32le"), "from about -1 to 1"),
        (lambda: np.array([0, np.nan]), "must be finite"),
        (lambda: np.zeros(0), "it has no sound"),
        (lambda: np.arange(9), "integers of 8, 16 or 32 bits"),
        (lambda: (CLEAN, 16), "sampling rate"),
        (lambda: (np.zeros((99, 99)), 16_000), "99 channels"),
        (lambda: (np.zeros((2, 2, 2)), 16_000), "1 or 2 axes"),
        (lambda: {"array": CLEAN}, "expected samples"),
    ],
)
def test_what_cannot_be_heard_is_refused_with_its_cause(make, cause):
    with pytest.raises(InputError, match=cause):
        heard(make())


def empty_wav():
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
    return data.getvalue()


@pytest.mark.parametrize(
    ("bins", "length"), [(80, 1), (80, 47_001), (128, 479_900), (128, 480_000)]
)
def test_whisper_s_features_are_transformers(bins, length):
    from transformers import WhisperFeatureExtractor

    hiss = np.random.default_rng(0).normal(0, 0.001, length).astype(np.float32)
    samples = babble(31)[4000 : 4000 + length] + hiss
    [expected] = WhisperFeatureExtractor(bins)(samples, sampling_rate=16_000).input_features
    np.testing.assert_allclose(whisper_features(samples, bins, 480_000), expected.T, 0, 1e-4)
