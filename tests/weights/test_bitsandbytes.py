"""The formats of bitsandbytes, against the package itself and transformers."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from foveal import LLM, ModelError
from foveal.cli import main
from foveal.utils import system
from foveal.verify.reference import dequantized
from foveal.weights.safetensors_writer import Writer
from support import checkpoints
from support.families.quantized import four_bit, int8, is_linear, plain, quantize
from support.helpers import (
    EXAMPLES,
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

UP = "model.layers.1.mlp.up_proj"
STATE = f"{UP}.weight.quant_state.bitsandbytes__nf4"
FORMATS = {
    "nf4": [four_bit()],
    "nested fp4": [four_bit("fp4", nested=True)],
    "small blocks": [four_bit(nested=True, blocksize=32)],
    "large blocks": [four_bit(blocksize=4096)],
    "stored as bf16": [four_bit(nested=True, storage=torch.bfloat16)],
    "stored as float32": [four_bit(storage=torch.float32)],
    "int8": [int8],
    "partly 16-bit": [four_bit(nested=True), plain],
    "all at once": [four_bit(), int8, four_bit("fp4"), plain, four_bit(blocksize=128)],
}


def logprobs(folder, **options):
    llm = LLM(folder, dtype="float32", max_logprobs=-1, **options)
    return all_logprobs(generate(llm, token_ids(40), every_logprob(1)))


@pytest.fixture(scope="module")
def even_folder(tmp_path_factory):
    """A wider storage type needs matrices that fill it."""
    return checkpoints.save_llama(
        tmp_path_factory.mktemp("even"), hidden_size=96, intermediate_size=108
    )


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_what_its_decoded_weights_give(
    even_folder, tmp_path, monkeypatch, name, backend
):
    monkeypatch.setattr("foveal.weights.quant.bitsandbytes.stored.PIECE_BYTES", 1000)
    quantized, decoded = quantize(even_folder, tmp_path, FORMATS[name])
    ours = logprobs(quantized, backend=backend)
    np.testing.assert_allclose(ours, logprobs(decoded), 0, 1e-4)
    assert np.abs(ours - logprobs(even_folder)).max() > 1e-2


def test_a_quantized_head_an_odd_count_and_side_tensors_in_another_shard(tmp_path):
    (source := tmp_path / "source").mkdir()
    checkpoints.save_llama(source, hidden_size=75, num_attention_heads=5, num_key_value_heads=1)
    quantized, decoded = quantize(
        source, tmp_path, [four_bit(nested=True)], lambda n, t: is_linear(n, t) or "lm_head" in n
    )
    tensors = {k: v.clone() for k, v in load_file(quantized / "model.safetensors").items()}
    (quantized / "model.safetensors").unlink()
    files = {
        name: "a.safetensors" if name.endswith("weight") else "b.safetensors" for name in tensors
    }
    for file in set(files.values()):
        checkpoints.save_file(
            {k: v for k, v in tensors.items() if files[k] == file}, quantized / file
        )
    checkpoints.write_json(quantized / "model.safetensors.index.json", {"weight_map": files})
    np.testing.assert_allclose(logprobs(quantized), logprobs(decoded), 0, 1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp.up_proj"]},
        {"load_in_8bit": True},
    ],
)
def test_gemma_as_transformers_and_bitsandbytes_save_it(family, tmp_path, settings):
    folder, reference = family("gemma2")
    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.Gemma2ForCausalLM.from_pretrained(
        folder,
        quantization_config=config,
        dtype=torch.float32,
        device_map="cpu",
        attn_implementation="eager",
    )
    model.save_pretrained(tmp_path)
    reference.processor.save_pretrained(tmp_path)
    output = generate(
        LLM(tmp_path, dtype="float32", max_logprobs=-1), token_ids(60), every_logprob()
    )
    np.testing.assert_allclose(
        all_logprobs(output), reference_logprobs(model.dequantize(torch.float32), output), 0, 1e-4
    )
    if "bnb_4bit_use_double_quant" in settings:  # As unsloth publishes it.
        script = [sys.executable, EXAMPLES / "bitsandbytes_gemma.py", tmp_path]
        lines = subprocess.run(script, capture_output=True, check=True).stdout.splitlines()
        assert [b"' -> " in line for line in lines] == [True] * 3


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "bitsandbytes"},
        {"load_format": "bitsandbytes"},
        dict.fromkeys(("quantization", "load_format"), "bitsandbytes"),
    ],
)
def test_in_flight_is_bitsandbytes_nf4_and_shows_its_progress(
    text_folder, tmp_path, monkeypatch, capsys, options
):
    monkeypatch.setattr("foveal.weights.safetensors_file.PIECE_BYTES", 1000)
    ours = logprobs(text_folder, **options)
    assert "Quantizing to NF4: 100%" in capsys.readouterr().err
    np.testing.assert_array_equal(ours, logprobs(quantize(text_folder, tmp_path, [four_bit()])[0]))


def test_the_layers_that_a_checkpoint_left_in_16_bits_stay_so(text_folder, tmp_path):
    quantized, _ = quantize(text_folder, tmp_path, FORMATS["partly 16-bit"])
    np.testing.assert_array_equal(
        logprobs(quantized, quantization="bitsandbytes"), logprobs(quantized)
    )


def test_memory_is_planned_for_the_packed_size(tmp_path, monkeypatch):
    folder = checkpoints.save_llama(tmp_path, hidden_size=384, intermediate_size=4096)  # 20 MB
    monkeypatch.setattr(system, "available_memory", lambda: 12 << 20)
    small = {"max_num_batched_tokens": 16}
    with pytest.raises(ModelError, match=r"would fit with .*quantization='bitsandbytes'"):
        LLM(folder, **small)
    assert generate(LLM(folder, quantization="bitsandbytes", **small), "cat").finished


def state_with(old, new):
    def change(tensors):
        text = tensors[STATE].numpy().tobytes()
        assert old in text
        tensors[STATE] = torch.tensor([*text.replace(old, new)], dtype=torch.uint8)

    return change


def changed(end, change):
    return lambda tensors: tensors.update({UP + end: change(tensors[UP + end]).contiguous()})


def without(*ends):
    return lambda tensors: [tensors.pop(UP + end) for end in ends]


@pytest.mark.parametrize(
    ("format_", "damage", "cause"),
    [
        (
            four_bit(),
            without(STATE.removeprefix(UP)),
            "weight is quantized, but its quant state is missing",
        ),
        (
            four_bit(),
            without(STATE.removeprefix(UP), ".weight.absmax", ".weight.quant_map"),
            "weight is quantized, but its quant state",
        ),
        (four_bit(), without(".weight"), "weight is missing, though"),
        (four_bit(), without(".weight.absmax"), "weight.absmax is missing"),
        (
            four_bit(),
            changed(".weight.absmax", lambda t: t[1:]),
            r"weight.absmax is F32 of shape \[130\].*131 values",
        ),
        (four_bit(), changed(".weight.absmax", lambda t: t.byte()), "weight.absmax is U8"),
        (
            four_bit(),
            changed(".weight.absmax", lambda t: t / 0),
            "weight.absmax gives values that are not finite",
        ),
        (
            four_bit(),
            changed(".weight.quant_map", lambda t: t[:8]),
            "weight.quant_map is F32 of shape",
        ),
        (four_bit(), changed(".weight", lambda t: t[1:]), "weight has 4172 bytes"),
        (four_bit(), state_with(b"{", b""), "weight.quant_state.* does not hold a JSON object"),
        (four_bit(), state_with(b"nf4", b"fp4"), "weight.quant_state.*must both be nf4, or fp4"),
        (
            four_bit(),
            state_with(b'"blocksize": 64', b'"blocksize": 0'),
            "weight.quant_state.*blocksize must be positive",
        ),
        (four_bit(), state_with(b"[107, 78]", b"[78, 107]"), r"weight has shape \[78, 107\]"),
        (
            four_bit(),
            state_with(b"[107, 78]", b"[8346]"),
            "weight.quant_state.*not the shape of a linear",
        ),
        (
            four_bit(nested=True),
            without(".weight.nested_absmax"),
            "weight.nested_absmax is missing",
        ),
        (
            four_bit(nested=True),
            state_with(b"nested_offset", b"other"),
            "weight.quant_state.*nested_offset is missing",
        ),
        (four_bit(nested=True), state_with(b"nested_blocksize", b"other"), "weight.absmax is U8"),
        (four_bit(), lambda t: t.update({f"{UP}.SCB": torch.ones(107)}), "SCB does not go with"),
        (int8, without(".SCB"), "SCB is missing"),
        (int8, changed(".SCB", lambda t: t[1:]), "SCB is F32 of shape"),
        (int8, changed(".weight_format", lambda t: t + 2), "weight_format is not 0"),
    ],
)
def test_a_bad_quant_state_is_refused_by_its_tensor_s_name(
    text_folder, tmp_path, format_, damage, cause
):
    quantized, _ = quantize(text_folder, tmp_path, [format_])
    with pytest.raises(ModelError, match=f"tensor {UP}.{cause}"):
        LLM(checkpoints.copy_with(quantized, quantized, damage))


def test_what_cannot_be_quantized_is_refused(text_folder, tmp_path):
    broken = checkpoints.copy_with(
        text_folder, tmp_path / "nan", changed(".weight", lambda t: t / 0)
    )
    with pytest.raises(ModelError, match=f"tensor {UP}.weight holds NaN or infinity"):
        LLM(broken, quantization="bitsandbytes")


@pytest.mark.parametrize(
    "name",
    [
        "gemma2",
        "idefics3",
        "llava-1.5",
        "llava-interleave",
        "pixtral-hf",
        "qwen2.5-vl",
        "minicpmv-4.5",
    ],
)
def test_quantize_writes_what_bitsandbytes_would_and_transformers_loads_it(family, tmp_path, name):
    folder, reference = family(name)
    out = tmp_path / "new" / "nf4"
    assert main(["quantize", str(folder), str(out)]) == 0
    messages = user("The cat", *[picture(100, 50)] * (name != "gemma2"))
    assert answer(chat(LLM(out), messages)) == answer(
        chat(LLM(folder, quantization="bitsandbytes"), messages)
    )

    quantized, decoded = quantize(folder, tmp_path, [four_bit()])
    ours, theirs = (load_file(path / "model.safetensors") for path in (out, quantized))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    if name != "minicpmv-4.5":
        architecture = getattr(transformers, reference.config.architectures[0])
        model, report = architecture.from_pretrained(
            out, dtype="float32", device_map="cpu", output_loading_info=True
        )
        assert not any(report.values())
        expected = architecture.from_pretrained(decoded, dtype="float32").state_dict()
        # transformers rounds what it decodes to the stored type.
        torch.testing.assert_close(
            dequantized(model).state_dict(), expected, rtol=2**-8, atol=0, check_dtype=False
        )


@pytest.mark.parametrize(
    ("error", "status"), [(OSError(28, "No space left on device"), 1), (KeyboardInterrupt(), 130)]
)
def test_quantize_leaves_nothing_behind_when_it_fails(
    text_folder, tmp_path, monkeypatch, error, status
):
    def append(self, name, piece):
        if name.startswith(UP):
            raise error

    monkeypatch.setattr(Writer, "append", append)
    assert main(["quantize", str(text_folder), str(tmp_path / "out")]) == status
    assert not any(tmp_path.iterdir())


def test_quantize_refuses_to_overwrite_or_to_repeat_itself(text_folder, family, tmp_path, capsys):
    assert main(["quantize", str(text_folder), str(tmp_path)]) == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for source, out, cause in [
        (text_folder, tmp_path, "exists already"),
        (text_folder, tmp_path / "config.json", "exists already"),
        (tmp_path, tmp_path / "again", "is quantized already"),
        (family("pixtral-mistral").folder, tmp_path / "again", "Mistral's layout"),
    ]:
        assert main(["quantize", str(source), str(out)]) == 1
        assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
