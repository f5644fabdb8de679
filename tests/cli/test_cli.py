"""`foveal chat`, and the flags and help of every command."""

import io
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from foveal import SamplingParams
from foveal.cli import chat as command
from foveal.cli import main
from foveal.flags import engine_options
from foveal.options import EngineOptions
from foveal.version import COMMIT, __version__
from support.helpers import chat, picture, user

ROOT = Path(__file__).parents[2]


@pytest.fixture
def photo(tmp_path):
    picture().save(tmp_path / "my photo.png")
    return str(tmp_path / "my photo.png")


@pytest.fixture
def run(vision_folder, capsys):
    def run(*words):
        status = main(["chat", str(vision_folder), "--max-tokens", "6", *words])
        return status, *capsys.readouterr()

    return run


def reply(llm, messages, temperature=0):
    params = SamplingParams(temperature=temperature, max_tokens=6)
    return chat(llm, messages, params).outputs[0].text.lstrip()


def test_one_question_about_images(run, vlm, photo):
    status, out, err = run("--image", photo, "--image", photo, "The cat?")
    assert (status, out) == (0, reply(vlm, user(picture(), picture(), "The cat?")) + "\n")
    assert "cut off" in err


def test_temperature_turns_sampling_on(run, vlm):
    sampled = reply(vlm, user("x"), temperature=1.5)
    assert run("x", "--temperature", "1.5")[1] == sampled + "\n" != run("x")[1]


def test_a_conversation_remembers_until_cleared(run, vlm, photo, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image '{photo}'\none\n\ntwo\n/clear\nthree\n"))
    system = [{"role": "system", "content": "Be brief."}]
    first = [*system, *user(picture(), "one")]
    second = [*first, {"role": "assistant", "content": reply(vlm, first)}, *user("two")]
    expected = "".join(reply(vlm, turn) + "\n" for turn in (first, second, system + user("three")))
    assert run("--system-prompt", "Be brief.")[:2] == (0, expected)


def test_at_a_terminal_an_error_does_not_end_the_conversation(run, vlm, monkeypatch):
    terminal = io.StringIO("/image missing.png\n" + "x" * 2000 + "\none\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", terminal)
    status, out, err = run()
    assert (status, out) == (0, reply(vlm, user("one")) + "\n")
    assert "missing.png" in err
    assert "max_model_len" in err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--image", "missing.png"], "missing.png: it cannot be read: No such file"),
        (["--temperature", "9"], "temperature must be at most 2"),
        (["-pp", "2"], "pipeline_parallel_size=2 is not supported"),
        (["-dp", "2"], "data_parallel_size must be 1"),
        (["--max_model_len", "4"], "max_model_len is 4"),
    ],
)
def test_an_error_is_one_line(run, words, cause):
    status, out, err = run(*words, "x")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("--max_model_len=1K --max-num-seqs 2k", {"max_model_len": 1024, "max_num_seqs": 2000}),
        ("--max-model-len -1", {"max_model_len": "auto"}),
        ("--no-enable_prefix_caching --trust-remote-code", {"enable_prefix_caching": False}),
        ("--enforce-eager", {"enforce_eager": True}),
        ('--limit-mm-per-prompt {"image":4}', {"limit_mm_per_prompt": {"image": 4}}),
        (
            "--mm_processor_kwargs.size.longest_edge 512 --mm-processor-kwargs.do_resize=false",
            {"mm_processor_kwargs": {"size": {"longest_edge": 512}, "do_resize": False}},
        ),
    ],
)
def test_vllm_s_spellings(words, options):
    arguments = command.parser().parse(["m", *words.split(), "why_not?"])
    assert engine_options(arguments) == EngineOptions("m", **options)
    assert arguments.question == "why_not?"


@pytest.mark.parametrize(
    ("words", "status", "shown"),
    [
        ("", 2, "serve serve models through .* APIs chat ask"),
        ("--port=1 serve", 2, "the command must come first"),
        ("bench", 2, "limits Measures the most"),
        ("chat m --temprature 1 x", 2, "--temprature is not a flag; did you mean --temperature?"),
        ("chat m what is this", 2, "'is' has no place; put the question in quotes"),
        ("bench serve --num_prompt=1", 2, "did you mean --num-prompts?"),
        ("serve m --trust-remot-code", 2, "did you mean --trust-remote-code?"),  # Not in --help.
        ("serve m --limit-mm-per-prompt image=4", 2, "'image=4' is not a JSON object, such as"),
        ("batch m i -o o --retry-error", 2, "did you mean --retry-errors?"),
        ("bench serve --help", 0, r"--random-input-len.*--input-len N [^(]*\(default: 1024\)"),
        ("serve --api-key key m", 2, "MODEL is missing; put it before the flags"),
        ("serve --help", 0, r"--no-public-media-only [^(]*\(default: on\)"),
        ("bench latency --help", 0, r"--no-enable-prefix-caching [^(]*\(default: off\)"),
    ],
)
def test_help_and_slips_in_a_command(capsys, words, status, shown):
    with pytest.raises(SystemExit) as raised:
        main(words.split())
    assert raised.value.code == status
    assert re.search(shown, " ".join("".join(capsys.readouterr()).split()))


def test_a_benchmark_s_flags_are_read_without_heavy_modules():
    script = (
        "import sys; sys.modules.update(numpy=None, PIL=None, h11=None, tokenizers=None);"
        "from foveal.cli import main; main(['bench', 'serve', '--help'])"
    )
    assert b"--goodput KEY:VALUE" in subprocess.check_output([sys.executable, "-c", script])


def test_an_answer_is_printed_in_any_locale(run, vlm, monkeypatch):
    expected = reply(vlm, user("x")) + "\n"
    assert not expected.isascii()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(out := io.BytesIO(), "ascii"))
    assert (run("x")[0], out.getvalue()) == (0, expected.encode("ascii", "replace"))


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="a build without git has no commit")
def test_the_version_is_the_project_s_and_names_a_commit(capsys):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools_scm"]
    assert __version__ == settings["fallback_version"]
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith(f"foveal {__version__}+g{COMMIT}")
    subprocess.run(["git", "cat-file", "commit", COMMIT], cwd=ROOT, check=True, capture_output=True)
