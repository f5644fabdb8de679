"""Runs a checkpoint in Foveal and then in transformers, and finds where they first differ."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from foveal.errors import InputError
from foveal.options import IN_FLIGHT, EngineOptions
from foveal.utils.arrays import Array, Floats
from foveal.verify.ours import Question as Question
from foveal.verify.ours import Trace, choose_dtype, require_packages, run_foveal
from foveal.worker.model_spec import ModelSpec

PIXEL_TOLERANCE = 1e-4  # A difference of one byte value is at least 4e-3.
FEATURE_TOLERANCE = 1e-3  # The logarithm magnifies the rounding of a quiet band.
EMBEDDING_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}
LOGPROB_TOLERANCE = {"float32": 5e-3, "bfloat16": 0.5}


class Finding(NamedTuple):
    stage: str
    agrees: bool | None  # None for a plain remark.
    detail: str


def verify(options: EngineOptions, question: Question, reference: str | None) -> Iterator[Finding]:
    """`reference` is another copy of the checkpoint for transformers to load."""
    require_packages("torch", "transformers")
    if options.tokenizer:
        raise InputError("foveal verify takes the tokenizer that comes with the model")
    if options.mm_encoder_quantization and not question.modality:
        raise InputError("mm_encoder_quantization changes only media: add --image or --audio")
    if options.quantization in IN_FLIGHT and options.quantization != "bitsandbytes":
        raise InputError(
            f"transformers has no quantization={options.quantization!r} to compare with"
        )
    from foveal.verify.reference import Reference

    spec = other = ModelSpec.locate(options)
    if reference:
        cache, token = options.download_dir, options.hf_token
        other = ModelSpec.locate(EngineOptions(reference, download_dir=cache, hf_token=token))
    theirs = Reference(other.path, options, hears=question.modality == "audio")
    options = replace(options, dtype=choose_dtype(spec))
    tower = ", with Foveal's tower in int8" if options.mm_encoder_quantization else ""
    yield Finding("weights", None, options.dtype + ", quantized" * theirs.is_quantized + tower)
    # transformers rounds dequantized weights to the type that they had before quantization.
    # An int8 tower is held to the same bound.
    precision = "bfloat16" if theirs.is_quantized or tower else options.dtype

    ours = run_foveal(options, question)
    gc.collect()  # The weights must be gone before transformers loads its own.
    inputs = theirs.prepare(question, ours.raw_prompt)
    yield _compare_token_ids(ours, inputs["input_ids"][0].tolist(), theirs.spell)
    if question.audio is not None:
        yield (features := _compare_features(ours.features, theirs.features(inputs)))
        if not features.agrees:
            return
    if question.image:
        pixels = theirs.pixels(inputs)
        yield _compare_pixels(ours.pixels, pixels)
        if [view.shape for view in pixels] != [view.shape for view in ours.pixels]:
            return
    # transformers is fed Foveal's token ids, so that a difference in them does not hide the rest.
    embeddings, logprobs = theirs.run(inputs, ours, options.dtype)
    if question.modality:
        yield _compare_embeddings(question.modality, ours.embeddings, embeddings, precision)
    yield _compare_logprobs(ours, logprobs, precision)


def _compare_token_ids(ours: Trace, theirs: Sequence[int], spell: Callable[[int], str]) -> Finding:
    for place, pair in enumerate(zip_longest(ours.prompt_ids, theirs)):
        if pair[0] != pair[1]:
            own, other = ("the end" if id_ is None else f"{id_} {spell(id_)!r}" for id_ in pair)
            detail = f"first at token {place}: Foveal has {own}, transformers {other}"
            return Finding("token ids", False, detail)
    return Finding("token ids", True, f"{len(theirs)} tokens")


def _compare_pixels(ours: Sequence[Floats], theirs: Sequence[Floats]) -> Finding:
    if [view.shape for view in ours] != [view.shape for view in theirs]:
        own, other = (
            ", ".join(f"{v.shape[1]}x{v.shape[0]}" for v in views) for views in (ours, theirs)
        )
        return Finding("pixels", False, f"Foveal has views of {own}, transformers of {other}")
    errors = [np.abs(own - other).max(axis=2) for own, other in zip(ours, theirs, strict=True)]

    def place(index: int) -> str:
        starts = np.cumsum([0, *(each.size for each in errors)])
        view = int(np.searchsorted(starts, index, side="right")) - 1
        y, x = divmod(index - starts[view], errors[view].shape[1])
        return f"view {view}, x={x}, y={y}"

    flat = np.concatenate([each.ravel() for each in errors])
    return _judge("pixels", flat, PIXEL_TOLERANCE, f"{len(ours)} view(s)", place)


def _compare_features(ours: Floats, theirs: Floats) -> Finding:
    if ours.shape != theirs.shape:
        return Finding("features", False, f"Foveal has {ours.shape}, transformers {theirs.shape}")
    errors, count = np.abs(ours - theirs).max(axis=1), f"{len(ours)} frames"
    return _judge("features", errors, FEATURE_TOLERANCE, count, "frame {}".format)


def _compare_embeddings(modality: str, ours: Floats, theirs: Floats, dtype: str) -> Finding:
    """Compares by each embedding's distance, relative to the mean norm of the reference's."""
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1).mean()
    tolerance, count = EMBEDDING_TOLERANCE[dtype], f"{len(ours)} embeddings"
    return _judge(f"{modality} embeddings", errors, tolerance, count, "embedding {}".format)


def _compare_logprobs(ours: Trace, theirs: Floats, dtype: str) -> Finding:
    """Compares each position by its mean error over the next token and the likeliest ones."""
    errors = np.array(
        [
            np.abs(row[list(own)] - list(own.values())).mean()
            for own, row in zip(ours.logprobs.values(), theirs, strict=True)
        ]
    )

    def place(index: int) -> str:
        token = list(ours.logprobs)[index] + 1
        return f"token {token}, in the {'prompt' if token < len(ours.prompt_ids) else 'answer'}"

    return _judge("logprobs", errors, LOGPROB_TOLERANCE[dtype], f"{len(errors)} tokens", place)


def _judge(
    stage: str, errors: Array, tolerance: float, count: str, place: Callable[[int], str]
) -> Finding:
    detail = f"{count}, largest error {errors.max():.2g} of {tolerance:g} allowed"
    detail += f", mean {errors.mean():.2g}"
    parted = np.flatnonzero(~(errors <= tolerance))  # NaN counts as a difference too.
    if len(parted):
        return Finding(stage, False, f"first at {place(int(parted[0]))}; {detail}")
    return Finding(stage, True, detail)
