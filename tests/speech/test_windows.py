import numpy as np
import pytest

from foveal.errors import InputError
from foveal.media.audio import SAMPLE_RATE
from foveal.speech.voice import FRAME, FRAME_SECONDS
from foveal.speech.windows import Cutter, Window
from support.voices import melody, spoken, voice


def windows_of(samples, seconds=30, block=SAMPLE_RATE, **options):
    blocks = np.split(samples, range(block, len(samples), block))
    return [*Cutter(blocks, seconds, **options).before()]


@pytest.fixture(scope="module")
def talk():
    return spoken(
        2, "train", 0.4, "garden", 6, "letter", 0.3, "train", 0.6, "garden", 0.3, "letter"
    )


def test_no_sound_of_speech_is_lost_or_heard_twice_and_cuts_are_between_sentences(talk):
    samples, spans = talk
    windows = windows_of(samples, 14)
    assert len(windows) == 2
    assert all(14 / 4 - 0.1 < window.seconds <= 14 for window in windows)
    numbers = np.concatenate([window.numbers for window in windows])
    assert (np.diff(numbers) > 0).all()
    frames = np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME)
    assert np.array_equal(np.concatenate([window.samples for window in windows]), frames[numbers])
    assert np.abs(np.delete(frames, numbers, 0)).max() < 0.01
    assert len(numbers) * FRAME_SECONDS < len(samples) / SAMPLE_RATE - 5
    assert not any(start + 0.1 < windows[0].end < end - 0.2 for start, end in spans)


def test_the_windows_do_not_depend_on_how_the_sound_arrives_or_is_asked_for(talk):
    expected = [window.numbers.tolist() for window in windows_of(talk[0], 8)]
    assert [window.numbers.tolist() for window in windows_of(talk[0], 8, 777)] == expected
    cutter = Cutter([talk[0]], 8)
    found = [(second, window) for second in range(40) for window in cutter.before(second + 1)]
    assert [window.numbers.tolist() for _, window in found] == expected
    assert all(second == int(window.start) for second, window in found)


@pytest.mark.parametrize(
    "samples",
    [np.zeros(80_000), np.random.default_rng(0).normal(0, 0.2, 160_000), melody(10), np.ones(3)],
    ids=["silence", "noise", "music", "click"],
)
def test_what_is_not_speech_makes_no_window_unless_all_is_asked_for(samples):
    samples = samples.astype(np.float32)
    assert not windows_of(samples)
    heard = sum(window.samples.size for window in windows_of(samples, 4, keeps_all=True))
    assert 0 <= heard - len(samples) < FRAME


def test_quiet_speech_and_speech_over_music_are_found():
    for samples in voice("train") / 100, voice("train") + melody(3)[: len(voice("train"))] / 3:
        [window] = windows_of(samples)
        assert window.seconds > 2.3


def test_a_long_pause_ends_a_window_without_reading_on():
    samples, _ = spoken("train", 60)

    def blocks():
        yield samples
        raise InputError("it is damaged")

    cutter = Cutter(blocks(), 30)
    assert len([*cutter.before(10)]) == 1
    for limit in 60, 120:  # What follows the damage does not pass for silence.
        with pytest.raises(InputError, match="damaged"):
            [*cutter.before(limit)]


def test_a_word_is_placed_on_the_recordings_clock_and_on_its_side_of_a_pause():
    numbers = np.r_[100:120, 1000:1020]
    voiced = np.r_[[0] * 2, [20] * 10, [0] * 16, [20] * 12].astype(np.float32)
    window = Window(numbers, np.zeros((40, FRAME), np.float32), voiced, np.ones(40))

    def placed(start, end):
        times = window.placed(start * FRAME_SECONDS, end * FRAME_SECONDS)
        return pytest.approx([time / FRAME_SECONDS for time in times])

    assert placed(4.5, 8.5) == [104.5, 108.5]
    assert placed(0, 15) == [102, 112]
    assert placed(11, 35) == [1008, 1015]
    assert placed(40, 40) == [1020, 1020]
