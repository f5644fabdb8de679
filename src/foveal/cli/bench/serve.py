"""`foveal bench serve`."""

import argparse
import math
import re
import sys
import time
from pathlib import Path
from typing import Any

from foveal.bench import figures
from foveal.bench.datasets import open_dataset
from foveal.bench.options import Load, Reporting, Sampling, Saving, Server
from foveal.bench.report import ResultFile, report
from foveal.bench.serving import Benchmark, first_model
from foveal.errors import InputError, ModelError
from foveal.flags import options_from
from foveal.hub import download as hub
from foveal.hub.layout import Layout
from foveal.prompts.tokenizer import Tokenizer, load_tokenizer
from foveal.version import __version__


def serve(arguments: argparse.Namespace) -> None:
    server, load = options_from(arguments, Server), options_from(arguments, Load)
    sampling, saving = options_from(arguments, Sampling), options_from(arguments, Saving)
    shown = options_from(arguments, Reporting)
    dataset = open_dataset(load, vars(arguments))
    if dataset.has_media and not server.chat:
        raise InputError("a dataset with images needs --backend openai-chat")
    if load.dataset_name != "custom":
        sampling.ignore_eos = True

    name = model = server.model
    if model is None:
        name, model = first_model(server, load.ready_check_timeout_sec)
    settings = _settings(server, load, saving.label, model)
    empty = settings | figures.summary([], 1, shown.percentiles, {}) | figures.details([])
    if taken := saving.metadata.keys() & {"format_version", *empty}:
        raise InputError(f"--metadata cannot set {min(taken)}, which the result has already")
    file = ResultFile(_result_path(saving, settings), saving.append_result)

    tokenizer = _tokenizer(settings["tokenizer_id"], server.tokenizer_mode)
    request = {"model": server.served_model_name or name, **sampling.body()}
    benchmark = Benchmark(server, load, tokenizer, request, not shown.disable_tqdm)
    replies, duration = benchmark.run(dataset.samples(tokenizer, server.chat, load.seed))

    summary = figures.summary(replies, duration, shown.percentiles, shown.goodput_ms)
    result = settings | saving.metadata | summary
    print(*report(result, shown.metrics, shown.percentiles), sep="\n")
    if file.path:
        file.save(result | figures.details(replies) if saving.save_detailed else result)
        print(f"Saved in {file.path}", file=sys.stderr)


def _tokenizer(name: str, mode: str) -> Tokenizer:
    try:
        return load_tokenizer(hub.locate(name, weights=False, layout=Layout(tokenizer=mode)), mode)
    except ModelError as error:
        raise ModelError(f"no tokenizer was found (--tokenizer names one): {error}") from error


def _settings(server: Server, load: Load, label: str | None, model: str) -> dict[str, Any]:
    # JSON has no infinity, so vLLM writes it as text.
    pacing = {"request_rate": load.request_rate, "burstiness": load.burstiness}
    return {
        "foveal_version": __version__,
        "date": time.strftime("%Y%m%d-%H%M%S"),
        "backend": server.backend,
        "endpoint_type": server.backend,
        "label": label,
        "model_id": model,
        "tokenizer_id": server.tokenizer or model,
        "num_prompts": load.num_prompts,
        **{key: "inf" if value == math.inf else value for key, value in pacing.items()},
        "max_concurrency": load.max_concurrency,
    }


def _result_path(saving: Saving, settings: dict[str, Any]) -> Path | None:
    if not any(vars(saving).values()):
        return None
    parts = (
        saving.label or settings["backend"],
        f"{settings['request_rate']}qps",
        settings["max_concurrency"] and f"concurrency{settings['max_concurrency']}",
        Path(settings["model_id"]).name,
        settings["date"],
    )
    name = re.sub(r"[^\w.-]", "_", "-".join(filter(None, parts))) + ".json"
    return (saving.result_dir or Path()) / (saving.result_filename or name)
