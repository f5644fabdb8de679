"""The manual against the product: its examples run, its links lead somewhere, its names exist."""

import ast
import contextlib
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
from foveal import cli, vllm_flags
from foveal.cli import commands as commands_menu
from foveal.cli.flags import engine_options
from foveal.options import EngineOptions
from foveal.protocols.dialects import REFUSED
from support import checkpoints
from support.helpers import EXAMPLES, picture
from support.servers import running_server, said

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for pattern in ("*.md", "docs/*.md", "examples/**/*.md")
    for path in sorted(ROOT.glob(pattern))
}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEEDS_MORE_HARDWARE = re.compile(r"\b(cuda|ray)\b|^docs/gpu\.md")
SMALLER = {
    ("ocr", "ibm-granite/granite-docling-258M"): ["--max-tokens", "4"],
    ("bench", "serve"): ["--num-prompts", "2"],
    ("bench", "latency"): ["--num-iters", "1", "--num-iters-warmup", "0"],
    ("bench", "throughput"): ["--num-prompts", "2"],
}


def blocks(page, *languages):
    return [code for language, code in FENCE.findall(PAGES[page]) if language in languages]


def prose(page):
    return FENCE.sub("", PAGES[page])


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


# One that stands on several pages runs once.
COMMANDS = {
    repr((variables, words)): pytest.param(page, variables, words, id=f"{page}:{words[0]}")
    for page in PAGES
    for script in blocks(page, "sh", "bash", "shell")
    for variables, words in commands(script)
}


@pytest.fixture(scope="module")
def files(tmp_path_factory, text_folder, vision_folder, embedder_folder, reranker_folder):
    """What the examples read. A folder under a hub model's name takes that model's place."""
    folder = tmp_path_factory.mktemp("reader")
    longer = {"text_config": checkpoints.TEXT_CONFIG | {"max_position_embeddings": 2048}}
    brief = {"max_new_tokens": 8}
    vision = checkpoints.copy_with(
        vision_folder, folder / "MODEL", config=longer, generation_config=brief
    )
    names = r"(?:LLM\(\s*(?:model=)?\"|run_batch\(\"|foveal \w+ )([\w.-]+/[\w.-]+)"
    for name in set(re.findall(names, "".join(PAGES.values()))):
        (folder / name).parent.mkdir(exist_ok=True)
        if "AWQ" in name:  # Any quantized model will do.
            assert cli.main(["quantize", str(text_folder), str(folder / name)]) == 0
        elif "MiniLM" in name:
            (folder / name).symlink_to(reranker_folder if "cross" in name else embedder_folder)
        else:
            (folder / name).symlink_to(text_folder if re.search("LM2|gemma", name) else vision)
    shutil.copytree(EXAMPLES, folder / "examples")
    (folder / "photos").mkdir()
    picture().save(folder / "photos" / "noise.jpg")
    picture().save(folder / "scan.pdf")
    shape = (13 * checkpoints.TOKENS_PER_VIEW, checkpoints.SIZES["hidden_size"])
    np.save(folder / "embeddings.npy", np.ones(shape, np.float32))
    return folder


@pytest.fixture(scope="module")
def server(files):
    with running_server(files / VLM, "--served-model-name", VLM) as up:
        yield up


@pytest.fixture
def reader(files, tmp_path, monkeypatch):
    """A working folder of its own, since examples write files."""
    for path in files.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(files / "examples" / "plugin")
    monkeypatch.setattr(foveal.models, "FAMILIES", dict(foveal.models.FAMILIES))
    yield
    sys.modules.pop("patchwork", None)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, reader, request):
    names = {"__name__": "__main__"}
    for code in blocks(page, "python"):
        if NEEDS_MORE_HARDWARE.search(f"{page} {code}"):
            check_engine_keywords(code)
            continue
        if "127.0.0.1:8000" in code:
            code = code.replace("http://127.0.0.1:8000", request.getfixturevalue("server").url)
        assert not re.search(r"https?://(?!127\.0\.0\.1)", code), "it would use the network"
        exec(compile(code, page, "exec"), names)


def check_engine_keywords(code):
    known = set(EngineOptions.keywords())
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("LLM"):
            assert {keyword.arg for keyword in node.keywords} <= known


