"""`foveal transcribe`, on the real whisper-tiny."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from foveal.cli import main
from foveal.speech.formats import UNFINISHED
from support.helpers import picture
from support.sound import encoded
from support.voices import melody, spoken, voice, words_in, words_of

pytestmark = pytest.mark.real

MODEL = "openai/whisper-tiny"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    monkeypatch.chdir(tmp_path)


def command(*flags, output="out"):
    return ["transcribe", MODEL, "in", "-o", output, "--num-threads", "1", *flags]


def texts_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def test_a_folder_as_people_have_it(tmp_path, capsys):
    train, whole = voice("train"), encoded(voice("letter"))
    files = {
        "memo.m4a": encoded(voice("letter"), "ipod"),
        "one side.flac": encoded([0 * train, train], "flac"),
        "song.mp3": encoded(train, "mp3", frames=[picture()], is_cover=True),
        "film.mp4": encoded(voice("garden"), "mp4", frames=[picture()] * 2),
        "silence.wav": encoded(np.zeros(80_000)),
        "tune.wav": encoded(melody(5)),
        "cut.wav": whole[: len(whole) // 2],
        "empty.mp3": b"",
        "notes.md": b"These are no recording.",
    }
    for name, data in files.items():
        (tmp_path / "in" / name).write_bytes(data)
    picture().save(tmp_path / "in" / "cover.jpg")
    assert main(command()) == 0
    texts, report = texts_in(tmp_path / "out"), capsys.readouterr().err
    assert texts.pop("cut.txt").startswith("[Not transcribed: it is cut off after")
    assert texts.pop("empty.txt").startswith("[Not transcribed: ")
    assert "cut.wav" in report and "empty.mp3" in report
    assert {name: words_in(text) for name, text in texts.items()} == {
        "memo.txt": words_of("letter"),
        "one side.txt": words_of("train"),
        "song.txt": words_of("train"),
        "film.txt": words_of("garden"),
        "silence.txt": [],
        "tune.txt": [],
    }

    (tmp_path / "in" / "cut.wav").write_bytes(whole)
    assert main(command()) == 0
    assert words_in((tmp_path / "out" / "cut.txt").read_text()) == words_of("letter")


def test_every_format_has_the_same_words_at_their_times(tmp_path):
    parts = 3, "train", 52, "garden", 0.5, "letter"  # The second is spoken across a minute's end.
    samples, spans = spoken(*parts)
    (tmp_path / "in" / "talk.wav").write_bytes(encoded(samples))
    for name in "txt", "json", "srt", "vtt":
        assert main(command("--format", name)) == 0
    texts = texts_in(tmp_path / "out")
    segments = json.loads(texts["talk.json"])["segments"]
    assert words_in(texts["talk.txt"]) == words_of(*parts)
    assert " ".join(w["word"] for each in segments for w in each["words"]).split() == (
        texts["talk.txt"].split()
    )
    assert np.abs(np.subtract([(s["start"], s["end"]) for s in segments], spans)).max() < 0.5
    for name in "talk.srt", "talk.vtt":
        cues = [cue.partition(" --> ")[2].partition("\n")[2] for cue in texts[name].split("\n\n")]
        assert " ".join(cues).split() == texts["talk.txt"].split()


def test_a_job_does_not_mix_two_tasks_or_two_recordings(tmp_path, capsys):
    (tmp_path / "in" / "a.wav").write_bytes(encoded(voice("train")))
    assert main(command()) == 0
    before = texts_in(tmp_path / "out")
    assert main(command("--language", "de")) == 1
    assert "language" in capsys.readouterr().err
    (tmp_path / "in" / "a.wav").write_bytes(encoded(voice("letter")))
    assert main(command()) == 1
    assert "--redo-changed" in capsys.readouterr().err
    assert texts_in(tmp_path / "out") == before
    assert main(command("--redo-changed")) == 0
    assert words_in(texts_in(tmp_path / "out")["a.txt"]) == words_of("letter")


def test_a_model_that_does_not_transcribe_is_refused(text_folder, tmp_path, capsys):
    (tmp_path / "in" / "a.wav").write_bytes(encoded(voice("train")))
    assert main(["transcribe", str(text_folder), "in", "-o", "out"]) == 1
    assert "does not transcribe" in capsys.readouterr().err


@pytest.mark.slow
def test_after_kill_9_it_goes_on_to_the_same_result(tmp_path):
    parts = ("train", 20, "garden", 25, "letter", 40) * 9
    (tmp_path / "in" / "day.wav").write_bytes(encoded(spoken(*parts)[0]))
    result, journal = tmp_path / "out" / "day.txt", tmp_path / "out" / ".foveal" / "minutes.jsonl"
    # It stops itself at its fourth row, so the kill always comes in the middle of the job.
    program = (
        "import signal, sys\n"
        "from foveal import cli\n"
        "from foveal.batch.results import Results\n"
        "note, left = Results.note, iter(range(3, -1, -1))\n"
        "Results.note = lambda *a: note(*a) if next(left) else signal.raise_signal(9)\n"
        "cli.main(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", program, *command()]).returncode == -signal.SIGKILL
    assert UNFINISHED in result.read_text()
    kept = journal.read_text().splitlines()[:3]
    os.truncate(journal, journal.stat().st_size - 20)

    assert main(command()) == 0
    rows = journal.read_text().splitlines()
    assert rows[:3] == kept and len(rows) == len({json.loads(row)["id"] for row in rows}) == 15
    assert main(command(output="unbroken")) == 0
    assert texts_in(tmp_path / "out") == texts_in(tmp_path / "unbroken")
    # No word is lost or repeated. The tiny model mishears a few, as it does in transformers.
    pairs = zip(words_in(result.read_text()), words_of(*parts), strict=True)
    assert np.mean([heard == said for heard, said in pairs]) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-asr", "gemma4-audio"])
def test_chat_models_that_hear_give_text_and_refuse_subtitles(family, name, tmp_path, capsys):
    (tmp_path / "in" / "a.wav").write_bytes(encoded(voice("train")))
    words = ["transcribe", str(family(name).folder), "in", "-o", "out", "--num-threads", "1"]
    assert main([*words, "--format", "srt"]) == 1
    assert "gives no times" in capsys.readouterr().err
    assert main([*words, "--language", "de", "--prompt", "Foveal", "--temperature", "1"]) == 0
    text = texts_in(tmp_path / "out")["a.txt"]  # Random weights may have no greedy text.
    assert text.strip() and "Not transcribed" not in text
