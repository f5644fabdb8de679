"""Our own parsers, on whatever they may be given: URLs, tensors, quant state, YAML and JSONL."""

import base64
import contextlib
import json
from itertools import islice
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from foveal import InputError
from foveal.bench.datasets import Custom
from foveal.cli.serve_config import read_config
from foveal.errors import ModelError
from foveal.media.tensors import read_tensor
from foveal.media.urls import Reach, read_data_url
from foveal.prompts.modalities import MODALITIES
from foveal.weights.quant.bitsandbytes.stored import gather_layers
from foveal.weights.safetensors_file import StoredTensor

SPELLINGS = [
    lambda text: text.rstrip("="),
    lambda text: text.replace("+", "-").replace("/", "_"),
    lambda text: "\r\n".join(text[start : start + 7] for start in range(0, len(text), 7)),
    lambda text: quote(text, safe=""),
]


@given(
    st.binary(),
    st.sampled_from(["", "image/png", "IMAGE/JPG"]),
    st.permutations([";base64", ";charset=utf-8", '; name="a,b;c.png"']),
    st.sets(st.sampled_from(range(len(SPELLINGS)))),
)
@example(b"\xff" * 50_000, "", [";base64"], {3})  # Escapes, in several pieces.
def test_a_data_url_gives_its_bytes_however_it_is_spelled(data, kind, parameters, spellings):
    text = base64.b64encode(data).decode()
    for number in sorted(spellings):
        text = SPELLINGS[number](text)
    assert read_data_url(f"data:{kind}{''.join(parameters)},{text}") == data


FRAMES = st.lists(st.binary(min_size=1), min_size=1, max_size=4)


def listed(frames):
    return ",".join(base64.b64encode(frame).decode() for frame in frames)


@given(FRAMES)
def test_a_data_url_of_frames_gives_each_frame(frames):
    assert (
        MODALITIES["video"].fetched(f"data:video/jpeg;base64,{listed(frames)}", Reach()) == frames
    )


@given(FRAMES, st.sampled_from([*';"é\0\ud800', "%G", "%2C", "=A"]), st.data())
def test_a_data_url_with_a_stray_character_is_refused(frames, stray, data):
    """A lenient decoder would skip it, and give other bytes than were sent."""
    text = listed(frames)
    at = data.draw(st.integers(0, len(text)))
    with pytest.raises(InputError, match="base64 is invalid"):
        MODALITIES["video"].fetched(
            f"data:video/jpeg;base64,{text[:at]}{stray}{text[at:]}", Reach()
        )


@pytest.mark.parametrize("header", ["", "video/mp4", "video/jpeg"])
def test_a_data_url_that_is_not_in_base64_is_refused(header):
    with pytest.raises(InputError, match="must be in base64"):
        MODALITIES["video"].fetched(f"data:{header},QUFB", Reach())


@given(st.sampled_from(["", ";base64,", "video/jpeg;base64,"]), st.text('AQ=,;%2"é \ud800'))
@example(";base64,", "QQ")  # Random text is nearly always refused, so these test the bound.
@example(";base64,", "QQQ")
@example("video/jpeg;base64,", "QQ,QQQQ")
def test_any_data_url_gives_no_more_than_it_holds_or_is_refused(header, rest):
    with contextlib.suppress(InputError):
        found = MODALITIES["video"].fetched(f"data:{header}{rest}", Reach())
        assert len(b"".join(found) if isinstance(found, list) else found) <= len(rest) * 3 // 4


@pytest.mark.parametrize(
    "header", [b"{'shape': (2,", b"{'descr': '<2,)', 'fortran_order': False, 'shape': ()}"]
)
def test_a_broken_npy_header_is_refused(header):
    with pytest.raises(InputError, match=r"neither a \.npy file"):
        read_tensor(b"\x93NUMPY\1\0" + bytes([len(header), 0]) + header)


STATE = {
    "quant_type": "nf4",
    "blocksize": 64,
    "shape": [2, 24],
    "nested_blocksize": 256,
    "nested_offset": 0.5,
}
ODD = st.one_of(
    st.sampled_from([None, True, "64", {}, 0, -1, 2**30, 2**31, 2**63, 10**400, 1e39]),
    st.integers(1, 99),
    st.floats(),
    st.lists(st.sampled_from([0, 1, 2, 24, 48, True, 2.0, 2**70]), max_size=3),
)


