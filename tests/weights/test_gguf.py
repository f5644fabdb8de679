"""GGUF files that the `gguf` package writes and decodes."""

import shutil
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal import LLM, InputError, ModelError
from foveal.hub.gguf_names import choose_model
from foveal.weights.gguf.blocks import TYPES, Blocks
from foveal.weights.gguf.header import read_header
from foveal.weights.gguf.iq import GRID_TYPES
from foveal.weights.quant.layers import values_of
from support import checkpoints
from support.families.reference import TransformersReference
from support.gguf_llama import LOW_BIT_TYPES, SIZES, USUAL_TYPES, write_llama
from support.helpers import (
    all_logprobs,
    answer,
    chat,
    every_logprob,
    generate,
    picture,
    reference_logprobs,
    token_ids,
    user,
)
from support.llama_cpp import finish, random_blocks, rewrite
from support.quantized_matrices import assert_integer_products

UP = "blk.0.ffn_up.weight"


def save_twins(tmp_path_factory, types):
    source = checkpoints.save_llama(tmp_path_factory.mktemp("source"), **SIZES)
    path = tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf"
    decoded = write_llama(source, path, types)
    return path, checkpoints.copy_with(source, source, lambda tensors: tensors.update(decoded))


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return save_twins(tmp_path_factory, USUAL_TYPES)


@pytest.fixture(scope="module")
def low_bit_twins(tmp_path_factory):
    return save_twins(tmp_path_factory, LOW_BIT_TYPES)


@pytest.fixture
def file(twins):
    return twins[0]


def run(model, **options):
    llm = LLM(model, **{"dtype": "float32", "max_logprobs": -1} | options)
    return generate(llm, token_ids(40), every_logprob(3))


@pytest.mark.parametrize("name", TYPES)
def test_each_type_is_decoded_and_multiplied_as_defined(tmp_path, name, isa):
    data, path = random_blocks((37, 768), Type[name]), tmp_path / "one.gguf"
    (writer := gguf.GGUFWriter(path, "llama")).add_tensor("w", data, raw_dtype=Type[name])
    matrix = Blocks(read_header(finish(writer, path)).tensors["w"])
    expected = gguf.quants.dequantize(data, Type[name])
    np.testing.assert_allclose(values_of(matrix), expected, 0, 1e-7)
    assert_integer_products(matrix, expected)


@pytest.mark.parametrize("name", GRID_TYPES)
def test_a_grid_is_the_format_s_own_and_its_indices_stay_packed(name):
    theirs, own = getattr(gguf.quants, name), TYPES[name]
    theirs.init_grid()
    grid = np.array(theirs.grid_map)[own.scheme.grid.levels]
    np.testing.assert_array_equal(grid, theirs.grid.reshape(theirs.grid_shape))
    assert own.scheme.nbytes(1, 256) <= own.block_bytes + 6


@pytest.mark.parametrize("options", [{}, {"backend": "torch"}, {"tensor_parallel_size": 3}])
@pytest.mark.parametrize("pair", ["twins", "low_bit_twins"])
def test_float32_gives_what_transformers_gives_on_the_decoded_weights(request, pair, options):
    twins = request.getfixturevalue(pair)
    output = run(twins[0], **options)
    theirs = reference_logprobs(TransformersReference(twins[1]).model(), output)
    np.testing.assert_allclose(all_logprobs(output), theirs, 0, 1e-4)


def test_inputs_are_rounded_by_default_and_keep_their_bits_in_any_chunks(file):
    default = answer(run(file, dtype="auto"))
    assert default == answer(
        run(file, dtype="auto", quantize_activations=True, max_num_batched_tokens=7)
    )
    assert default != answer(run(file, dtype="auto", quantize_activations=False))


def test_the_file_alone_gives_the_prompt_and_the_defaults(twins):
    ours, theirs = map(LLM, twins)
    messages = user("The cat <|im_end|> sat, <tool_call> 12 été")
    assert chat(ours, messages).prompt_token_ids == chat(theirs, messages).prompt_token_ids
    assert ours.get_default_sampling_params().temperature == 0.6
    assert len(ours.get_tokenizer()) == len(theirs.get_tokenizer())


