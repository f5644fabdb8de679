"""`foveal chat --url`, beside the same command with a model of its own."""

import io
import socket

import pytest

from foveal.cli import main
from support.helpers import picture
from support.servers import running_server


@pytest.fixture(scope="module")
def server(vision_folder):
    with running_server(vision_folder, "--api-key", "sesame") as running:
        yield running


def test_a_conversation_is_the_same_as_without_a_server(
    server, vision_folder, tmp_path, capsys, monkeypatch
):
    picture().save(tmp_path / "a.png")
    picture().save(tmp_path / "a.pdf")
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    flags, printed = ["--max-tokens", "6", "--temperature", "0", "--system-prompt", "Be brief."], []
    for place in ([str(vision_folder)], ["--url", server.url], ["--url", f"{server.url}/v1/"]):
        monkeypatch.setattr("sys.stdin", io.StringIO(f"What?\n/file {tmp_path}/a.pdf\nAnd this?\n"))
        assert main(["chat", *place, *flags, "--image", str(tmp_path / "a.png")]) == 0
        assert main(["chat", *place, *flags, "Why?"]) == 0
        printed.append(capsys.readouterr())
    assert printed[0].out.strip() and printed == printed[:1] * 3


def test_a_server_on_this_machine_is_reached_without_a_proxy(server, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setattr("sys.stdin", io.StringIO())
        assert main(["chat", "--url", server.url, "--api-key=sesame", "--max-tokens=1", "a"]) == 0


def test_a_failure_names_its_cause(server, capsys):
    def failure(*words):
        with pytest.raises(SystemExit, match=r"1|2"):
            raise SystemExit(main(["chat", *words]))
        return capsys.readouterr().err

    known = "--url", server.url, "--api-key", "sesame"
    assert "needs the right --api-key" in failure("--url", server.url, "a")
    assert "404: the model 'b' does not exist" in failure(*known, "--model-name", "b", "a")
    assert "maximum context length" in failure(*known, "--quick", "a " * 2000)
    assert "--dtype has no use with --url" in failure(*known, "--dtype", "float32")
    assert "there is no MODEL" in failure(*known, "m", "a")
    assert "must start with http" in failure("--url", "127.0.0.1:8000")
    assert "is not valid" in failure("--url", "http://[::1")
    assert "is not valid" in failure("--url", "http://127.0.0.1:x")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "nothing listens on" in failure(
            "--url", f"http://127.0.0.1:{closed.getsockname()[1]}"
        )