@pytest.mark.parametrize(("page", "variables", "words"), list(COMMANDS.values()))
def test_commands_run(page, variables, words, reader, request, monkeypatch, capsys):
    if any(word.startswith("[--") for word in words):  # A synopsis.
        assert status_of([words[0], "--help"]) == 0
        offered = re.findall(r"--[\w-]+", capsys.readouterr().out)
        assert set(re.findall(r"--[\w-]+", " ".join(words))) <= set(offered)
    elif NEEDS_MORE_HARDWARE.search(" ".join([page, *words])):
        only_parse(words, monkeypatch)
    elif words[0] == "serve":
        only_parse(words, monkeypatch)
        for variable, value in variables.items():
            monkeypatch.setenv(variable, value)
        with running_server(*words[1:], "--host", "127.0.0.1", "--port", 0) as started:
            body = {"messages": said("Hi"), "max_tokens": 1}
            assert started.request("/v1/chat/completions", body)[0] == 200
    elif variables:  # Some are read only once in a process.
        program = [sys.executable, "-m", "foveal", *words]
        subprocess.run(program, env=os.environ | variables, stdin=subprocess.DEVNULL, check=True)
    else:
        words = words + SMALLER.get(tuple(words[:2]), [])
        if words[:2] == ["bench", "serve"]:
            words += ["--base-url", request.getfixturevalue("server").url]
        assert status_of(words) == 0
        if words[0] in ("batch", "ocr"):  # A bad item does not change the status.
            [job] = Path().glob("**/*.job.json")
            rows = Path(str(job).removesuffix(".job.json")).read_text()
            assert '"text"' in rows and '"error"' not in rows


def status_of(words):
    try:
        return cli.main(words)
    except SystemExit as stop:
        return stop.code


def only_parse(words, monkeypatch):
    parsed = []
    with monkeypatch.context() as patch:
        if words[0] in commands_menu.COMMANDS:
            patch.setattr(importlib.import_module(f"foveal.cli.{words[0]}"), "run", parsed.append)
        assert status_of(words) == 0
    if parsed and words[0] != "bench":
        engine_options(parsed[0])


def test_a_script_is_cut_into_commands():
    script = "pip install . && A=1 bin/foveal chat M \\\n 'a; b' | head  # foveal it's\nfoveal -h &"
    assert list(commands(script)) == [({"A": "1"}, ["chat", "M", "a; b"]), ({}, ["-h"])]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = ((ROOT / page).parent / target if target else ROOT / page).resolve()
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", FENCE.sub("", path.read_text()), re.M)
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in anchors, f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_named_paths_exist(page):
    paths = re.findall(
        r"(?<![\w/.])(?:benchmarks|tests|examples|csrc|src|\.ci)/[\w./-]*", PAGES[page]
    )
    assert [path for path in paths if not (ROOT / path.rstrip(".")).exists()] == []


def test_the_readme_lists_every_page():
    assert [p for p in PAGES if p != "README.md" and f"]({p})" not in PAGES["README.md"]] == []


def test_every_example_is_listed():
    """Their runs are in test_real_models.py, test_bitsandbytes.py and test_plugin.py."""
    found = {path.name for path in EXAMPLES.glob("[!_.]*")} - {"README.md", "cat.jpg"}
    assert found == {"describe.py", "complete.py", "bitsandbytes_gemma.py", "plugin"}
    assert [name for name in found if f"`{name}" not in PAGES["examples/README.md"]] == []


def test_the_architecture_names_what_is_there():
    package, text = ROOT / "src" / "foveal", prose("docs/architecture.md")
    places = re.findall(r"`([\w./]+(?:/|\.py|\.h|\.cpp))(?:::([\w.]+))?`", text)
    assert sum(bool(name) for _, name in places) > 10
    for file, name in places:
        roots = ROOT, package, ROOT / "csrc", package / "backends"
        path = next((root / file for root in roots if (root / file).exists()), None)
        assert path, file
        assert not name or defines(path, name), f"{file}::{name}"
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    for name in re.findall(r"`([A-Z][a-z]\w+)`", text):
        assert re.search(rf"^class {name}\b", source, re.M), name


def defines(path, name):
    if path.suffix != ".py":
        return f"{name}(" in path.read_text()
    scope = ast.parse(path.read_text())
    with contextlib.suppress(StopIteration):
        for part in name.split("."):
            definitions = (node for node in ast.walk(scope) if hasattr(node, "body"))
            scope = next(node for node in definitions if getattr(node, "name", None) == part)
        return True
    return False


def test_every_option_and_field_that_differs_from_vllm_s_is_listed():
    assert [name for name in REFUSED if f"`{name}`" not in PAGES["docs/from-vllm.md"]] == []


def test_the_page_of_vllm_s_flags_has_each_in_its_class_and_with_its_reason():
    _, honoured, *tables = PAGES["docs/vllm-flags.md"].split("\n## ")
    assert set(re.findall(r"`--([\w-]+)`", honoured)) == set(
        vllm_flags.HONOURED.replace("_", "-").split()
    )
    for text, flags in zip(
        tables, (vllm_flags.ACCEPTED_FLAGS, vllm_flags.REFUSED_FLAGS), strict=True
    ):
        rows = re.findall(r"^\| (.*) \| (`--.*) \|$", text.replace("\\", ""), re.M)
        found = {
            name: reason.lower().replace("`", "")
            for reason, cell in rows
            for name in re.findall(r"`--([\w-]+)", cell)
        }
        assert found == {
            name.replace("_", "-"): each.reason.lower() for name, each in flags.items()
        }
