"""Runs a checkpoint in Foveal and then in transformers, and finds where they first differ."""

import gc
import importlib.util
from collections.abc import Iterator
from dataclasses import replace

from PIL import Image

from foveal.errors import InputError
from foveal.options import IN_FLIGHT, EngineOptions
from foveal.utils.extras import needs_extra
from foveal.verify import compare
from foveal.verify.compare import Finding
from foveal.verify.ours import choose_dtype, run_foveal
from foveal.worker.model_spec import locate_model


def require_packages(*names: str) -> None:
    if not all(map(importlib.util.find_spec, names)):
        raise InputError(needs_extra("foveal verify", "verify"))


def verify(
    options: EngineOptions, question: str, image: Image.Image | None, reference: str | None
) -> Iterator[Finding]:
    """`reference` is another copy of the checkpoint for transformers to load."""
    require_packages("torch", "transformers")
    if options.tokenizer:
        raise InputError("foveal verify takes the tokenizer that comes with the model")
    if options.mm_encoder_quantization and not image:
        raise InputError("mm_encoder_quantization changes only images: add --image")
    if options.quantization in IN_FLIGHT and options.quantization != "bitsandbytes":
        raise InputError(
            f"transformers has no quantization={options.quantization!r} to compare with"
        )
    from foveal.verify.reference import Reference

    folder = locate_model(options)
    other = EngineOptions(
        reference or "", download_dir=options.download_dir, hf_token=options.hf_token
    )
    theirs = Reference(locate_model(other) if reference else folder, options)
    options = replace(options, dtype=choose_dtype(folder, options))
    tower = ", with Foveal's tower in int8" if options.mm_encoder_quantization else ""
    yield Finding("weights", None, options.dtype + ", quantized" * theirs.is_quantized + tower)
    # transformers rounds dequantized weights to the type that they had before quantization.
    # An int8 tower is held to the same bound.
    precision = "bfloat16" if theirs.is_quantized or tower else options.dtype

    ours = run_foveal(options, question, image)
    gc.collect()  # The weights must be gone before transformers loads its own.
    inputs = theirs.prepare(question, image, ours.is_chat)
    yield compare.token_ids(ours, inputs["input_ids"][0].tolist(), theirs.spell)
    if image:
        pixels = theirs.pixels(inputs)
        yield compare.pixels(ours.pixels, pixels)
        if [view.shape for view in pixels] != [view.shape for view in ours.pixels]:
            return
    # transformers is fed Foveal's token ids, so that a difference in them does not hide the rest.
    embeddings, logprobs = theirs.run(inputs, ours, options.dtype)
    if image:
        yield compare.embeddings(ours.embeddings, embeddings, precision)
    yield compare.logprobs(ours, logprobs, precision)
