"""The documents as a task of lmms-eval, with the prompt and the metric of its DocVQA."""

import json
import tempfile
from pathlib import Path

import yaml

from benchmarks.accuracy.documents import document

NAME = "synthetic_documents"
INSTRUCTION = "Answer the question using a single word or phrase."


def write_task(folder: Path, seed: int, count: int) -> None:
    """The folder appears whole, so a run that was cut short leaves no part of a task."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "task")
        _write_pages(draft / "pages" / "test", seed, count)
        (draft / f"{NAME}.yaml").write_text(yaml.safe_dump(_config(folder / "pages")))
        draft.rename(folder)


def _write_pages(folder: Path, seed: int, count: int) -> None:
    folder.mkdir(parents=True)
    with (folder / "metadata.jsonl").open("w") as metadata:
        for index in range(count):
            image, question, answer = document(seed, index)
            image.save(folder / (name := f"{index:05}.png"), compress_level=1)
            record = {"file_name": name, "question": question, "answers": [answer]}
            print(json.dumps(record), file=metadata)


def _config(pages: Path) -> dict[str, object]:
    return {
        "task": NAME,
        "dataset_path": "imagefolder",
        "dataset_kwargs": {"data_dir": str(pages.absolute())},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_visual": "image",
        "doc_to_text": "{{question}}\n" + INSTRUCTION,
        "doc_to_target": "answers",
        "generation_kwargs": {"max_new_tokens": 32, "temperature": 0, "do_sample": False},
        "metric_list": [{"metric": "anls", "aggregation": "mean", "higher_is_better": True}],
    }
