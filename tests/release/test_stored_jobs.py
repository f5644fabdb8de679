"""The jobs, tables and folders of documents that release 0.2.0 wrote go on."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from PIL import Image

from foveal.batch import changes, migration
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


def draw_otherwise(*_, **__):
    return Image.new("1", (9, 9))


def keeps_its_rows(name):
    now = rows(name)
    return all(row.items() <= now[id_].items() for id_, row in rows(STORED / name).items())


def test_a_job_resumes_and_then_reads_no_file_again(run, monkeypatch):
    assert "3 answered and 1 failed, of 4 in rows.jsonl. This run added 1 in" in run("rows")
    assert keeps_its_rows("rows.jsonl")
    for name in ("content_digest", "pixel_digest_of"):
        monkeypatch.setattr(changes, name, lambda *_: pytest.fail("a file was read"))
    monkeypatch.setattr(migration, "pixel_digest_of", changes.pixel_digest_of)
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
    monkeypatch.setattr("foveal.media.decoding.pdf.draw_page", draw_otherwise)
    assert "added 0 in" in run("pages", "--pages", "1", "--include", "*.pdf")


def cells(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [*csv.DictReader(file)]
    header, *rest = openpyxl.load_workbook(path).active.values
    return [dict(zip(header, row, strict=True)) for row in rest]


@pytest.mark.parametrize("kind", ["xlsx", "csv", "parquet"])
def test_a_table_keeps_its_rows_and_asks_new_ones_by_today_s_rules(run, kind, caplog):
    """That release did not fill {shop} from `Shop`, nor {question} at all."""
    with open("shops.csv", "a") as file:
        file.write("Aldi,2001,Why?,\n")
    name = f"table.{kind}"
    assert f"3 answered and 0 failed, of 3 in {name}. This run added 1 in" in run(kind)
    assert "by other rules" in caplog.text
    *kept, new = cells(Path(name))
    assert kept == cells(STORED / name) and not [*Path().glob("*edited*")]
    run(kind, "-o", f"afresh.{kind}")
    assert new == cells(Path(f"afresh.{kind}"))[-1]
    caplog.clear()
    assert "added 0 in" in run(kind) and "by other rules" not in caplog.text


@pytest.mark.parametrize(("old", "new"), [("1999", "1998"), ("Why?", "How?")])
def test_a_change_that_the_job_could_tell_is_noticed(run, old, new):
    before = Path("table.csv.jsonl.job.json").read_bytes()
    Path("shops.csv").write_text(Path("shops.csv").read_text().replace(old, new))
    assert "has changed since it was answered" in run("csv", status=1)
    assert Path("table.csv.jsonl.job.json").read_bytes() == before  # That release can go on.


def test_once_it_is_migrated_any_change_is_noticed_and_a_new_file_date_is_none(run):
    assert "added 0 in" in run("csv")
    with Image.open("scans/a.bmp") as scan:
        scan.save("scans/a.bmp", dpi=(300, 300))
    assert "1 had changed only in their metadata" in run("csv")
    Path("shops.csv").write_text(Path("shops.csv").read_text().replace("Aldi", "Spar"))
    assert "'item-2' has changed since it was answered" in run("csv", status=1)


def test_a_row_whose_item_comes_back_later_is_migrated_then(run):
    whole = Path("shops.csv").read_text()
    Path("shops.csv").write_text(whole.partition("Aldi")[0])
    assert "1 answered" in run("csv")
    Path("shops.csv").write_text(whole)
    assert "2 answered and 0 failed, of 2 in table.csv. This run added 0 in" in run("csv")


def test_other_settings_and_models_are_refused(run):
    assert "max_tokens was 4, and is now 5" in run("rows", "--max-tokens", "5", status=1)
    Path("model/additional_chat_templates").mkdir()
    Path("model/additional_chat_templates/a.jinja").write_text("a")  # Its second digest's.
    assert "another model" in run("rows", status=1)
    shutil.rmtree("model/additional_chat_templates")
    with open("model/config.json", "a") as file:
        file.write("\n")
    assert "another model" in run("rows", status=1)


@pytest.mark.parametrize("renames", [0, 1])
def test_kill_9_in_the_middle_of_the_migration_loses_nothing(run, renames):
    """The rows are replaced first, and then the job file."""
    program = f"""
import os, pathlib, sys, foveal.cli
steps = [pathlib.Path.replace] * {renames} + [lambda *_: os.kill(os.getpid(), 9)]
pathlib.Path.replace = lambda *paths: steps.pop(0)(*paths)
foveal.cli.main(sys.argv[1:])
"""
    killed = subprocess.run([sys.executable, "-c", program, *JOBS["csv"]])
    assert killed.returncode == -signal.SIGKILL
    assert (rows("table.csv.jsonl") != rows(STORED / "table.csv.jsonl")) == bool(renames)
    assert "2 answered and 0 failed, of 2 in table.csv. This run added 0 in" in run("csv")
    assert cells(Path("table.csv")) == cells(STORED / "table.csv")
    assert not [*Path().glob("*draft")]


def test_a_pdf_that_was_edited_before_the_migration_is_not_trusted_after_it(run, monkeypatch):
    os.utime("pages/.foveal/pages.jsonl.job.json", (1, 1))
    os.utime("scans/a.pdf", (2, 2))
    assert "added 0 in" in run("pages", "--include", "*.bmp")
    monkeypatch.setattr("foveal.media.decoding.pdf.draw_page", draw_otherwise)
    assert "'a.pdf#page=1' has changed" in run("pages", status=1)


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