def rows_under(state, path):
    """Of a nested 4-bit layer whose one scale is 1 + nested_offset."""
    arrays = {
        "": np.arange(24, dtype="u1"),
        ".absmax": np.zeros(1, "u1"),
        ".quant_map": np.arange(16, dtype="f4"),
        ".nested_absmax": np.ones(1, "f4"),
        ".nested_quant_map": np.ones(256, "f4"),
        ".quant_state.bitsandbytes__nf4": np.frombuffer(state, "u1"),
    }
    path.write_bytes(b"".join(array.tobytes() for array in arrays.values()))
    tensors, offset = {}, 0
    for end, array in arrays.items():
        name, dtype = f"a.weight{end}", "U8" if array.itemsize == 1 else "F32"
        tensors[name] = StoredTensor(name, dtype, array.shape, path, offset, array.nbytes)
        offset += array.nbytes
    [rows] = gather_layers(tensors)["a.weight"].quantized_pieces()
    return rows


@given(st.sampled_from(list(STATE)), ODD)
@example("blocksize", 64)  # The sound state, which must not be refused.
@example("blocksize", 2**63)
@example("nested_blocksize", 2**63)
@example("nested_offset", 10**400)
@example("nested_offset", None)
def test_any_quant_state_gives_the_right_weights_or_is_refused(tmp_path_factory, key, value):
    state, path = STATE | {key: value}, tmp_path_factory.getbasetemp() / "layer"
    try:
        codes, [scales], _, splits = rows_under(json.dumps(state).encode(), path)
    except ModelError as error:
        assert "tensor a.weight" in str(error)
        assert state != STATE
    else:
        assert list(codes.shape) == state["shape"]
        assert codes.ravel().tolist() == [half for byte in range(24) for half in divmod(byte, 16)]
        assert (scales == np.float32(1) + np.float32(state["nested_offset"])).all()
        assert (splits > 0).all()


@pytest.mark.parametrize("state", [b"[" * 5000, b"\xff", b"[]", b"1" * 5000], ids=range(4))
def test_quant_state_that_is_no_object_is_refused(tmp_path, state):
    with pytest.raises(ModelError, match="does not hold a JSON object"):
        rows_under(state, tmp_path / "layer")


YAML = "api-key: 0123\nrevision: 2024-13-45\nenable-log-requests: no\na.b_C: false\nb: [x, 1.10]\n"


@pytest.mark.parametrize(
    "content",
    [
        YAML.encode(),
        YAML.replace("\n", "\r").encode("utf-8-sig"),
        YAML.replace("\n", " \r\n\r\n").encode("utf-16-le"),
        YAML.replace("api-key", "API_Key").encode(),
        f"---\n{YAML}---\n".encode(),
    ],
    ids=range(5),
)
def test_yaml_as_people_save_it(tmp_path, content):
    (path := tmp_path / "a.yaml").write_bytes(content)
    assert [word for own in read_config(str(path)).flags.values() for word in own] == [
        "--api-key=0123",
        "--revision=2024-13-45",
        "--no-enable-log-requests",
        "--a.b_C=false",
        '--b=["x", "1.10"]',
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"Max_Num_Seqs: 2", "max-num-seqs is set on line 1 already"),
        (b"model: caf\xe9", "it is not UTF-8"),
        (b"model: \x1a", "special characters"),
        (b"max model len: 5", "'max model len' is not the name of a flag"),
        (b"api-key: [a: b]", "api-key must list plain values"),
        (b"hf-overrides: &a {b: *a}", "Circular"),
        (b"hf-overrides: {a: !!bool maybe}", "'maybe'"),
        (b"hf-overrides: {a: !!python/name:len ''}", "could not determine a constructor"),
    ],
)
def test_a_bad_line_of_yaml_is_named(tmp_path, line, cause):
    (path := tmp_path / "a.yaml").write_bytes(b"max-num-seqs: 1\r\n\r\n" + line)
    with pytest.raises(InputError, match=f"a.yaml, line 3: {cause}"):
        read_config(str(path))


@pytest.mark.parametrize("between", ["\r", "\r\r\n", "\n\ufeff"])
def test_jsonl_as_people_save_it(tmp_path, between):
    clean = '{"prompt": "a", "output_tokens": 5}\n{"prompt": "b", "image": "data:,"}'
    odd = clean.replace("prompt", "Prompt").replace("output_tokens", "Output Tokens ")
    (tmp_path / "clean").write_text(clean)
    (tmp_path / "odd").write_bytes(odd.replace("image", "IMAGE").replace("\n", between).encode())
    read = (Custom(tmp_path / name).samples(None, chat=True, seed=0) for name in ("odd", "clean"))
    found, expected = ([*islice(samples, 6)] for samples in read)
    assert found == expected and {sample.prompt for sample in found} == {"a", "b"}
    (tmp_path / "odd").write_text('{"prompt": "a", "Prompt": "b"}')
    with pytest.raises(InputError, match="line 1: it has prompt twice"):
        Custom(tmp_path / "odd")
