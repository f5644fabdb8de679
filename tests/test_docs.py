"""The manual against the product: its examples run, its links lead somewhere, its names exist."""

import ast
import contextlib
import re
from pathlib import Path

import pytest

from foveal import vllm_flags
from foveal.protocols.dialects import REFUSED
from support import examples
from support.examples import FENCE, reader, server  # noqa: F401
from support.helpers import EXAMPLES
from support.vllm_flags import HONOURED

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for pattern in ("*.md", "docs/*.md", "examples/**/*.md")
    for path in sorted(ROOT.glob(pattern))
}


def prose(page):
    return FENCE.sub("", PAGES[page])


@pytest.fixture(scope="module")
def files(tmp_path_factory, request):
    return examples.write_files(tmp_path_factory.mktemp("reader"), "".join(PAGES.values()), request)


@pytest.mark.parametrize("page", [page for page in PAGES if examples.blocks(PAGES[page], "python")])
def test_python_examples_run(page, reader):  # noqa: F811
    reader.run_python(page, examples.blocks(PAGES[page], "python"))


@pytest.mark.parametrize(("page", "variables", "words"), examples.command_cases(PAGES))
def test_commands_run(page, variables, words, reader):  # noqa: F811
    reader.run_command(page, variables, words)


def test_a_script_is_cut_into_commands():
    script = "pip install . && A=1 bin/foveal chat M \\\n 'a; b' | head  # foveal it's\nfoveal -h &"
    found = list(examples.commands(script))
    assert found == [({"A": "1"}, ["chat", "M", "a; b"]), ({}, ["-h"])]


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
    assert set(re.findall(r"`--([\w-]+)`", honoured)) == set(HONOURED.replace("_", "-").split())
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
