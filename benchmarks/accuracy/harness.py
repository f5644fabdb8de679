"""Runs lmms-eval on a part of the task, and reads the samples that it logs."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from benchmarks.accuracy.task import NAME
from benchmarks.common.workloads import VLM
from foveal.errors import FovealError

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
