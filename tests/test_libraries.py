"""One use of each library, without PyTorch. `.ci/lowest` runs this on their lowest versions."""

import importlib.resources
import json
import shutil

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest

from foveal import LLM, SamplingParams, run_batch
from foveal.media.images import load_image
from foveal.media.videos import load_video
from foveal.models.ocr_recipe import DOCTAGS, TRANSCRIPTION
from foveal.ocr.model import Answer
from foveal.ocr.pages import DocumentPage
from foveal.speech.windows import Cutter
from release import running
from support import hub, media_files
from support.helpers import picture, user
from support.sound import recording
from support.voices import melody, voice

pytestmark = pytest.mark.slow  # On the latest versions, other tests cover all of this.

MODEL = running.INPUTS / "model"
BOX = "<loc_0><loc_0><loc_250><loc_100>"


def test_the_server_s_routes(tmp_path):
    shutil.copytree(MODEL, tmp_path / "model")
    chat = {"model": "model", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    requests = [
        ("POST", "/v1/responses", {"input": "Hi", "max_output_tokens": 16}),
        ("POST", "/v1/messages", chat),
        ("POST", "/v1/chat/completions", chat | {"response_format": {"type": "json_object"}}),
        *(("GET", path, None) for path in ("/metrics", "/openapi.json", "/docs", "/")),
    ]
    with running.server(tmp_path) as (url, log):
        for request in requests:
            assert running.status(url, *request) == 200, log.read_text()


def test_a_download_is_found_again_offline(tmp_path, monkeypatch):
    def answer():
        llm = LLM(hub.NAME, download_dir=str(tmp_path))
        return llm.chat(user("Hi"), SamplingParams(temperature=0))[0].outputs[0].token_ids

    with hub.running_hub(MODEL, monkeypatch):
        first = answer()
    hub.go_offline(monkeypatch)
    assert answer() == first


def test_a_heic_file_is_upright_whatever_its_metadata_are_called():
    data, upright = media_files.oriented("HEIC", 6)
    for file in (data, data.replace(b"Exif", b"Exi\xff", 1)):
        assert load_image(file).tobytes() == upright.tobytes()


@pytest.mark.parametrize("container", ["mp4", "flv", "mpegts"])
def test_a_video(container):
    frames = [np.full((48, 64, 3), 40 * number, np.uint8) for number in range(5)]
    video = load_video(media_files.encoded_video(frames, 10, container, "libx264", "yuv420p"))
    greys = [np.asarray(frame).mean() for frame in video.frames([0, 4])]
    assert greys == pytest.approx([0, 160], abs=3) and not video.has_audio
    assert load_video(recording("mov", [picture(64, 48)] * 2)).has_audio


def test_tables(tmp_path):
    items = [{"prompt": "x", (markup := "<r>&</r>"): markup}]
    for name in ("t.xlsx", "t.parquet"):
        assert len([*run_batch(MODEL, items, output=tmp_path / name, max_tokens=1)]) == 1
    header, row = openpyxl.load_workbook(tmp_path / "t.xlsx").active.values
    assert row[header.index(markup)] == markup
    assert pyarrow.parquet.read_table(tmp_path / "t.parquet")[markup].to_pylist() == [markup]


def test_a_glob_with_braces(tmp_path):
    for name in ("a.png", "b.jpg", "c.bmp"):
        picture().save(tmp_path / name)
    rows = run_batch(MODEL, tmp_path / "*.{png,jpg}", exclude="B.*", max_tokens=1)
    assert [row["id"] for row in rows] == ["a.png"]


@pytest.mark.parametrize(
    ("recipe", "text"),
    [
        (DOCTAGS, f"<otsl>{BOX}<ched>Region<nl><fcel>North<nl></otsl><picture>{BOX}</picture>"),
        (TRANSCRIPTION, "| Region |\n|---|\n| North |\n\n<script>x()</script>"),
    ],
)
def test_a_page_in_each_format(recipe, text):
    page = DocumentPage(1, Answer(text).elements(recipe))
    assert "<td>North</td>" in page.html and "<script" not in page.html
    assert "North" in page.markdown and "North" in json.dumps([e.to_json() for e in page.elements])


def test_mistral_s_tokenizer():
    from foveal.prompts.tokenizer.tekken import TekkenTokenizer

    path = importlib.resources.files("mistral_common") / "data/tekken_240911.json"
    tokenizer = TekkenTokenizer(path, None)
    assert tokenizer.decode(tokenizer.encode("Café ☕", False)) == "Café ☕"


def test_the_voice_detector():
    assert [len([*Cutter([each], 30).before()]) for each in (voice("train"), melody(5))] == [1, 0]
