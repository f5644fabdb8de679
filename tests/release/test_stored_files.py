"""The checkpoints and the benchmarks' results that each release wrote still open.

A failure here is a broken promise: mend the product, and never the release's folder.
"""

import json
import shutil
from pathlib import Path

import pytest

from foveal.cli import main
from release import running

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/logprobs.json"))
CHECKPOINTS = [path.parent for folder in RELEASES for path in sorted(folder.glob("*/config.json"))]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    """The test runs beside a copy of the inputs, and of what the release made of them."""
    for source in (running.INPUTS, request.param):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = shutil.copytree(running.INPUTS, tmp_path_factory.mktemp("server") / "inputs")
    with running.server(folder) as (url, _):
        yield url


def shape(value, path=""):
    """The path and the type of every value in some JSON."""
    if isinstance(value, list):
        return {f"{path}: list"}.union(*(shape(item, f"{path}[]") for item in value))
    if isinstance(value, dict):
        return {f"{path}: dict"}.union(*(shape(v, f"{path}.{k}") for k, v in value.items()))
    # A later release may fill in what was null.
    return {path} if value is None else {path, f"{path}: {type(value).__name__}"}


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda path: "/".join(path.parts[-2:]))
def test_a_quantized_checkpoint_gives_the_same_logprobs(folder):
    theirs = json.loads(folder.with_name("logprobs.json").read_text())[folder.name]
    assert running.logprobs(folder) == pytest.approx(theirs, abs=1e-4)


def test_a_half_finished_job_resumes(release):
    def by_id(path):
        return {row["id"]: row for row in map(json.loads, path.read_text().splitlines())}

    assert main(running.HALF_JOB) == 0
    kept = (release / "half.jsonl").read_text().rpartition("\n")[0]
    assert Path("half.jsonl").read_text().startswith(kept)
    new, old = by_id(Path("half.jsonl")), by_id(release / "finished.jsonl")
    assert new.keys() == old.keys()
    for id_, row in old.items():
        assert shape(row) <= shape(new[id_])
        assert [new[id_].get(key) for key in ("text", "digest")] == [row.get("text"), row["digest"]]


def test_a_serving_result_is_appended_to_and_keeps_its_keys(release, url):
    assert main([*running.SERVING_BENCHMARK, "--base-url", url]) == 0
    old, new = Path("serve.json").read_text().splitlines(keepends=True)
    assert old == (release / "serve.json").read_text()
    assert shape(json.loads(old)) <= shape(json.loads(new))


@pytest.mark.parametrize("name", running.OFFLINE_BENCHMARKS)
def test_an_offline_result_keeps_its_keys(release, name):
    arguments = running.OFFLINE_BENCHMARKS[name]
    assert main(["bench", name, *arguments, "--output-json", "new.json"]) == 0
    old, new = (json.loads(p.read_text()) for p in (release / f"{name}.json", Path("new.json")))
    assert shape(old) <= shape(new)
    assert new["format_version"] == old["format_version"]
