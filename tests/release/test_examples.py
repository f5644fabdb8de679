"""What the last release's manual showed still runs, or has its upgrade step in the changelog.

A failure here is a broken promise: mend the product, and never the release's folder.
"""

import json
import re
import runpy
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from release import running
from support import checkpoints, examples
from support.examples import reader, server  # noqa: F401

ROOT, RELEASE = Path(__file__).parents[2], Path(__file__).with_name("0.2.0")
PAGES = {f"docs/{path.name}": path.read_text() for path in sorted(RELEASE.glob("docs/*.md"))}
PYTHON = {page: examples.blocks(text, "python", "py") for page, text in PAGES.items()}
MANUAL = "".join(PAGES.values())

pytestmark = pytest.mark.usefixtures("reader")


@pytest.fixture(scope="module")
def files(tmp_path_factory, request):
    folder = examples.write_files(tmp_path_factory.mktemp("reader"), MANUAL, request)
    shutil.copytree(RELEASE / "examples", folder / "examples", dirs_exist_ok=True)
    (folder / "unsloth").mkdir()
    (folder / "unsloth" / "gemma-2-2b-it-bnb-4bit").symlink_to(RELEASE / "nf4")
    write_adapter(folder / "adapters" / "sql")
    return folder


def write_adapter(folder):
    folder.mkdir(parents=True)
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["up_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    layer, sizes = "base_model.model.model.layers.0.mlp.up_proj", checkpoints.SIZES
    shapes = {"A": (1, sizes["hidden_size"]), "B": (sizes["intermediate_size"], 1)}
    tensors = {f"{layer}.lora_{k}.weight": np.ones(shapes[k], np.float32) for k in shapes}
    save_file(tensors, folder / "adapter_model.safetensors")


@pytest.mark.parametrize("page", [page for page in PYTHON if PYTHON[page]])
def test_python_examples_run(page, reader):  # noqa: F811
    reader.run_python(page, PYTHON[page])


@pytest.mark.slow
@pytest.mark.parametrize(("page", "variables", "words"), examples.command_cases(PAGES))
def test_commands_run(page, variables, words, reader):  # noqa: F811
    reader.run_command(page, variables, words)


@pytest.mark.parametrize("name", sorted(path.name for path in RELEASE.glob("examples/*.py")))
def test_example_programs_run(name, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(f"examples/{name}", run_name="__main__")
    assert capsys.readouterr().out.strip()


def test_the_example_plug_in_gives_the_same_logprobs(reader):  # noqa: F811
    reader.run_python("adding-a-model", PYTHON["docs/adding-a-model.md"])  # This registers it.
    theirs = json.loads((RELEASE / "logprobs.json").read_text())["patchwork"]
    ours = running.logprobs(running.INPUTS / "patchwork", "<picture>")
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_extras_and_make_s_targets_are_still_there():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set() < set(re.findall(r'"\.\[(\w+)]"', MANUAL)) <= {*extras["optional-dependencies"]}
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set() < set(re.findall(r"^make (\w+)", MANUAL, re.M)) <= {*targets}


@pytest.mark.parametrize("script", sorted(set(re.findall(r"python (benchmarks/\S+)", MANUAL))))
def test_a_benchmark_that_has_moved_is_in_the_changelog(script):
    is_there = any(path.is_file() for path in (ROOT / script, ROOT / script / "__main__.py"))
    assert is_there or f"`{Path(script).name}`" in (ROOT / "CHANGELOG.md").read_text()
