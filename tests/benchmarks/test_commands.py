"""Every benchmark imports, and those that can run at toy size do, so that none rots unseen."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import compare, error, large_inputs
from benchmarks.__main__ import MODULES, run
from benchmarks.common import checkpoints, measuring, workloads
from benchmarks.common.workloads import LARGER_LM, LM, VLM
from foveal import LLM, FovealError, InputError
from support import gguf_llama, random_qwen
from support.checkpoints import VISION_TEMPLATE, save_llama
from support.helpers import generate, slow
from support.scripted import save_scripted

ROOT = Path(__file__).parents[2]
# The workloads need SmolLM2's vocabulary and context.
DECODER = {"vocab_size": 49_152, "max_position_embeddings": 8192}
DECODER |= {"hidden_size": 32, "num_attention_heads": 2, "head_dim": 16, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def toy_folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("toy"), **DECODER)


@pytest.fixture
def rows(toy_folder, vision_folder, tmp_path, monkeypatch, capfd):
    """Runs a command where the hub's names are toy models' folders, and gives its table's cells."""
    monkeypatch.chdir(tmp_path)
    Path(LM).parent.mkdir()
    for name, folder in {LM: toy_folder, LARGER_LM: toy_folder, VLM: vision_folder}.items():
        Path(name).symlink_to(folder)

    def table(command, *more):
        run([*command.split(), *map(str, more)])
        lines = capfd.readouterr().out.splitlines()
        if not lines[0].startswith("|"):
            return lines
        header, _, *body = (line[2:-2].split(" | ") for line in lines)
        assert all(len(cells) == len(header) and "nan" not in cells for cells in body)
        return body

    return table


def test_every_command_imports_from_the_root_alone():
    """pytest has tests/ on its path, which would hide an import that needs it."""
    script = """
import importlib, sys
import benchmarks.race

assert not {"safetensors", "tests", "torch"} & sys.modules.keys(), "make bench has a bare install"
from benchmarks.__main__ import MODULES
from benchmarks.common import checkpoints, random_quantized

checkpoints.savers()
for module in map(importlib.import_module, MODULES.values()):
    assert module.parser.format_help() and callable(module.main)
"""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=env, check=True)


def test_the_help_lists_the_commands_and_imports_none():
    command = [sys.executable, "-X", "importtime", "-m", "benchmarks", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert re.findall(r"(?m)^    (\S+)\s+[A-Z]", done.stdout) == [*MODULES]
    assert {"race", "compare", "error", "full-size"} < MODULES.keys()
    assert "numpy" not in done.stderr


def test_turns_go_back_and_forth():
    order = []
    results = measuring.in_turns(lambda side, n: order.append(side) or f"{side}{n}", "ab", 3)
    assert (order, results) == ([*"abbaab"], [["a0", "a1", "a2"], ["b0", "b1", "b2"]])


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ("compare failing-drafts lora kv-cache --rounds 1", 5),
        ("compare draft-model", 3),
        slow("compare http --rounds 1", 1),
        slow("compare ready chat batch --baseline=--no-screened-head --rounds 1", 5),
        slow("decode-rows bf16 --rounds 1", 1),
        slow("host-step --sequences 2 --rounds 1 --device-ms 1", 2),
        slow("prefixes --tokens 300 --rounds 1", 2),
        slow("scaling --rounds 1", 3),
        slow("sweep schema start --rounds 1 --seconds 0", 3),
        ("tool-use", 22),
    ],
)
def test_a_command_runs_at_toy_size(rows, command, count):
    assert len(rows(command)) == count


@pytest.mark.slow
def test_a_race_can_be_reported_again(rows):
    table = rows("race --workload chat --rounds 1")
    assert any(line.startswith("| chat, per token (ms) | 1 |") for line in table)
    assert rows("race --report build/comparison/results.json") == table


def test_an_option_that_changes_the_answer_fails(rows):
    llms = [LLM(LM), LLM(LM, quantization="bitsandbytes")]
    with pytest.raises(FovealError, match="the answer has changed"):
        compare.decode("NF4", llms, [1, 2, 3], rounds=1)


@pytest.mark.parametrize("words", ["compare chat", "compare lora --baseline=-qfp8"])
def test_a_baseline_goes_with_workloads_only(words):
    with pytest.raises(InputError, match="--baseline"):
        run(words.split())


