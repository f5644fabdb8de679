"""`foveal quantize`: a 16-bit checkpoint, saved in 4 or 8 bits."""

import argparse
import os
from functools import partial
from pathlib import Path

from foveal.errors import InputError, ModelError
from foveal.flags import Parser, add_engine_flags, engine_options
from foveal.options import IN_FLIGHT

FLAGS = ("revision", "download_dir", "hf_token", "num_threads", "bundled_adapter")


def parser() -> Parser:
    parser = Parser(
        "quantize",
        "MODEL OUT [flags]",
        "Writes a model in 4 or 8 bits, in a format that transformers loads too.",
    )
    parser.add_model()
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "--quantization",
        "-q",
        dest="method",
        choices=IN_FLIGHT,
        default="bitsandbytes",
        help="NF4 (the default), or another, which is saved as compressed-tensors",
    )
    add_engine_flags(parser, only=FLAGS)
    return parser


def run(arguments: argparse.Namespace) -> None:
    from foveal.weights.adapter import MERGE
    from foveal.weights.dry_run import find_roles
    from foveal.weights.quant.saving import save
    from foveal.worker.devices import open_ops
    from foveal.worker.model_spec import ModelSpec

    options = engine_options(arguments)
    if options.bundled_adapter == "apply":
        raise InputError(f"an adapter cannot be applied while quantizing. {MERGE}")
    spec = ModelSpec.locate(options, will_run=False)
    folder, family, checkpoint = spec.path, spec.family, spec.open_checkpoint()
    if checkpoint.is_quantized:
        raise ModelError(f"{folder} is quantized already")
    if folder.is_file():
        raise ModelError(f"{folder} is a GGUF file, which llama.cpp's llama-quantize takes")
    if checkpoint.rotates_neighbours or not (folder / "config.json").is_file():
        raise ModelError(
            f"{folder} is in Mistral's layout, which transformers cannot load. Quantize a copy in "
            "Hugging Face's, or load this one with --quantization bitsandbytes"
        )
    out = Path(os.path.expanduser(arguments.out))
    roles = find_roles(partial(family.build, spec.config), checkpoint.unused)
    save(folder, checkpoint.plain_tensors(), roles, out, open_ops(options), arguments.method)
    print(f"{out}: {(out / 'model.safetensors').stat().st_size / 1e9:.2f} GB")
