"""The accuracy benchmark: its documents, its arithmetic, and its guards."""

import json
import random
import sys

import pytest
import yaml
from PIL import Image, ImageDraw

from benchmarks import accuracy
from benchmarks.__main__ import run
from benchmarks.accuracy import documents, table
from benchmarks.accuracy.harness import NAME, Sample, evaluate, write_task
from benchmarks.common.workloads import VLM
from foveal import LLM
from foveal.errors import FovealError
from support.engines import client_of

# Logs its samples as lmms-eval does, and exits with 0 whatever happens. It fails at one document.
FAKE_HARNESS = """#!{python}
import json, pathlib, sys
flags = dict(zip(sys.argv[4::2], sys.argv[5::2]))
start, out = int(flags["--offset"]), pathlib.Path(flags["--output_path"], "model")
out.mkdir(parents=True)
with (out / "date_samples_task.jsonl").open("w") as file:
    for index in range(start, start + int(flags["--limit"])):
        record = {{"doc_id": index, "filtered_resps": "a", "anls": {anls}}}
        record["token_counts"] = [{{"input_tokens": 9}}]
        if index == 3:
            {fault}
        print(json.dumps(record), file=file)
"""


def test_a_document_depends_on_its_seed_and_index_alone():
    first = documents.document(0, 7)
    others = [documents.document(1, 7), documents.document(0, 8)]
    assert documents.document(0, 7) == first
    assert all(other.image != first.image for other in others)


def test_a_question_names_the_one_place_that_has_its_answer():
    for seed in range(200):
        contents = documents.invent(rng := random.Random(seed))
        question, answer = documents.ask(contents, rng)
        places = [*contents.fields.items()] + [
            (f"{column} of {row[0]}", cell)
            for row in contents.rows
            for column, cell in zip(documents.COLUMNS, row, strict=True)
        ]
        assert [cell for name, cell in places if f"the {name.lower()}?" in question] == [answer]


def test_the_answer_is_printed_and_no_text_overlaps_or_leaves_the_page(monkeypatch):
    printed = []

    def record(draw, place, text, ink, font):
        printed.append((text, draw.textbbox(place, text, font)))

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record)
    monkeypatch.setattr(documents, "_scanned", lambda page, rng: page)
    for index in range(40):
        printed.clear()
        answer = documents.document(0, index).answer
        assert any(text.rpartition(": ")[2] == answer for text, _ in printed)
        for number, (_, (left, top, right, bottom)) in enumerate(printed):
            assert right < documents.PAGE[0] - 20 and bottom < documents.PAGE[1] - 20
            assert not any(
                left < b[2] and b[0] < right and top < b[3] and b[1] < bottom
                for _, b in printed[:number]
            )


def test_the_task_holds_each_page_with_its_answer(tmp_path):
    write_task(tmp_path / "task", 5, 2)
    config = yaml.safe_load((tmp_path / "task" / f"{NAME}.yaml").read_text())
    split = tmp_path / config["dataset_kwargs"]["data_dir"] / config["test_split"]
    _, record = map(json.loads, (split / "metadata.jsonl").read_text().splitlines())
    image, question, answer = documents.document(5, 1)
    assert (record["question"], record[config["doc_to_target"]]) == (question, [answer])
    assert Image.open(split / record["file_name"]).tobytes() == image.tobytes()


@pytest.mark.real
def test_a_page_is_five_views():
    prompts = client_of(LLM(VLM)).prompts
    size = {"size": {"longest_edge": accuracy.LONGEST_EDGE}}
    page = {"prompt": "<image>", "multi_modal_data": {"image": documents.document(0, 0).image}}
    [placed] = prompts.from_prompt(page, size).media
    assert (len(placed.item.views), placed.num_embeddings) == (5, 320)


def test_differences_are_paired_over_the_documents_that_both_have():
    reference = {0: Sample("a", 1, 9), 1: Sample("b", 0, 9), 2: Sample("c", 0.5, 9)}
    ours = {2: Sample("c", 0.5, 9), 1: Sample("B", 0.5, 9), 3: Sample("d", 0.5, 9)}
    assert table({"theirs": reference, "ours": ours, "none": {}}, "theirs").splitlines()[2:] == [
        "| theirs | 3 | 0.5000 ± 0.2887 |  |  |",
        "| ours | 3 | 0.5000 ± 0.0000 | +0.2500 ± 0.2500 | 1 of 2 |",
    ]


def test_prompts_of_other_lengths_are_not_compared():
    with pytest.raises(FovealError, match="different lengths"):
        table({"a": {0: Sample("", 0, 9)}, "b": dict.fromkeys((0, 1), Sample("", 0, 8))}, "a")


def fake_harness(folder, anls, fault):
    (path := folder / "python").write_text(
        FAKE_HARNESS.format(python=sys.executable, anls=anls, fault=fault)
    )
    path.chmod(0o755)
    return path


def test_a_failed_request_is_not_scored_as_a_wrong_answer(tmp_path):
    python = fake_harness(tmp_path, 0, "record['filtered_resps'] = '[LMMS_EVAL_REQUEST_FAILED]'")
    with pytest.raises(FovealError, match="a request failed"):
        evaluate(python, tmp_path, "", 1, range(4), tmp_path / "part.jsonl")
    assert not (tmp_path / "part.jsonl").exists()


def test_only_an_unfinished_part_runs_again(vision_folder, tmp_path, monkeypatch, capsys):
    python = fake_harness(tmp_path, anls=1, fault="sys.exit()")
    flags = f"--harness {python} --out {tmp_path} --run bf16 --documents 4 --threads 1"
    monkeypatch.setattr(accuracy, "PART", 2)
    monkeypatch.setattr(accuracy, "LONGEST_EDGE", 48)
    monkeypatch.chdir(tmp_path)
    (tmp_path / VLM).parent.mkdir()
    (tmp_path / VLM).symlink_to(vision_folder)
    with pytest.raises(FovealError, match="did not finish"):
        run(["accuracy", *flags.split()])
    fake_harness(tmp_path, anls=0, fault="pass")
    run(["accuracy", *flags.split()])
    assert "| bf16 | 4 | 0.5000 " in capsys.readouterr().out