def test_the_error_is_taken_at_the_reference_s_top_tokens(capsys):
    exact = np.log([[0.3, 0.25, 0.2, 0.1, 0.1, 0.05]] * 2)
    found = np.log([[0.3, 0.25, 0.2, 0.1, 0.1, 0.05], [0.05, 0.25, 0.2, 0.1, 0.1, 0.3]])
    error.report("model", "engine", exact, found)
    cells = f"{np.log(6) / 10:.3f} | {0.25 * np.log(6) / 2:.4f} | 50%"
    assert capsys.readouterr().out == f"| model | engine | 2 | {cells} |\n"


def test_foveal_and_transformers_read_an_answer_alike(vision_folder):
    llm = LLM(vision_folder, dtype="float32", max_logprobs=-1)
    texts = [error.answered(llm, text, 3) for text in error.questions(VLM)[:2]]
    theirs = error.by_transformers(str(vision_folder), "float32", texts)
    np.testing.assert_allclose(error.by_foveal(llm, texts), theirs, atol=1e-4)
    assert theirs.argmax(axis=1).tolist() == [id_ for text in texts for id_ in text.answer]


@pytest.mark.slow
def test_an_engine_s_own_answers_are_scored_over_http(rows, vision_folder):
    """A random model would soon write a token that has no text."""
    Path(VLM).unlink()
    save_scripted(vision_folder, Path(VLM), VISION_TEMPLATE, [[":", "One", "Two"]])
    *_, rounded, exact = rows("error peers --variant", "exact: --dtype float32")
    assert exact[1:4] == ["Foveal-exact", "6", "0.000"] and float(rounded[3]) > 0


@pytest.mark.slow
def test_fewer_bits_have_a_larger_error(rows, text_folder):
    Path(LM).unlink()
    Path(LM).symlink_to(text_folder)
    errors = [float(cells[3]) for cells in rows("error quantization w8a16 bitsandbytes")]
    assert 0 < errors[0] < errors[1] and 0 < errors[2] < errors[3]


def test_rounded_inputs_add_to_a_gguf_file_s_error(rows, tmp_path):
    (source := tmp_path / "source").mkdir()
    gguf_llama.write_llama(save_llama(source, **gguf_llama.SIZES), file := tmp_path / "a.gguf")
    rounded, exact = rows("error gguf", file)
    assert rounded[2] == "160" and float(rounded[3]) > float(exact[3])


@pytest.mark.parametrize("name", workloads.RANDOM_QUANTIZED)
def test_a_random_quantized_model_runs(name, tmp_path, monkeypatch):
    shape = workloads.QUANTIZED[name]
    sizes = {"layers": 1, "width": 256, "inner": 256, "heads": 2, "kv_heads": 1, "vocabulary": 320}
    small = shape._replace(**sizes, experts=min(shape.experts, 8))
    monkeypatch.setitem(workloads.QUANTIZED, name, small)
    monkeypatch.setattr(checkpoints, "in_new_process", lambda function, *values: function(*values))
    output = generate(LLM(checkpoints.locate(name, tmp_path), max_model_len=16), [5, 6])
    assert np.isfinite(output.outputs[0].cumulative_logprob)


@pytest.mark.slow
def test_full_size_and_many_cores_take_the_checkpoints_that_are_kept(rows, toy_folder):
    (kept := Path("build/checkpoints")).mkdir(parents=True)
    (kept / "gemma-2-2b").symlink_to(toy_folder)
    [cells] = rows("full-size --model gemma-2-2b --nf4 saved")
    assert float(cells[4].removesuffix(" GB")) > 0
    (kept / "qwen3-vl-4b").mkdir()
    text = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3}
    tower = {"depth": 3, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
    tower["deepstack_visual_indexes"] = [0]
    random_qwen.save_qwen3_vl(kept / "qwen3-vl-4b", text, tower)
    shares = [int(cells[-1][:-1]) for cells in rows("many-cores --cores 4 --rounds 1")]
    assert len(shares) == 3 and all(25 <= share <= 100 for share in shares)


@pytest.mark.slow
def test_large_inputs_run_at_toy_size(rows, monkeypatch):
    for name, value in {"PHOTOS": 2, "PHOTO_SIZE": (80, 60), "JOBS": 2, "WATCH_SECONDS": 1}.items():
        monkeypatch.setattr(large_inputs, name, value)
    monkeypatch.setattr(large_inputs, "in_new_process", lambda function, path: function(path))
    job, _, stream, exits = rows("large-inputs photos stream exits")
    assert "status 0" in job and "longest wait" in stream and exits.endswith("{0: 2}")