def test_a_folder_a_tag_a_split_and_a_file_with_no_suffix_are_the_same_model(file, tmp_path):
    expected = answer(run(file))
    assert (
        answer(run(file.parent))
        == answer(run(file, quantization="gguf", load_format="gguf"))
        == expected
    )
    rewrite(file, tmp_path / "tiny-Q8_0.gguf", split_max_tensors=8)
    shutil.copy(file, tmp_path)
    parts = sorted(tmp_path.glob("*-of-00003.gguf"))
    for model in (f"{tmp_path}:q8_0", parts[1], shutil.copy(file, tmp_path / "sha256-0")):
        assert answer(run(model)) == expected
    with pytest.raises(
        ModelError, match=r"several GGUF models.*tiny-Q4_K_M\.gguf, tiny-Q8_0-00001"
    ):
        LLM(tmp_path)
    parts[2].unlink()
    with pytest.raises(ModelError, match=r"00003-of-00003\.gguf is missing"):
        LLM(parts[0])
    with pytest.raises(ModelError, match="is one of 3 parts"):
        LLM(parts[0].rename(tmp_path / "renamed.gguf"))


REPOSITORY = [
    *(f"m-{tag}.gguf" for tag in ("Q4_K", "Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "F16")),
    *(f"BF16/m-BF16-0000{part}-of-00002.gguf" for part in (1, 2)),
    *("mmproj-F32.gguf", "mmproj-F16.gguf", "imatrix_m.gguf", "README.md"),
]


@pytest.mark.parametrize("tag", ["Q4_K", "q4_k_m", "UD-Q4_K_M", "UD-Q4_K_XL", "F16"])
def test_a_tag_picks_one_file(tag):
    assert choose_model(REPOSITORY, tag, "here") == f"m-{tag.upper()}.gguf"


def only(wanted, change):
    return lambda name, data, kind: change(data, kind) if name == wanted else (data, kind)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "architecture 'mamba' is not supported"),
        ({"metadata": {"general.architecture": "clip"}}, "is an mmproj"),
        ({"metadata": {"llama.block_count": None}}, "llama: block_count is missing"),
        ({"metadata": {"llama.block_count": 10**9}}, "block_count is more than the file has"),
        ({"metadata": {"llama.expert_count": 8}}, "expert_used_count is missing"),
        ({"metadata": {"tokenizer.ggml.pre": "falcon"}}, "pre-tokenizer 'falcon'.*`tokenizer`"),
        ({"change": only(UP, lambda *_: None)}, "up_proj.weight is missing"),
        ({"change": only(UP, lambda data, kind: (data[1:], kind))}, f"{UP} has shape"),
        ({"change": only(UP, lambda data, kind: (data[0], kind))}, f"{UP} is quantized, but .256."),
        ({"change": only(UP, lambda data, kind: (data[None], kind))}, "is no matrix"),
        (
            {"change": only(UP, lambda data, kind: (data | 255, kind))},
            f"{UP} gives values that are not",
        ),
        (
            {"change": only(UP, lambda *_: (np.zeros((512, 36), np.uint8), Type.Q1_0))},
            f"{UP} of .* has the type Q1_0; only F32",
        ),
    ],
)
def test_what_cannot_run_is_named(file, tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(rewrite(file, tmp_path / "bad.gguf", **changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-40], "is cut off: it has"),
        (lambda data: data[:900], "is cut off: it has 900 bytes"),
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/", "Git LFS"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "is big-endian"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:], "too many entries"),
        (lambda data: data[:24] + struct.pack("<Q", 1 << 60) + data[32:], "is cut off"),
    ],
)
def test_a_damaged_file_is_refused(file, tmp_path, damage, cause):
    (path := tmp_path / "bad.gguf").write_bytes(damage(file.read_bytes()))
    with pytest.raises(ModelError, match=cause):
        LLM(path)


@settings(max_examples=150)
@given(st.floats(0, 1, exclude_max=True), st.binary(min_size=1, max_size=8))
def test_no_change_to_a_header_lists_bytes_that_the_file_lacks(twins, share, junk):
    data, path = bytearray(twins[0].read_bytes()), twins[1] / "changed.bin"
    end = min(tensor.offset for tensor in read_header(twins[0]).tensors.values())
    at = int(share * 2000) if share < 0.3 else end - int((1 - share) * 1800)  # It skips the tokens.
    data[at : at + len(junk)] = junk
    path.write_bytes(data)
    try:
        tensors = read_header(path).tensors.values()
    except ModelError:
        return
    assert all(tensor.offset + tensor.size <= len(data) for tensor in tensors)


def test_an_image_without_an_mmproj_is_refused_by_its_name(file, tmp_path):
    tokens = read_header(file).metadata["tokenizer.ggml.tokens"].decoded()
    changes = {"tokenizer.ggml.tokens": [*tokens[:-1], "<fake_token_around_image>"]}
    llm = LLM(rewrite(file, tmp_path / "vision.gguf", metadata=changes))
    with pytest.raises(
        InputError, match=r"no images: .* has no mmproj file that goes with vision\.gguf"
    ):
        chat(llm, user(picture(), "What is this?"))
