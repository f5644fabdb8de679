"""The prompts that benchmarks send."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from foveal.bench.datasets.custom import Custom
from foveal.bench.datasets.synthetic import RandomMultimodal, RandomText
from foveal.bench.options import Prompts
from foveal.errors import InputError
from foveal.utils.options import flag

KINDS: dict[str, type[RandomText | Custom]] = {
    "random": RandomText,
    "random-mm": RandomMultimodal,
    "custom": Custom,
}


def open_dataset(prompts: Prompts, flags: Mapping[str, Any]) -> RandomText | Custom:
    """`flags` are all that the command was given. Those of another dataset are refused."""
    name, kind = prompts.dataset_name, KINDS[prompts.dataset_name]
    given = {f.name: flags[f.name] for k in KINDS.values() for f in fields(k) if f.name in flags}
    if prompts.output_len is not None:
        length = "custom_output_len" if kind is Custom else "random_output_len"
        if given.setdefault(length, prompts.output_len) != prompts.output_len:
            raise InputError(f"--output-len and {flag(length)} disagree")
    if foreign := given.keys() - {field.name for field in fields(kind)}:
        raise InputError(f"{flag(min(foreign))} does not apply to --dataset-name {name}")
    return kind(**given)
