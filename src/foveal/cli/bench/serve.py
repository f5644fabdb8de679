"""`foveal bench serve`."""

import argparse
import json
import math
import os
import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from foveal import __version__
from foveal.cli.bench.flags import add, add_dataset_flags, open_dataset
from foveal.cli.flags import flag, given
from foveal.errors import InputError, ModelError
from foveal.options import FORMATS
from foveal.utils import checks

if TYPE_CHECKING:
    from foveal.bench.client import Server
    from foveal.bench.result_file import ResultFile
    from foveal.prompts.tokenizer import Tokenizer

USAGE = "[flags]"
PURPOSE = "Times streamed requests to any OpenAI-compatible server."
SAMPLING_FLAGS = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "frequency_penalty": float,
    "presence_penalty": float,
    "repetition_penalty": float,
}
SAVING_FLAGS: dict[str, tuple[type, str]] = {
    "save_result": (bool, "under a name made of the settings and the date"),
    "save_detailed": (bool, "add each request's times, text and error"),
    "append_result": (bool, "add a line to the file"),
    "result_dir": (Path, "its folder"),
    "result_filename": (Path, "its name"),
    "label": (str, "starts the file's name, in place of the backend"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    pairs = {"nargs": "+", "action": "extend", "metavar": "KEY=VALUE"}
    server = partial(add, parser.add_argument_group("server", "A key is read from OPENAI_API_KEY."))
    backends = ("openai", "openai-chat", "vllm")
    server(
        "backend",
        str,
        "openai-chat sends chats, the others completions",
        aliases=["--endpoint-type"],
        choices=backends,
        default="openai",
    )
    server("host", str, "default: 127.0.0.1")
    server("port", int, "default: 8000")
    server("base_url", str, "in place of the host and port")
    server("endpoint", str, "default: /v1/completions or /v1/chat/completions")
    server("header", str, "more headers for every request", **pairs)
    server("insecure", bool, "accept any TLS certificate")
    server("model", str, "default: the first that the server lists")
    server("served_model_name", str, "the name in requests, if not the model's")
    server("tokenizer", str, "a folder or a name on the hub, if not the model")
    server("tokenizer_mode", str, choices=FORMATS, default="auto")
    server("trust_remote_code", bool, "has no effect: a checkpoint's code is never run")

    load = partial(add, parser.add_argument_group("load"))
    load("request_rate", float, "requests a second", default=math.inf)
    load("burstiness", float, "1 is Poisson, less is burstier, inf is even", default=1.0)
    load("max_concurrency", int, "the most requests in flight")
    load("num_warmups", int, "requests before the timed ones", default=0)
    load("ready_check_timeout_sec", float, "how long to wait for a first success", default=0)
    load("seed", int, "of the prompts and their times", default=0)
    add_dataset_flags(parser)

    request = partial(add, parser.add_argument_group("sampling", "Each is sent only if given."))
    for name, kind in SAMPLING_FLAGS.items():
        request(name, kind)
    request("ignore_eos", bool, "always on for the random datasets")
    request("extra_body", dict, "more fields for every request")

    report = partial(add, parser.add_argument_group("report"))
    report("percentile_metrics", str, "of ttft, tpot, itl and e2el", default="ttft,tpot,itl")
    report("metric_percentiles", str, "such as 50,90,99", default="99")
    report("goodput", str, "limits on ttft, tpot or e2el", **pairs | {"metavar": "METRIC:MS"})
    report("disable_tqdm", bool, "show no progress bar")

    saving = partial(add, parser.add_argument_group("result file", "Any of these saves one."))
    for name, (kind, meaning) in SAVING_FLAGS.items():
        saving(name, kind, meaning)
    saving("metadata", str, "more keys for the result", **pairs)


def run(arguments: argparse.Namespace) -> None:
    from foveal.bench import figures
    from foveal.bench.report import HEADINGS, report
    from foveal.bench.serving import Benchmark, Load, first_model

    chat = arguments.backend == "openai-chat"
    server = _server(arguments, chat)
    load = Load(**given(arguments, Load))
    dataset = open_dataset(arguments)
    if dataset.has_media and not chat:
        raise InputError("a dataset with images needs --backend openai-chat")
    sampling = _sampling(arguments)
    metrics = [metric.strip() for metric in arguments.percentile_metrics.split(",")]
    for metric in metrics:
        checks.one_of("--percentile-metrics", metric, HEADINGS)
    ranks = [
        _number("--metric-percentiles", p, 100) for p in arguments.metric_percentiles.split(",")
    ]
    goodput = _pairs("--goodput", arguments.goodput, ":")
    checks.mapping("--goodput", goodput, ("ttft", "tpot", "e2el"))
    goodput_ms = {metric: _number("--goodput", limit) for metric, limit in goodput.items()}

    name = model = arguments.model
    if model is None:
        name, model = first_model(server, load.ready_check_timeout_sec)
    settings = _settings(arguments, model)
    metadata = _pairs("--metadata", arguments.metadata)
    own = {"format_version", *settings, *figures.summary([], 1, ranks, {}), *figures.details([])}
    if taken := metadata.keys() & own:
        raise InputError(f"--metadata cannot set {min(taken)}, which the result has already")
    file = _result_file(arguments, settings)

    tokenizer = _tokenizer(settings["tokenizer_id"], arguments.tokenizer_mode)
    request = {"model": arguments.served_model_name or name, **sampling}
    benchmark = Benchmark(server, load, tokenizer, chat, request, not arguments.disable_tqdm)
    replies, duration = benchmark.run(dataset.samples(tokenizer, chat, load.seed))

    result = settings | metadata | figures.summary(replies, duration, ranks, goodput_ms)
    print(*report(result, metrics, ranks), sep="\n")
    if file:
        file.save(result | figures.details(replies) if arguments.save_detailed else result)
        print(f"Saved in {file.path}", file=sys.stderr)


def _server(arguments: argparse.Namespace, chat: bool) -> "Server":
    from foveal.bench.client import Server

    url, host, port = arguments.base_url, arguments.host, arguments.port
    if url is None:
        host = (host or "127.0.0.1").strip("[]")
        port = 8000 if port is None else checks.integer("--port", port, 1, 65535)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    elif host is not None or port is not None:
        raise InputError("--base-url cannot be combined with --host or --port")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{url!r} is not an address such as http://127.0.0.1:8000")

    endpoint = arguments.endpoint or ("/v1/chat/completions" if chat else "/v1/completions")
    endpoint = "/" + endpoint.lstrip("/")
    if endpoint.endswith("/completions") and endpoint.endswith("/chat/completions") != chat:
        raise InputError(f"{endpoint} needs --backend {'openai' if chat else 'openai-chat'}")

    key = os.environ.get("OPENAI_API_KEY", "").strip()
    headers = {"authorization": f"Bearer {key}"} if key else {}
    headers |= {k.lower(): v for k, v in _pairs("--header", arguments.header).items()}
    for name, value in headers.items():
        if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isprintable()):
            raise InputError(f"the header {name!r} has a character that HTTP does not allow")
    return Server(url.rstrip("/"), endpoint, headers, verify_tls=not arguments.insecure)


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    """Their ranges are the server's to judge."""
    chosen = {k: v for k, v in vars(arguments).items() if k in SAMPLING_FLAGS and v is not None}
    for name, value in chosen.items():
        checks.number(flag(name), value)
    if arguments.ignore_eos or arguments.dataset_name != "custom":
        chosen["ignore_eos"] = True
    try:
        json.dumps(arguments.extra_body, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"--extra-body is not JSON: {error}") from None
    return chosen | (arguments.extra_body or {})


def _tokenizer(name: str, mode: str) -> "Tokenizer":
    from foveal.hub import download as hub
    from foveal.hub.layout import Layout
    from foveal.prompts.tokenizer import load_tokenizer

    try:
        return load_tokenizer(hub.locate(name, weights=False, layout=Layout(tokenizer=mode)), mode)
    except ModelError as error:
        raise ModelError(f"no tokenizer was found (--tokenizer names one): {error}") from error


def _settings(arguments: argparse.Namespace, model: str) -> dict[str, Any]:
    # JSON has no infinity, so vLLM writes it as text.
    pacing = {key: getattr(arguments, key) for key in ("request_rate", "burstiness")}
    return {
        "foveal_version": __version__,
        "date": time.strftime("%Y%m%d-%H%M%S"),
        "backend": arguments.backend,
        "endpoint_type": arguments.backend,
        "label": arguments.label,
        "model_id": model,
        "tokenizer_id": arguments.tokenizer or model,
        "num_prompts": arguments.num_prompts,
        **{key: "inf" if value == math.inf else value for key, value in pacing.items()},
        "max_concurrency": arguments.max_concurrency,
    }


def _result_file(arguments: argparse.Namespace, settings: dict[str, Any]) -> "ResultFile | None":
    from foveal.bench.result_file import ResultFile

    if not any(getattr(arguments, name) for name in (*SAVING_FLAGS, "metadata")):
        return None
    parts = (
        arguments.label or arguments.backend,
        f"{arguments.request_rate}qps",
        arguments.max_concurrency and f"concurrency{arguments.max_concurrency}",
        Path(settings["model_id"]).name,
        settings["date"],
    )
    name = (
        arguments.result_filename
        or re.sub(r"[^\w.-]", "_", "-".join(filter(None, parts))) + ".json"
    )
    return ResultFile((arguments.result_dir or Path()) / name, arguments.append_result)


def _pairs(name: str, words: list[str] | None, separator: str = "=") -> dict[str, str]:
    pairs = [word.partition(separator) for word in words or ()]
    if not all(key.strip() and found for key, found, _ in pairs):
        raise InputError(f"{name} takes pairs of the form NAME{separator}VALUE")
    return {key.strip(): value.strip() for key, _, value in pairs}


def _number(name: str, text: str, high: float = math.inf) -> float:
    try:
        value = float(text)
    except ValueError:
        raise InputError(f"{name} has {text!r} where a number belongs") from None
    return checks.number(name, value, 0, high)
