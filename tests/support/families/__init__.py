"""A small seeded checkpoint of every family, each with an independent reference."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from support import checkpoints
from support.families import llava, minicpmv, pixtral, qwen2_5_vl, text
from support.families.reference import TransformersReference
from support.helpers import slow


class Family(NamedTuple):
    save: Callable  # Writes the checkpoint into a folder.
    reference: Callable = TransformersReference  # Takes that folder.


TEXT = {name: Family(save) for name, save in text.SAVERS.items()}
VISION = {
    "idefics3": Family(checkpoints.save_idefics3),
    "llava-1.5": Family(llava.save_1_5),
    "llava-interleave": Family(llava.save_interleave),
    "llava-two-layers": Family(llava.save_two_layers),
    "pixtral-hf": Family(pixtral.save_hf),
    "pixtral-mistral": Family(pixtral.save_mistral, pixtral.MistralReference),
    "qwen2.5-vl": Family(qwen2_5_vl.save),
    **{
        f"minicpmv-{version}": Family(partial(minicpmv.save, version=version), minicpmv.Reference)
        for version in minicpmv.VERSIONS
    },
}
ALL = TEXT | VISION
# `make test` runs its costliest comparisons on these alone, and CI on every family.
QUICK = ("gemma2", "qwen3", "idefics3", "qwen2.5-vl")
TIERED = [name if name in QUICK else slow(name) for name in ALL]
