"""From a folder as a NAS keeps it, or from a list, to a table."""

import csv
import errno
import json
import os
import tempfile
import zipfile
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from PIL import Image

from foveal import run_batch
from foveal.batch import changes
from foveal.batch.output import Output, Paths
from foveal.batch.tables import Table
from foveal.cli import main
from support import media_files
from support.documents import pdf_of
from support.helpers import chat, picture, saved, user
from support.sound import recording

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


def edit_in_place(name):
    """Changes the last pixel, and neither the size nor the time of modification."""
    before = os.stat(name)
    with open(name, "r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"edit")
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("how", ["file", "pair", "page", "url", "messages"])
def test_any_change_to_a_file_is_noticed(batch, tmp_path, how):
    write("a.bmp", saved(picture(64, 64), "BMP"))
    write("b.tif", saved(picture(64, 64), "TIFF"))
    url = (tmp_path / "a.bmp").as_uri()
    item = {
        "file": {"image": "a.bmp", "prompt": "x"},
        "pair": {"image": ["b.tif", "a.bmp"], "prompt": "x"},
        "page": {"file": "b.tif", "prompt": "x"},
        "url": {"image": url, "prompt": "x"},
        "messages": {"messages": user(media_files.url_part(url), "x")},
    }[how]
    write("in.jsonl", json.dumps(item).encode())
    words = ["in.jsonl", "--allowed-local-media-path", ".", *["--per-page"] * (how == "page")]
    assert "1 answered" in batch(*words, output="out.jsonl")
    edit_in_place("b.tif" if how == "page" else "a.bmp")
    assert "has changed since it was answered" in batch(*words, output="out.jsonl", status=1)
    assert "added 1 in" in batch(*words, "--redo-changed", output="out.jsonl")


def test_a_file_that_is_mended_in_place_is_tried_again(batch):
    whole = saved(picture(96, 96))
    write("a.png", whole[:-2000] + bytes(2000))  # A download that has its size, but not its end.
    batch("a.png", output="out.jsonl", status=1)
    write("a.png", whole)
    assert "1 answered and 0 failed" in batch("a.png", output="out.jsonl")


@pytest.mark.parametrize("is_iterable", [False, True])
def test_a_file_is_read_whole_only_when_its_stat_is_new(
    batch, vision_folder, monkeypatch, is_iterable
):
    write("in/a.pdf", pdf_of(3))
    write("in/b.jpg", jpeg(0))
    hashed, hash_ = [], changes.whole_digest
    monkeypatch.setattr(changes, "whole_digest", lambda p: hashed.append(p.name) or hash_(p))

    def run():
        hashed.clear()
        changes.content_digest.cache_clear()
        inputs = ["in/a.pdf", "in/b.jpg"] if is_iterable else "in"
        options = {"output": "out.jsonl", "per_page": True, "prompt": "x", "max_tokens": 1}
        return len([*run_batch(vision_folder, inputs, **options)]), [*hashed]

    assert [run(), run()] == [(4, ["a.pdf", "b.jpg"]), (0, [])]
    monkeypatch.setattr(changes, "pixel_digest_of", lambda _: pytest.fail("a file was decoded"))
    os.utime("in/a.pdf", (0, 0))  # A copy to another disk does as much.
    assert [run(), run()] == [(0, ["a.pdf"]), (0, [])]


def test_further_pages_add_to_a_table(batch):
    write("a.pdf", pdf_of(4))
    for pages in ("1-2", "4"):
        batch("a.pdf", "--pages", pages, output="out.xlsx")
    assert [row["page"] for row in sheet("out.xlsx")] == [1, 2, 4]


def test_a_job_with_no_answer_fails(batch, vision_folder, capsys):
    write("in/bad.png", b"\0")
    for output in ("-", "out.csv", "out.csv"):
        assert "no item could be answered" in batch("in", output=output, status=1)
    assert "bad.png" in Path("out.csv").read_text()
    write("in.jsonl", b'{"custom_id": "a", "url": "/v1/completions", "body": {}}')
    assert main(["run-batch", "-i", "in.jsonl", "-o", "out", "--model", str(vision_folder)]) == 1
    assert json.loads(Path("out").read_text())["response"]["status_code"] == 400


def test_a_text_file_is_text_and_audio_is_named(batch, vlm):
    write("notes.txt", "Café\r\nau lait\r\n".encode("utf-16"))
    write("note.wav", recording("wav"))
    rows = batch("notes.txt", "note.wav", "--prompt", "Sum up")
    expected = chat(vlm, user("Café\nau lait\n\n", "Sum up"))
    assert rows["notes.txt"]["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)
    assert "takes no audio" in rows["note.wav"]["error"]["message"]


@pytest.fixture
def tabulate(tmp_path):
    """Writes rows as a table with a schema's columns, and returns its path."""

    def tabulate(name, *rows):
        table = Table(tmp_path / name, {"properties": {"a": {}}})
        with Output(Paths.of(table.journal)) as output:
            table.write(lambda: [{"id": str(n), **row} for n, row in enumerate(rows)], output)
        return table.path

    return tabulate


@pytest.mark.parametrize("depth", [300, 5000])
def test_an_answer_that_is_nested_too_deeply_stays_text(tabulate, depth):
    deep = '{"a": ' + "[" * depth + "]" * depth + "}"
    rows = {"text": deep}, {"text": '{"a": "flat"}'}
    expected = [(deep, None), (None, "flat")]
    assert [(row["text"], row["a"]) for row in sheet(tabulate("t.xlsx", *rows))] == expected
    read = pyarrow.parquet.read_table(tabulate("t.parquet", *rows)).to_pylist()
    assert [(row["text"], row["a"]) for row in read] == expected
    assert deep.replace('"', '""') in tabulate("t.csv", *rows).read_text()


@pytest.mark.parametrize("name", ["<r>&</r>", "<r><t>x</t></r>", " a<b> "])
def test_any_name_can_head_a_workbook_s_column(tabulate, name):
    [row] = sheet(tabulate("t.xlsx", {"metadata": {name: name}}))
    assert row[name] == name


def test_a_workbook_loses_no_column_and_overfills_no_cell(tabulate):
    answer = {f"k{n}": n for n in range(16_390)} | {"a": "\U0001f408" * 20_000}
    [row] = sheet(tabulate("t.xlsx", {"text": json.dumps(answer)}))
    row |= json.loads(row.pop("further columns"))
    assert 32_760 < len(row["a"].encode("utf-16-le")) // 2 <= 32_767 and "cut off" in row["a"]
    assert row == {"id": "0", "error": None, **answer, "a": row["a"]}


def test_a_workbook_needs_no_tmpdir_and_names_a_full_disk(batch, monkeypatch, tmp_path):
    write("a.jpg", jpeg(0))
    monkeypatch.setattr(tempfile, "tempdir", "/dev/full")
    batch("a.jpg", output="out.xlsx")
    before = sorted(os.listdir())

    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(zipfile.ZipFile, "write", fail)
    assert "No space left on device. The answers are safe" in batch(
        "a.jpg", output="out.xlsx", status=1
    )
    assert sorted(os.listdir()) == before and len(sheet("out.xlsx")) == 1
