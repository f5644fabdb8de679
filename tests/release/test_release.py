"""Programs written against a release keep working, and the files that it wrote still open.

A failure here is a broken promise: mend the product, and never the release's folder.
"""

import json
import shutil
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import foveal
from release import surface


@pytest.fixture(
    scope="module",
    params=sorted(Path(__file__).parent.glob("*/surface.json")),
    ids=lambda path: path.parent.name,
)
def release(request):
    return request.param.parent


@pytest.fixture(scope="module")
def facts(release):
    return json.loads((release / "surface.json").read_text())


@pytest.fixture(scope="module")
def work(release, tmp_path_factory):
    """The inputs, and what the release made of them."""
    folder = tmp_path_factory.mktemp("release")
    for source in (surface.INPUTS, release):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    return folder


@pytest.fixture(scope="module")
def server(work):
    with surface.server(work) as started:
        yield started


def takes_every_call(new, old):
    """Whether arguments that suit the `old` parameters mean the same to the `new` ones."""
    by_place = [p for p in old if not p.startswith("*")]
    later = [p.removeprefix("*") for p in new[len(by_place) :]]
    by_name = [p.removeprefix("*") for p in old[len(by_place) :]]

    def same(now, then):
        return now == then or ("=" not in then and now.startswith(f"{then}="))

    added = [now for now in later if not any(same(now, then) for then in by_name)]
    return (
        len(new) >= len(by_place)
        and all(map(same, new, by_place))
        and len(later) - len(added) == len(by_name)
        and all("=" in p or p.startswith(("*", "...")) for p in added)
    )


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("a b=1 *c=2", True),
        ("a=0 b=1 d=3 c=2 **more", True),
        ("a b=1", False),
        ("a b=2 *c=2", False),
        ("b=1 a=0 *c=2", False),
        ("a *b=1 *c=2", False),
        ("a b=1 *c=2 *d", False),
    ],
)
def test_the_comparison_of_parameters_tells_a_break(new, is_kept):
    assert takes_every_call(new.split(), ["a", "b=1", "*c=2"]) == is_kept


def test_every_name_imports_and_takes_its_arguments(facts):
    for module, old in facts["names"].items():
        new = {}
        for name in (path for path in old if "." not in path):
            new |= surface.describe(module, name)
        assert sorted(old.keys() - new.keys()) == [], module
        changed = [p for p in old if old[p] is not None and not takes_every_call(new[p], old[p])]
        assert changed == [], module


def test_every_keyword_is_taken(facts, work):
    keywords = facts["keywords"]
    tokenizer = foveal.LLM(work / "model", **keywords["LLM"]).get_tokenizer()
    assert [name for name in facts["tokenizer"] if not hasattr(tokenizer, name)] == []
    given = keywords["LLM"] | keywords["run_batch"] | {"max_tokens": 1}
    [row] = foveal.run_batch(work / "model", [{"prompt": "The cat"}], **given)
    assert row["usage"]["completion_tokens"] == 1


def test_every_flag_is_taken(facts, capsys):
    [script] = entry_points(group="console_scripts", name="foveal")
    for command, flags in facts["flags"].items():
        # The unknown flag at the end stops the command, and must be all that it complains of.
        with pytest.raises(SystemExit):
            script.load()(" ".join([command, *flags, "--zzz"]).split())
        complaint = capsys.readouterr().err.splitlines()[-1]
        assert "--zzz" in complaint
        assert {flag.split()[0] for flag in flags}.isdisjoint(complaint.split()), complaint


def test_vllm_s_older_command_starts_the_server():
    command = [sys.executable, "-m", "foveal.entrypoints.openai.api_server", "--help"]
    assert b"--served-model-name" in subprocess.run(command, capture_output=True).stdout


def test_every_route_takes_its_fields_and_gives_its_own(facts, server):
    url, log = server
    for *request, old in facts["replies"]:
        assert sorted(set(old) - surface.reply_shape(url, *request)) == [], request
    assert "unknown field" not in log.read_text()


def test_the_example_plug_in_gives_the_same_logprobs(facts, work):
    script = (
        "import foveal, surface; foveal.register_model('PatchworkForCausalLM', 'patchwork:FAMILY');"
        "print(surface.logprobs('patchwork', '<picture>'))"
    )
    shutil.copy(surface.__file__, work)
    shutil.copytree(surface.INPUTS, work / "inputs")
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=work)
    assert json.loads(printed) == pytest.approx(facts["logprobs"]["patchwork"], abs=1e-4)


def test_a_quantized_checkpoint_gives_the_same_logprobs(facts, release):
    ours = surface.logprobs(release / "nf4", "<image>")
    assert ours == pytest.approx(facts["logprobs"]["nf4"], abs=1e-4)


def test_a_half_finished_job_resumes(release, work):
    def by_id(path):
        return {row["id"]: row for row in map(json.loads, path.read_text().splitlines())}

    surface.run(work, *surface.JOB)
    kept = (release / "rows.jsonl").read_text().rpartition("\n")[0]
    assert (work / "rows.jsonl").read_text().startswith(kept)
    new, old = by_id(work / "rows.jsonl"), by_id(release / "finished.jsonl")
    assert new.keys() == old.keys()
    for id_, row in old.items():
        assert surface.shape(row) <= surface.shape(new[id_])
        assert [new[id_].get(key) for key in ("text", "digest")] == [row.get("text"), row["digest"]]


def test_a_serving_result_is_appended_to_and_keeps_its_keys(release, work, server):
    surface.run(work, *surface.SERVING_BENCHMARK, "--base-url", server[0])
    old, new = (work / "serve.json").read_text().splitlines(keepends=True)
    assert old == (release / "serve.json").read_text()
    assert surface.shape(json.loads(old)) <= surface.shape(json.loads(new))


@pytest.mark.parametrize("name", surface.OFFLINE_BENCHMARKS)
def test_an_offline_result_keeps_its_keys(release, work, name):
    arguments = surface.OFFLINE_BENCHMARKS[name]
    surface.run(work, "bench", name, *arguments, "--output-json", "new.json")
    old, new = (json.loads(p.read_text()) for p in (release / f"{name}.json", work / "new.json"))
    assert surface.shape(old) <= surface.shape(new)
    assert new["format_version"] == old["format_version"]
