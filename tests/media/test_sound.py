"""Audio is no image or video, and a sender is told of a soundtrack that the model cannot hear."""

import csv
import json

import pytest

from foveal import LLM, InputError
from foveal.cli import main
from foveal.cli.media import read_part
from foveal.media.images import load_image
from foveal.media.videos import load_video
from support import media_files
from support.helpers import chat, picture, saved, user
from support.sound import CODECS, recording

FRAMES = [picture(64, 64, seed) for seed in range(4)]


@pytest.mark.parametrize("container", CODECS)
def test_audio_is_known_by_its_content(container, tmp_path):
    (path := tmp_path / "note").write_bytes(data := recording(container))
    assert read_part(str(path), True) == {"type": "audio", "audio": data}
    for read in [load_video] + [load_image] * (container not in ("webm", "mp4", "mov")):
        with pytest.raises(InputError, match="it is audio, which goes in a chat's `audio_url`"):
            read(data)


def test_a_song_s_cover_is_no_video():
    with pytest.raises(InputError, match="it is audio"):
        load_video(recording("mp4", FRAMES[:1], is_cover=True))


def test_the_sender_is_told_what_the_model_did_not_get(family, tmp_path, monkeypatch, capsys):
    folder = str(family("qwen2.5-vl").folder)
    files = {
        "loud.mov": recording("mov", FRAMES),
        "moving.gif": saved(FRAMES[0], "GIF", save_all=True, append_images=FRAMES[1:]),
        "silent.mov": media_files.video(FRAMES),
    }
    monkeypatch.chdir(tmp_path)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    loud, moving, silent = files.values()
    parts = {"video": loud}, media_files.file_part(moving), {"video": silent}
    reports = chat(LLM(folder, max_model_len=1024), user(*parts)).media
    assert [(r.omitted_audio, r.omitted_frames) for r in reports] == [(1, 0), (0, 3), (0, 0)]

    assert not main(["chat", folder, *(f"--file={name}" for name in files), "--max-tokens=1", "x"])
    first, second, _ = capsys.readouterr().err.splitlines()
    assert "'loud.mov' has a soundtrack, which only a model that takes audio hears" in first
    assert "only the first frame of 'moving.gif'" in second

    assert not main(["batch", folder, ".", "-o", "out.csv", "--max-tokens=1"])
    assert "1 of the new ones had a soundtrack" in capsys.readouterr().err
    rows = map(json.loads, (tmp_path / "out.csv.jsonl").read_text().splitlines())
    assert [row["id"] for row in rows if row.get("omitted_audio")] == ["loud.mov"]
    table = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    cells = [(row["omitted_audio"], row["omitted_frames"]) for row in table]
    assert cells == [("true", ""), ("", "3"), ("", "")]
