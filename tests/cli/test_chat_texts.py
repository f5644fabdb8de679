"""Texts that `foveal chat` is given as files, or through a pipe."""

import io
import os
import subprocess
import sys

import pytest

from foveal.cli import main
from support.helpers import picture, saved
from support.servers import running_server

NOTES = "The wide café\nsells tea."  # Its first bytes are those of a MOV file.


@pytest.fixture
def sent(tmp_path, monkeypatch, capsys):
    """Returns the parts that the model gets, or else the error."""
    monkeypatch.chdir(tmp_path)
    seen = []

    def answer(messages, show):
        seen.append([part.get("text", part["type"]) for part in messages[-1]["content"]])
        show("", "Yes.")
        return "stop"

    def sent(*words, piped=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
        return capsys.readouterr().err if main(["chat", "model", *words]) else seen.pop()

    monkeypatch.setattr("foveal.cli.chat_engine.LocalModel", lambda *_: answer)
    return sent


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [NOTES, "BMW sales rose by a third.", "P1 is\nurgent"])
def test_a_text_reaches_the_model_as_text(sent, tmp_path, encoding, text):
    (tmp_path / "notes").write_bytes(data := f"{text}\n".replace("\n", "\r\n").encode(encoding))
    assert sent("Sum up", piped=data) == [f"{text}\n\nSum up"]
    assert sent("--file", "notes", "Sum up") == [f"notes:\n{text}\n\nSum up"]
    assert sent(piped=b"/file notes\nSum up\n") == [f"notes:\n{text}\n\nSum up"]


def test_files_keep_their_order_and_a_pipe_may_bring_a_picture(sent, tmp_path):
    (tmp_path / "a.txt").write_text("A")
    picture().save("b.png")
    words = "--file", "a.txt", "--image", "b.png", "--file", "a.txt", "So?"
    assert sent(*words, piped=saved(picture())) == ["a.txt:\nA", "file", "a.txt:\nA", "file", "So?"]
    assert sent("So?", piped=b"\n") == ["So?"]


@pytest.mark.parametrize(
    ("flag", "name", "data", "cause"),
    [
        ("--image", "page", b"<html>", "but looks like text"),
        ("--file", "photo.jpg", b"<html>", "but looks like text"),
        ("--file", "scan", b"%PDF-1.7\n1 0 obj", "it is cut off"),
        ("--file", "notes.txt", "Café".encode("cp1252"), "it is not UTF-8"),
        ("--file", "notes.txt", b"", "it is empty"),
    ],
)
def test_what_is_neither_media_nor_a_text_is_refused(sent, tmp_path, flag, name, data, cause):
    (tmp_path / name).write_bytes(data)
    error = sent(flag, name, "x")
    assert error.startswith(f"foveal: {name}: ") and cause in error


def test_a_pipe_has_a_limit(sent, monkeypatch):
    monkeypatch.setenv("FOVEAL_MAX_FILE_BYTES", "9")
    assert "standard input: it has over 9 bytes" in sent("x", piped=b"y\n" * 99)


def test_a_real_pipe_reaches_a_server(text_folder, capsys):
    quick = ["--max-tokens", "8", "--temperature", "0"]
    with running_server(text_folder) as server, open(os.devnull, "w") as as_under_nohup:
        command = [sys.executable, "-m", "foveal", "chat", "--url", server.url, *quick, "Sum up"]
        piped = subprocess.check_output(command, input=NOTES.encode())
        bare = subprocess.check_output(command, stdin=as_under_nohup)
    assert not main(["chat", str(text_folder), *quick, f"{NOTES}\n\nSum up"])
    assert capsys.readouterr().out == piped.decode() != bare.decode()
