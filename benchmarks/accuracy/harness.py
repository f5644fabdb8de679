"""Writes the documents as a task of lmms-eval, runs a part of it, and reads the samples logged."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.accuracy.documents import document
from benchmarks.common.workloads import VLM
from foveal.errors import FovealError

NAME = "synthetic_documents"
INSTRUCTION = "Answer the question using a single word or phrase."
CLIENT = "api_key=none,httpx_trust_env=False,max_retries=1"
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
}
FAILED = "[LMMS_EVAL_"  # It scores a failed request as a wrong answer that starts like this.


class Sample(NamedTuple):
    text: str
    anls: float
    prompt_tokens: int


def write_task(folder: Path, seed: int, count: int) -> None:
    """With the prompt and the metric of DocVQA. The folder appears whole or not at all."""
    config = {
        "task": NAME,
        "dataset_path": "imagefolder",
        "dataset_kwargs": {"data_dir": str(folder.absolute() / "pages")},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_visual": "image",
        "doc_to_text": "{{question}}\n" + INSTRUCTION,
        "doc_to_target": "answers",
        "generation_kwargs": {"max_new_tokens": 32, "temperature": 0, "do_sample": False},
        "metric_list": [{"metric": "anls", "aggregation": "mean", "higher_is_better": True}],
    }
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (pages := Path(scratch, "task/pages/test")).mkdir(parents=True)
        with (pages / "metadata.jsonl").open("w") as metadata:
            for index in range(count):
                image, question, answer = document(seed, index)
                image.save(pages / (name := f"{index:05}.png"), compress_level=1)
                record = {"file_name": name, "question": question, "answers": [answer]}
                print(json.dumps(record), file=metadata)
        Path(scratch, f"task/{NAME}.yaml").write_text(yaml.safe_dump(config))
        Path(scratch, "task").rename(folder)


def evaluate(python: Path, task: Path, url: str, at_once: int, indices: range, part: Path) -> None:
    """Writes `part` only if every request was answered."""
    scratch, log = part.with_suffix(""), part.with_suffix(".log")
    shutil.rmtree(scratch, ignore_errors=True)
    flags = {
        "model": "openai",
        "model_args": f"model={VLM},base_url={url}/v1,num_concurrent={at_once},{CLIENT}",
        "include_path": task,
        "tasks": NAME,
        "offset": indices.start,
        "limit": len(indices),
        "output_path": scratch,
    }
    command = [python, "-m", "lmms_eval", "--log_samples"]
    command += [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    cache = {"LMMS_EVAL_DATASETS_CACHE": str(task / "cache")}
    with log.open("wb") as output:
        subprocess.run(command, stdout=output, stderr=output, env=os.environ | OFFLINE | cache)
    # Its exit status is 0 after most errors.
    logged = next(scratch.rglob("*_samples_*.jsonl"), None)
    if logged is None or sorted(samples := read_samples(logged)) != list(indices):
        raise FovealError(f"lmms-eval did not finish: see {log}")
    if any(sample.text.startswith(FAILED) for sample in samples.values()):
        raise FovealError(f"a request failed: see {log}")
    logged.rename(part)


def read_samples(*paths: Path) -> dict[int, Sample]:
    records = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    return {
        record["doc_id"]: Sample(
            record["filtered_resps"], record["anls"], record["token_counts"][0]["input_tokens"]
        )
        for record in records
    }
