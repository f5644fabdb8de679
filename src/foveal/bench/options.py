"""The flags of `foveal bench`. `--help` reads this file, so it imports nothing heavy."""

import json
import math
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from foveal.bench.report import HEADINGS
from foveal.errors import InputError
from foveal.options import FORMATS
from foveal.utils import checks
from foveal.utils.options import Flags, flag, option
from foveal.utils.system import kernel_threads

BACKENDS = ("openai", "openai-chat", "vllm")
DATASETS = ("random", "random-mm", "custom")
MEDIA_LIMITS = {"image": 255, "video": 1}


@dataclass
class Server(Flags):
    """Once it is made, `base_url` and `endpoint` are set, and `header` has lower-case names."""

    backend: str = option(
        "openai", str, "completions, or chats", choices=BACKENDS, aliases=["--endpoint-type"]
    )
    host: str | None = option(None, str, "(default: 127.0.0.1)")
    port: int | None = option(None, int, "(default: 8000)", low=1, high=65535)
    base_url: str = option(None, str, "in place of the host and port")
    endpoint: str = option("", str, "(default: /v1/completions or /v1/chat/completions)")
    header: dict[str, str] = option({}, dict, "more headers for every request", separator="=")
    insecure: bool = option(False, bool, "accept any TLS certificate")
    model: str | None = option(None, str, "(default: the first that the server lists)")
    served_model_name: str | None = option(None, str, "the name in requests, if not the model's")
    tokenizer: str | None = option(None, str, "a folder or a name on the hub, if not the model")
    tokenizer_mode: str = option("auto", str, "tokenizer.json or tekken.json", choices=FORMATS)
    trust_remote_code: bool = option(False, bool, "has no effect: a checkpoint's code is never run")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.base_url = self._url().rstrip("/")
        path = self.endpoint or ("/v1/chat/completions" if self.chat else "/v1/completions")
        self.endpoint = path = "/" + path.lstrip("/")
        if path.endswith("/completions") and path.endswith("/chat/completions") != self.chat:
            raise InputError(f"{path} needs --backend {'openai' if self.chat else 'openai-chat'}")
        self.header = {name.lower(): value for name, value in self.header.items()}
        if key := os.environ.get("OPENAI_API_KEY", "").strip():
            self.header.setdefault("authorization", f"Bearer {key}")
        for name, value in self.header.items():
            if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isprintable()):
                raise InputError(f"the header {name!r} has a character that HTTP does not allow")

    @property
    def chat(self) -> bool:
        return self.backend == "openai-chat"

    def _url(self) -> str:
        if (url := self.base_url) is None:
            name = (self.host or "127.0.0.1").strip("[]")
            url = f"http://{f'[{name}]' if ':' in name else name}:{self.port or 8000}"
        elif self.host is not None or self.port is not None:
            raise InputError("--base-url cannot be combined with --host or --port")
        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return url
        raise InputError(f"{url!r} is not an address such as http://127.0.0.1:8000")


@dataclass
class Prompts(Flags):
    dataset_name: str = option("random", str, "text, text with images, or a file", choices=DATASETS)
    num_prompts: int = option(1000, int, "the requests that are timed", low=1)
    output_len: int | None = option(None, int, "tokens of an answer, in any dataset")


