"""Runs a manual's examples, with tiny checkpoints in the models' places."""

import ast
import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import foveal
from foveal import cli
from foveal.cli import commands as commands_menu
from foveal.cli import serve
from foveal.flags import engine_options
from foveal.options import EngineOptions

from . import checkpoints, whisper
from .helpers import EXAMPLES, picture
from .hub import store
from .servers import running_server, said
from .sound import babble, encoded

FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEEDS_MORE_HARDWARE = re.compile(r"\b(cuda|ray)\b|docs/gpu\.md")
SMALLER = {
    ("ocr", "ibm-granite/granite-docling-258M"): ["--max-tokens", "4"],
    ("bench", "serve"): ["--num-prompts", "2"],
    ("bench", "latency"): ["--num-iters", "1", "--num-iters-warmup", "0"],
    ("bench", "throughput"): ["--num-prompts", "2"],
}


def blocks(text, *languages):
    return [code for language, code in FENCE.findall(text) if language in languages]


def commands(script):
    """Each `foveal` command of a shell script: its variables, and the words after the name."""
    for line in script.replace("\\\n", " ").splitlines():
        if not re.search(r"\bfoveal ", line):
            continue
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        variables, words = {}, []
        for word in [*lexer, ";"]:
            if word and not word.strip(lexer.punctuation_chars):
                if words and Path(words[0]).name == "foveal":
                    yield variables, words[1:]
                variables, words = {}, []
            elif not words and (setting := re.fullmatch(r"([A-Z_]+)=(.*)", word)):
                variables[setting[1]] = setting[2]
            else:
                words.append(word)


def command_cases(pages):
    """The arguments of `run_command`. A command that stands on several pages runs once."""
    cases = {
        repr((variables, words)): pytest.param(page, variables, words, id=f"{page}:{words[0]}")
        for page, text in pages.items()
        for script in blocks(text, "sh", "bash", "shell")
        for variables, words in commands(script)
    }
    return [*cases.values()]


def write_files(folder, text, request):
    """Writes what the examples in `text` read. A folder under a hub model's name replaces it."""
    language, vision, embedder, reranker = (
        request.getfixturevalue(f"{kind}_folder")
        for kind in ("text", "vision", "embedder", "reranker")
    )
    longer = {"text_config": checkpoints.TEXT_CONFIG | {"max_position_embeddings": 8192}}
    brief = {"max_new_tokens": 8}
    vision = checkpoints.copy_with(vision, folder / "MODEL", config=longer, generation_config=brief)
    names = r"(?:LLM\(\s*(?:model=)?\"|run_batch\(\"|foveal \w+ )([\w.-]+/[\w.-]+)"
    for name in set(re.findall(names, text)):
        (folder / name).parent.mkdir(exist_ok=True)
        if "AWQ" in name:  # Any quantized model will do.
            assert cli.main(["quantize", str(language), str(folder / name)]) == 0
        elif "whisper" in name:
            (folder / name).mkdir()
            whisper.save_whisper(folder / name)
        elif "MiniLM" in name:
            (folder / name).symlink_to(reranker if "cross" in name else embedder)
        else:
            (folder / name).symlink_to(language if re.search("LM2|gemma|/base", name) else vision)
    shutil.copytree(EXAMPLES, folder / "examples")
    (folder / "photos").mkdir()
    picture().save(folder / "photos" / "noise.jpg")
    picture().save(folder / "scan.pdf")
    (folder / "note.wav").write_bytes(encoded(babble(1)))
    shape = (13 * checkpoints.TOKENS_PER_VIEW, checkpoints.SIZES["hidden_size"])
    np.save(folder / "embeddings.npy", np.ones(shape, np.float32))
    return folder


@pytest.fixture(scope="module")
def server(files):
    with running_server(files / VLM, "--served-model-name", VLM) as up:
        yield up


@pytest.fixture
def reader(files, tmp_path, monkeypatch, request):
    """A `Reader` of the test module's `files`, in a folder of its own, since examples write."""
    for path in files.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(files / "examples" / "plugin")
    monkeypatch.setattr(foveal.models, "FAMILIES", dict(foveal.models.FAMILIES))
    yield Reader(request, monkeypatch)
    sys.modules.pop("patchwork", None)


class Reader:
    def __init__(self, request, monkeypatch):
        self._fixture, self._monkeypatch = request.getfixturevalue, monkeypatch

    def run_python(self, page, codes):
        """A page's blocks run in order, as one script."""
        names = {"__name__": "__main__"}
        for code in codes:
            if NEEDS_MORE_HARDWARE.search(f"{page} {code}"):
                _check_engine_keywords(code)
                continue
            if "127.0.0.1:8000" in code:
                code = code.replace("http://127.0.0.1:8000", self._fixture("server").url)
            assert not re.search(r"https?://(?!127\.0\.0\.1)", code), "it would use the network"
            exec(compile(code, page, "exec"), names)

    def run_command(self, page, variables, words):
        if any(word.startswith("[--") for word in words):  # A synopsis.
            capsys = self._fixture("capsys")
            assert _status_of([words[0], "--help"]) == 0
            offered = re.findall(r"--[\w-]+", capsys.readouterr().out)
            assert set(re.findall(r"--[\w-]+", " ".join(words))) <= set(offered)
        elif NEEDS_MORE_HARDWARE.search(" ".join([page, *words])):
            self._only_parse(words)
        elif words[0] == "serve":
            self._only_parse(words)
            for variable, value in variables.items():
                self._monkeypatch.setenv(variable, value)
            body, flags = {"messages": said("Hi"), "max_tokens": 1}, words[1:]
            if len(serve.parse(flags).models) != 1:
                body["model"] = VLM
            if not flags:
                store(Path("cache"), VLM, Path(VLM))
                flags = ["--download-dir=cache"]
            with running_server(*flags, "--host", "127.0.0.1", "--port", 0) as started:
                assert started.request("/v1/chat/completions", body)[0] == 200
        elif variables:  # Some are read only once in a process.
            program, environment = [sys.executable, "-m", "foveal", *words], os.environ | variables
            subprocess.run(program, env=environment, stdin=subprocess.DEVNULL, check=True)
        else:
            words = words + SMALLER.get(tuple(words[:2]), [])
            if words[:2] == ["bench", "serve"]:
                words += ["--base-url", self._fixture("server").url]
            assert _status_of(words) == 0
            if words[0] in ("batch", "ocr"):  # A bad item does not change the status.
                [job] = Path().glob("**/*.job.json")
                rows = Path(str(job).removesuffix(".job.json")).read_text()
                assert '"text"' in rows and '"error"' not in rows

    def _only_parse(self, words):
        parsed = []
        with self._monkeypatch.context() as patch:
            if words[0] in commands_menu.COMMANDS:
                command = importlib.import_module(f"foveal.cli.{words[0]}")
                patch.setattr(command, "run", parsed.append)
            assert _status_of(words) == 0
        if parsed and words[0] != "bench":
            engine_options(parsed[0])


def _check_engine_keywords(code):
    known = set(EngineOptions.keywords())
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("LLM"):
            assert {keyword.arg for keyword in node.keywords} <= known


def _status_of(words):
    try:
        return cli.main(words)
    except SystemExit as stop:
        return stop.code
