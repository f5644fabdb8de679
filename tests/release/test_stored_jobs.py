"""The jobs, tables and folders of documents that release 0.2.0 wrote go on."""

import json
import os
import shutil
from pathlib import Path

import openpyxl
import pytest
from PIL import Image

from foveal.batch import changes
from foveal.cli import main
from release.running import INPUTS, JOBS

STORED = Path(__file__).with_name("0.2.0")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copytree(INPUTS / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    os.utime("scans/a.pdf", (0, 0))  # git keeps no times, and the PDF is older than the jobs.

    def run(job, *flags, status=0):
        assert main([*JOBS[job], *flags]) == status
        return capsys.readouterr().err

    return run


def rows(path):
    return {row["id"]: row for row in map(json.loads, Path(path).read_text().splitlines())}


def keeps_its_rows(name):
    now = rows(name)
    return all(row.items() <= now[id_].items() for id_, row in rows(STORED / name).items())


def test_a_job_resumes_and_then_reads_no_file_again(run, monkeypatch):
    assert "3 answered and 1 failed, of 4 in rows.jsonl. This run added 1 in" in run("rows")
    assert keeps_its_rows("rows.jsonl")
    for name in ("_content_digest", "pixel_digest_of"):
        monkeypatch.setattr(changes, name, lambda *_: pytest.fail("a file was read"))
    assert "added 0 in" in run("rows")


@pytest.mark.parametrize("job", JOBS)
def test_an_edit_that_the_stored_digest_misses_is_noticed(run, job):
    with Image.open("scans/a.bmp") as scan:
        scan.putpixel((9, 0), (1, 2, 3))  # This is past both samples.
        scan.save("scans/a.bmp")
    assert "has changed since it was answered" in run(job, status=1)
    assert "1 had changed since" in run(job, "--redo-changed")


def test_a_pdf_that_predates_the_job_is_not_drawn_to_compare(run, monkeypatch):
    """Another PDFium may draw other pixels."""
    monkeypatch.setattr(
        "foveal.media.decoding.pdf.draw_page", lambda *_, **k: Image.new("1", (9, 9))
    )
    assert "added 0 in" in run("pages", "--pages", "1", "--include", "*.pdf")


def test_a_table_goes_on_with_the_prompt_that_it_began_with(run):
    """Its rules did not fill {shop} from `Shop`, so the same row must get the same prompt."""
    with open("shops.csv", "a") as file:
        file.write("Aldi,2001,Why?,\n")
    assert "3 answered and 0 failed, of 3 in table.xlsx. This run added 1 in" in run("xlsx")
    now = rows("table.xlsx.jsonl")
    assert keeps_its_rows("table.xlsx.jsonl") and now["item-3"]["usage"] == now["item-2"]["usage"]
    old, new = ([*openpyxl.load_workbook(f / "table.xlsx").active.values] for f in (STORED, Path()))
    assert (new[:3], len(new)) == (old, 4) and not [*Path().glob("*edited*")]


def test_documents_keep_their_names_and_pages(run):
    stored = {path.name: path.read_bytes() for path in STORED.glob("pages/*.md")}
    assert "added 1 in" in run("pages", "--pages", "1,3")
    now = {path.name: path.read_bytes() for path in Path("pages").glob("*.md")}
    assert now["a.md"].startswith(stored["a.md"] + b"\n<!-- page 3 -->")
    assert now | {"a.md": stored["a.md"]} == stored and keeps_its_rows("pages/.foveal/pages.jsonl")


def test_a_new_document_takes_no_stored_one_s_name(run):
    shutil.copy("scans/a.bmp", "scans/b.bmp")
    assert "added 1 in" in run("pages", "--include", "b.bmp")
    assert Path("pages/b.md").read_bytes() == (STORED / "pages/b.md").read_bytes()
    assert Path("pages/b.bmp.md").exists()