@dataclass
class Load(Prompts):
    request_rate: float = option(math.inf, float, "requests a second", also=[math.inf])
    burstiness: float = option(
        1.0, float, "1 is Poisson, less is burstier, inf is even", also=[math.inf]
    )
    max_concurrency: int | None = option(None, int, "the most requests in flight", low=1)
    num_warmups: int = option(0, int, "requests before the timed ones", low=0)
    ready_check_timeout_sec: float = option(0, float, "how long to wait for a success", low=0)
    seed: int = option(0, int, "of the prompts and their times", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("request_rate", "burstiness"):
            if (value := getattr(self, name)) != math.inf:
                checks.positive(flag(name), value)


@dataclass
class RandomFlags(Flags):
    random_input_len: int = option(1024, int, "tokens of a prompt", low=1, aliases=["--input-len"])
    random_output_len: int = option(128, int, "tokens of an answer", low=1)
    random_prefix_len: int = option(
        0, int, "more tokens, with which every prompt starts", low=0, aliases=["--prefix-len"]
    )
    random_range_ratio: float = option(0, float, "lengths vary by up to this share", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.random_range_ratio >= 1:
            raise InputError("--random-range-ratio must be below 1; 0 gives fixed lengths")


@dataclass
class RandomMediaFlags(Flags):
    random_mm_base_items_per_request: int = option(1, int, "images and videos", low=0)
    random_mm_num_mm_items_range_ratio: float = option(
        0, float, "their count varies by up to this share", low=0, high=1
    )
    random_mm_limit_mm_per_prompt: dict[str, int] = option(MEDIA_LIMITS, dict, "the most of each")
    random_mm_bucket_config: dict[Any, float] = option(
        {(256, 256, 1): 0.5, (720, 1280, 1): 0.5}, dict, "weights by (height, width, frames)"
    )


@dataclass
class CustomFlags(Flags):
    dataset_path: Path = option(None, Path, 'a JSONL file with a "prompt" on each line')
    custom_output_len: int | None = option(
        None, int, "tokens of an answer (default: the line's, else 256)", low=1, also=[-1]
    )
    skip_chat_template: bool = option(False, bool, "send completions their prompts as they are")
    disable_shuffle: bool = option(False, bool, "keep the file's order")


@dataclass
class Sampling(Flags):
    """The server judges the ranges of these."""

    temperature: float | None = option(None, float, "")
    top_p: float | None = option(None, float, "")
    top_k: int | None = option(None, int, "")
    min_p: float | None = option(None, float, "")
    frequency_penalty: float | None = option(None, float, "")
    presence_penalty: float | None = option(None, float, "")
    repetition_penalty: float | None = option(None, float, "")
    ignore_eos: bool | None = option(None, bool, "always on for the random datasets")
    extra_body: dict[str, Any] = option({}, dict, "more fields for every request")

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            json.dumps(self.extra_body, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"--extra-body is not JSON: {error}") from None

    def body(self) -> dict[str, Any]:
        named = {k: v for k, v in asdict(self).items() if v is not None and k != "extra_body"}
        return named | self.extra_body


@dataclass
class Reporting(Flags):
    percentile_metrics: str = option("ttft,tpot,itl", str, "of ttft, tpot, itl and e2el")
    metric_percentiles: str = option("99", str, "such as 50,90,99")
    goodput: dict[str, str] = option({}, dict, "the most ms of ttft, tpot or e2el", separator=":")
    disable_tqdm: bool = option(False, bool, "show no progress bar")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.metrics = [metric.strip() for metric in self.percentile_metrics.split(",")]
        for metric in self.metrics:
            checks.one_of("--percentile-metrics", metric, HEADINGS)
        texts = self.metric_percentiles.split(",")
        self.percentiles = [_number("--metric-percentiles", text, 100) for text in texts]
        checks.mapping("--goodput", self.goodput, ("ttft", "tpot", "e2el"))
        self.goodput_ms = {name: _number("--goodput", text) for name, text in self.goodput.items()}


@dataclass
class Saving(Flags):
    save_result: bool = option(False, bool, "under a name made of the settings and the date")
    save_detailed: bool = option(False, bool, "add each request's times, text and error")
    append_result: bool = option(False, bool, "add a line to the file")
    result_dir: Path | None = option(None, Path, "the file's folder")
    result_filename: Path | None = option(None, Path, "the file's name")
    label: str | None = option(None, str, "starts the file's name, in place of the backend")
    metadata: dict[str, str] = option({}, dict, "more keys for the result", separator="=")


@dataclass
class Measurement(Flags):
    output_json: Path | None = option(None, Path, "a file for the result")


@dataclass
class Offline(Measurement):
    n: int = option(1, int, "answers to each prompt")
    disable_detokenize: bool = option(False, bool, "leave the making of text out of the time")


@dataclass
class Latency(Offline):
    input_len: int = option(32, int, "tokens of a prompt", low=1)
    output_len: int = option(128, int, "tokens of an answer", low=1)
    batch_size: int = option(8, int, "prompts in the batch", low=1)
    num_iters_warmup: int = option(10, int, "runs before the timed ones", low=0)
    num_iters: int = option(30, int, "timed runs", low=1)


@dataclass
class Hardware(Measurement):
    num_threads: int = option(kernel_threads(), int, "the threads to measure on", low=1)


def _number(name: str, text: str, high: float = math.inf) -> float:
    try:
        value = float(text)
    except ValueError:
        raise InputError(f"{name} has {text!r} where a number belongs") from None
    return checks.number(name, value, 0, high)
