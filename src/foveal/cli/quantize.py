"""`foveal quantize`: a 16-bit checkpoint, saved in NF4."""

import argparse
import os
from pathlib import Path

from foveal.cli.flags import add_engine_flags, engine_options
from foveal.cli.parsing import Parser
from foveal.errors import ModelError

FLAGS = ("revision", "download_dir", "hf_token", "num_threads")


def parser() -> Parser:
    parser = Parser(
        "quantize",
        "MODEL OUT [flags]",
        "Writes a model in bitsandbytes' 4-bit NF4 format, which transformers loads too.",
    )
    parser.add_model()
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    add_engine_flags(parser, only=FLAGS)
    return parser


def run(arguments: argparse.Namespace) -> None:
    from foveal.weights.quant.bitsandbytes.saving import save_nf4
    from foveal.worker.devices import open_ops
    from foveal.worker.loading import (
        locate_model,
        open_checkpoint,
        read_config,
        warn_of_adapter,
    )

    options = engine_options(arguments)
    folder = locate_model(options, weights_only=True)
    read_config(folder, options)
    warn_of_adapter(folder)
    checkpoint = open_checkpoint(folder, options)
    if checkpoint.is_quantized:
        raise ModelError(f"{folder} is quantized already")
    if checkpoint.rotates_neighbours or not (folder / "config.json").is_file():
        raise ModelError(
            f"{folder} is in Mistral's layout, which transformers cannot load. Quantize a copy in "
            "Hugging Face's, or load this one with --quantization bitsandbytes"
        )
    out = Path(os.path.expanduser(arguments.out))
    save_nf4(folder, checkpoint.plain_tensors(), out, open_ops(options))
    print(f"{out}: {(out / 'model.safetensors').stat().st_size / 1e9:.2f} GB")
