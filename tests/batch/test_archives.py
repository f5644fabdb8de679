"""From a folder as a NAS keeps it, or from a list, to a table."""

import csv
import json
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from PIL import Image

from foveal import run_batch
from foveal.cli import main
from support import media_files
from support.documents import pdf_of
from support.helpers import chat, picture, saved, user

RATING = 0x4746
FORMULAS = ["=1+1", "+1", "-A1", "@SUM(1)", " =1", "<r>x</r>"]


@pytest.fixture
def batch(vision_folder, tmp_path, monkeypatch, capsys):
    """Runs the command, and returns its summary or, for `-o -`, its rows by id."""
    monkeypatch.chdir(tmp_path)

    def batch(*words, output="-", status=0, tokens=3):
        quick = ["--max-tokens", str(tokens), "--num-threads", "1"]
        assert main(["batch", str(vision_folder), *words, "-o", output, *quick]) == status
        out, err = capsys.readouterr()
        is_piped = output == "-" and not status
        return {r["id"]: r for r in map(json.loads, out.splitlines())} if is_piped else err

    return batch


def write(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data)


def jpeg(seed, stars=None):
    (exif := Image.Exif()).update({RATING: stars} if stars else {})
    return saved(picture(seed=seed), "JPEG", exif=exif)


@pytest.fixture
def archive(batch):
    for seed, name in enumerate(["2019/a.jpg", "2019/b.jpg", "2019/@eaDir/a.jpg/THUMB_M.jpg"]):
        write(f"photos/{name}", jpeg(seed))
    write("photos/2020/c.HEIC", media_files.encoded(picture(64, 48), "HEIC"))
    for name in ("2019/a.xmp", "2019/b.jpg.json", "Thumbs.db"):
        write(f"photos/{name}", b"{}")


def sheet(name):
    header, *rows = openpyxl.load_workbook(name).active.values
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_an_archive_becomes_a_workbook_and_is_kept_up(batch, archive):
    schema = {"properties": {"kind": {"enum": ["cat"]}, "pets": {"const": 2}}, "type": "object"}
    schema |= {"required": ["kind", "pets"], "additionalProperties": False}
    compact = ["--structured-outputs-config.disable_any_whitespace", "true"]

    def run(*flags, **more):
        words = ["photos", "--json-schema", json.dumps(schema), *compact, *flags]
        return batch(*words, output="photos/all.xlsx", tokens=60, **more)

    def rows(*names):
        cells = {"kind": "cat", "pets": 2, "finish_reason": "stop", "error": None}
        return [{"id": name} | cells for name in names]

    summary = run()
    assert "3 answered and 0 failed" in summary and "Passed over 4 sidecar" in summary
    assert sheet("photos/all.xlsx") == rows("2019/a.jpg", "2019/b.jpg", "2020/c.HEIC")

    write("photos/2019/a.jpg", jpeg(0, stars=5))
    write("photos/2019/new.jpg", jpeg(9))
    Path("photos/2019/b.jpg").unlink()
    summary = run()
    assert "added 1 in" in summary and "1 had changed only in their metadata" in summary
    assert sheet("photos/all.xlsx") == rows("2019/a.jpg", "2019/new.jpg", "2020/c.HEIC")

    write("photos/2019/a.jpg", jpeg(7))
    assert "--redo-changed" in run(status=1)
    assert "added 1 in" in run("--redo-changed")
    assert "added 0 in" in run()


@pytest.mark.parametrize(
    ("words", "ids"),
    [
        (["photos/**/*.{jpg,HEIC}"], ["2019/a.jpg", "2019/b.jpg", "2020/c.HEIC"]),
        (["photos/2020", "photos/2019/a.jpg", "photos/2020/*"], ["2019/a.jpg", "2020/c.HEIC"]),
        (["photos", "--include", "*.{heic,png}"], ["2020/c.HEIC"]),
        (["photos", "--exclude", "2020/", "--exclude", "b.*"], ["2019/a.jpg"]),
    ],
)
def test_choosing_files(batch, archive, words, ids):
    assert sorted(batch(*words)) == ids


def test_text_stays_text_in_every_table(batch):
    items = [{"prompt": "x", "=note": text, "n": -n} for n, text in enumerate(FORMULAS)]
    write("in.jsonl", "\n".join(map(json.dumps, items)).encode())
    for name in ("out.csv", "out.xlsx", "out.parquet"):
        batch("in.jsonl", output=name)
    given = [(item["=note"], item["n"]) for item in items]
    assert [(row["=note"], row["n"]) for row in sheet("out.xlsx")] == given
    cells = [cell for row in openpyxl.load_workbook("out.xlsx").active.rows for cell in row]
    assert "f" not in {cell.data_type for cell in cells}
    table = pyarrow.parquet.read_table("out.parquet").to_pylist()
    assert [(row["=note"], row["n"]) for row in table] == given
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = [(row["'=note"], int(row["n"])) for row in csv.DictReader(file)]
    assert rows == [(f"'{text}", n) for text, n in given[:-1]] + given[-1:]


def test_no_table_of_the_user_s_is_overwritten(batch, archive):
    write("mine.csv", b"a,b")
    assert "Choose another output" in batch("photos", output="mine.csv", status=1)
    batch("photos", output="out.csv")
    made = Path("out.csv").read_bytes()
    write("out.csv", b"edited")
    batch("photos", output="out.csv")
    kept = [Path(name).read_bytes() for name in ("mine.csv", "out.edited-1.csv", "out.csv")]
    assert kept == [b"a,b", b"edited", made]


def test_a_job_of_the_first_release_goes_on_as_it_was(batch, archive):
    batch("photos", output="old.jsonl")
    job = json.loads(Path("old.jsonl.job.json").read_text())
    del job["rules"]
    write("old.csv.job.json", json.dumps(job).encode())
    Path("old.jsonl").rename("old.csv")
    for added in (4, 0):
        summary = batch("photos", output="old.csv")
        assert f"added {added} in" in summary and "4 answered and 3 failed" in summary
    assert len([*map(json.loads, Path("old.csv").read_text().splitlines())]) == 7


def test_a_page_is_an_item(batch):
    write("a.pdf", pdf_of(3))
    pages = [picture(seed=seed) for seed in range(2)]
    write("b.tif", saved(pages[0], "TIFF", save_all=True, append_images=pages[1:]))
    write("c.png", saved(pages[1]))
    rows = batch("a.pdf", "b.tif", "c.png", "--pages", "2-")
    assert sorted(rows) == ["a.pdf#page=2", "a.pdf#page=3", "b.tif#page=2", "c.png"]
    assert rows["b.tif#page=2"]["pixel_digest"] == rows["c.png"]["pixel_digest"]
    assert len(batch("a.pdf", "--per-page")) == 3


def test_a_prompt_uses_a_row_s_columns(llm, text_folder):
    items = [{"id": "a", "shop": "{shop} & co", "year": 1999}, {"id": "b", "year": 1}]
    prompt = 'At {shop} in {year}, as {"a": 1}'
    rows = {r["id"]: r for r in run_batch(text_folder, items, prompt=prompt, max_tokens=4)}
    expected = chat(llm, user('At {shop} & co in 1999, as {"a": 1}'))
    assert rows["a"]["text"] == expected.outputs[0].text
    assert rows["a"]["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
    assert "it has no 'shop'" in rows["b"]["error"]["message"]
