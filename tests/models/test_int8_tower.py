"""`mm_encoder_quantization="int8"`, which no family has code for."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from foveal import LLM, InputError, ModelError
from foveal.backends.native import NativeOps
from foveal.cli import main
from support import checkpoints, families
from support.helpers import (
    all_logprobs,
    answer,
    chat,
    every_logprob,
    generate,
    greedy,
    picture,
    user,
)

INT8 = {"mm_encoder_quantization": "int8"}


def logprobs(folder, **options):
    llm = LLM(folder, max_logprobs=-1, **options)
    return all_logprobs(chat(llm, user(picture(), "The cat sat"), every_logprob(1)))


def error(found, exact):
    return np.abs(found - exact).mean()


TOWERS = [name for name in families.VISION if name != "gemma4-unified"]  # That one has none.


@pytest.mark.parametrize("name", families.tiered(TOWERS))
def test_every_tower_changes_but_far_less_than_in_nf4(family, name, monkeypatch):
    folder, loaded = family(name).folder, []

    def load(ops, parts, bias, gated, rounding, load=NativeOps.load_matrix):
        loaded.extend([parts] * (rounding == "int8"))
        return load(ops, parts, bias, gated, rounding)

    monkeypatch.setattr(NativeOps, "load_matrix", load)
    exact = logprobs(folder, dtype="float32")
    assert not loaded
    ours = error(logprobs(folder, dtype="float32", **INT8), exact)
    assert len(loaded) >= 4  # The layers of one block.
    assert 0 < ours < error(logprobs(folder, quantization="bitsandbytes"), exact) / 8


def test_text_alone_keeps_its_bits(vision_folder, text_folder):
    for folder in (vision_folder, text_folder):
        assert answer(generate(LLM(folder, **INT8), "The cat")) == answer(
            generate(LLM(folder), "The cat")
        )


def test_it_loses_as_much_as_the_reference_does(family):
    """One value that rounds the other way soon changes all later roundings, so only sizes agree."""
    exact = logprobs(folder := family("qwen2.5-vl").folder, dtype="float32")
    ours, reference = (
        error(logprobs(folder, dtype="float32", backend=backend, **INT8), exact)
        for backend in ("native", "torch")
    )
    assert reference / 1.5 < ours < 1.5 * reference


def test_threads_chunks_and_other_images_change_no_bit(vision_folder, isa):
    messages = [user(picture(), "A"), user(picture(90, 20, seed=1), "B")]
    alone = chat(LLM(vision_folder, num_threads=1, **INT8), messages[0])
    busy = LLM(vision_folder, num_threads=5, max_num_batched_tokens=7, **INT8)
    assert answer(busy.chat(messages, greedy(logprobs=3), use_tqdm=False)[0]) == answer(alone)


@pytest.mark.parametrize("mode", ["weights", "data"])
def test_ranks_lose_no_more_than_one_does(family, mode):
    folder, options = family("qwen2.5-vl").folder, {"dtype": "float32"}
    exact, one = logprobs(folder, **options), logprobs(folder, **options, **INT8)
    two = logprobs(folder, tensor_parallel_size=2, mm_encoder_tp_mode=mode, **options, **INT8)
    assert error(one, exact) / 2 < error(two, exact) < 2 * error(one, exact)


def test_it_goes_with_quantized_weights_in_flight_or_stored(vision_folder, tmp_path):
    assert main(["quantize", str(vision_folder), str(tmp_path)]) == 0
    exact = logprobs(vision_folder)
    stored = logprobs(tmp_path)
    assert 0 < error(logprobs(tmp_path, **INT8), stored) < error(stored, exact) / 8
    # In flight, the tower's blocks are spared NF4 altogether.
    in_flight = logprobs(vision_folder, quantization="bitsandbytes", **INT8)
    assert error(in_flight, exact) < error(stored, exact)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_weight_that_is_not_finite_is_named(vision_folder, tmp_path, backend):
    folder, name = checkpoints.copy_with(vision_folder, tmp_path), "layers.1.mlp.fc1.weight"
    tensors = load_file(path := folder / "model.safetensors")
    tensors[f"model.vision_model.encoder.{name}"][3, 4] = np.inf
    path.unlink()
    save_file(tensors, path)
    with pytest.raises(ModelError, match=f"{name} holds NaN or infinity"):
        LLM(folder, backend=backend, **INT8)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"mm_encoder_quantization": "int4"}, "int8"), (INT8 | {"device": "cuda"}, "on a GPU")],
)
def test_what_cannot_be_done_is_refused(vision_folder, options, cause):
    with pytest.raises(InputError, match=cause):
        LLM(vision_folder, **options)
