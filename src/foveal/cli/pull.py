"""`foveal pull`: downloads models into the hub's cache."""

import argparse
import shutil
import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from foveal.errors import ModelError
from foveal.flags import Parser, add_engine_flags, engine_options
from foveal.hub import cache
from foveal.hub.names import size_text
from foveal.options import EngineOptions

if TYPE_CHECKING:
    from foveal.worker.weights_plan import Outline

FLAGS = ("revision", "download_dir", "hf_token", "device", "quantization", "bundled_adapter")


def parser() -> Parser:
    parser = Parser(
        "pull",
        "MODEL... [--force] [flags]",
        "Downloads only the files that Foveal reads. It first says what the model will need.",
    )
    parser.set_defaults(model="")
    parser.add_argument(
        "names", metavar="MODEL", nargs="+", help="owner/model, or owner/model-GGUF:Q4_K_M"
    )
    parser.add_argument("--force", action="store_true", help="even if it is too large to run here")
    add_engine_flags(parser, only=FLAGS)
    return parser


def run(arguments: argparse.Namespace) -> None:
    from foveal.hub.stores import at_path
    from foveal.worker.model_spec import ModelSpec

    for name in arguments.names:
        options = replace(engine_options(arguments), model=name)
        approve = partial(_approve, options, arguments.force)
        spec = ModelSpec.locate(options, approve=approve).with_adapter(approve)
        memory, size = size_text(spec.weight_bytes), size_text(at_path(name, spec.path).size)
        print(f"{name} is here: {size} on disk, and {memory} in memory")


def _approve(options: EngineOptions, is_forced: bool, weights: "Outline", download: int) -> None:
    from foveal.worker.weights_plan import machine_bytes

    memory, most = weights.bytes_with(options), machine_bytes(options)
    disk = shutil.disk_usage(root := cache.root(options.download_dir)).free
    needs = f"{size_text(download)} to download, with {size_text(disk)} free on disk"
    if memory:
        needs += f"; {size_text(memory)} of memory for its weights, with room for {size_text(most)}"
    print(f"{options.model}: {needs}", file=sys.stderr)
    if download > disk:
        raise ModelError(f"there is not enough room in {root}. --download-dir names another place")
    if memory > most and not is_forced:
        raise ModelError(
            f"{options.model} is too large to run here. Try a quantized upload, or --quantization "
            "w4a16 both now and when it runs. --force downloads it anyway"
        )
