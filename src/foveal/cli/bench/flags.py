"""The flags that benchmarks share, above all those of the datasets."""

import argparse
import ast
import contextlib
import json
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal.cli.flags import MergeObjects, add_engine_flags, flag
from foveal.cli.parsing import MODEL_HELP
from foveal.errors import InputError
from foveal.sampling_params import SamplingParams

if TYPE_CHECKING:
    from foveal.bench.datasets.custom import Custom
    from foveal.bench.datasets.synthetic import RandomText

# The defaults are the datasets' own.
DATASET_FLAGS: dict[str, tuple[type, str]] = {
    "random_input_len": (int, "tokens of a prompt (default: 1024)"),
    "random_output_len": (int, "tokens of an answer (default: 128)"),
    "random_prefix_len": (int, "more tokens, with which every prompt starts (default: 0)"),
    "random_range_ratio": (float, "lengths vary by up to this share (default: 0)"),
    "random_mm_base_items_per_request": (int, "images and videos (default: 1)"),
    "random_mm_num_mm_items_range_ratio": (float, "their count varies by this share (default: 0)"),
    "random_mm_limit_mm_per_prompt": (
        dict,
        'the most of each (default: {"image": 255, "video": 1})',
    ),
    "random_mm_bucket_config": (dict, "{(height, width, frames): weight, ...}"),
    "dataset_path": (Path, 'custom: a JSONL file with a "prompt" on each line'),
    "custom_output_len": (int, "custom: tokens of an answer (default: the line's, else 256)"),
    "skip_chat_template": (bool, "custom: send completions their prompts as they are"),
    "disable_shuffle": (bool, "custom: keep the file's order"),
}
ALIASES = {
    "random_input_len": ["--input-len"],
    "random_prefix_len": ["--prefix-len"],
}


def add(group: Any, name: str, kind: type, meaning: str | None = None, **more: Any) -> None:
    how: dict[type, dict[str, Any]] = {
        bool: {"action": "store_true"},
        dict: {"action": MergeObjects, "type": _object, "metavar": "JSON"},
        int: {"type": int, "metavar": "N"},
        float: {"type": float, "metavar": "X"},
        Path: {"type": Path, "metavar": "PATH"},
        str: {} if "choices" in more else {"metavar": "TEXT"},
    }
    if "default" in more and more["default"] != argparse.SUPPRESS:
        meaning = f"{meaning} (default: %(default)s)" if meaning else "default: %(default)s"
    aliases = more.pop("aliases", ())
    group.add_argument(flag(name), *aliases, help=meaning, **how[kind] | more)


def add_offline_flags(parser: argparse.ArgumentParser) -> None:
    add(parser, "model", str, MODEL_HELP, required=True, metavar="MODEL")
    add(parser, "n", int, "answers to each prompt", default=1)
    add(parser, "disable_detokenize", bool, "leave the making of text out of the time")
    add(parser, "output_json", Path, "a file for the result")
    add_engine_flags(parser)


def offline_params(arguments: argparse.Namespace) -> SamplingParams:
    detokenize = not arguments.disable_detokenize
    return SamplingParams(n=arguments.n, ignore_eos=True, detokenize=detokenize)


def add_dataset_flags(parser: argparse.ArgumentParser) -> None:
    data = partial(add, parser.add_argument_group("dataset"))
    data(
        "dataset_name",
        str,
        "text, text with images, or a file",
        choices=("random", "random-mm", "custom"),
        default="random",
    )
    data("num_prompts", int, "the requests that are timed", default=1000)
    data("output_len", int, "tokens of an answer, in any dataset")
    for name, (kind, meaning) in DATASET_FLAGS.items():
        data(name, kind, meaning, aliases=ALIASES.get(name, ()), default=argparse.SUPPRESS)


def open_dataset(arguments: argparse.Namespace) -> "RandomText | Custom":
    """Refuses the flags of any other dataset."""
    from foveal.bench.datasets.custom import Custom
    from foveal.bench.datasets.synthetic import RandomMultimodal, RandomText

    name = arguments.dataset_name
    kind: Any = {"random": RandomText, "random-mm": RandomMultimodal, "custom": Custom}[name]
    prefix, length = (
        ("", "custom_output_len") if kind is Custom else ("random_", "random_output_len")
    )
    given = {key: value for key, value in vars(arguments).items() if key in DATASET_FLAGS}
    if arguments.output_len not in (None, given.get(length, arguments.output_len)):
        raise InputError(f"--output-len and {flag(length)} disagree")
    if arguments.output_len is not None:
        given[length] = arguments.output_len
    if foreign := given.keys() - {prefix + field.name for field in fields(kind)}:
        raise InputError(f"{flag(min(foreign))} does not apply to --dataset-name {name}")
    if kind is Custom and "dataset_path" not in given:
        raise InputError("--dataset-name custom needs --dataset-path")
    dataset: RandomText | Custom = kind(**{k.removeprefix(prefix): v for k, v in given.items()})
    return dataset


def _object(text: str) -> dict[Any, Any]:
    """JSON, or a Python literal, whose keys can be tuples."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            if isinstance(value := parse(text), dict):
                return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
