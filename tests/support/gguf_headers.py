"""GGUF files of any size with given keys. Their tensors are holes, which take no disk."""

import itertools
import math
import os
import re
from collections import defaultdict

import gguf
import numpy as np
import transformers
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from foveal.hub.settings import Settings
from foveal.models import find_family
from foveal.options import EngineOptions
from foveal.weights.dry_run import blank_weights
from foveal.weights.gguf.header import read_header
from foveal.worker.model_spec import ModelSpec
from support.random_checkpoint import hub_shapes, write_json

NORMAL, CONTROL, UNUSED = 1, 3, 5
ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
# What llama.cpp's converter renames before it asks its table.
RENAMED = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.(sinks|layer_scalar)$": r".\1.weight",
    r"\.router\.scale$": ".router.proj.scale",
    r"\.router\.per_expert_scale$": ".experts.down_proj.scale",
}


def tensor_shapes(architecture, folder):
    """Of the text model whose config.json is in the folder, by the `gguf` package's names."""
    config, shapes = Settings.read(folder / "config.json"), {}
    table = gguf.TensorNameMap(ARCHITECTURES[architecture], config.size("num_hidden_layers"))
    for name, shape in hub_shapes(folder).items():
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        names = [name]
        if match := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            names, shape = [match[1] + match[3]], (int(match[2]) + 1, *shape)
        elif match := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", name):
            experts, *rest = shape
            outputs, *inputs = rest[::-1] if architecture == "gpt-oss" else rest
            parts = [match[2]] if architecture == "gemma4" else match[2].split("_")
            names = [f"{match[1]}.{p}_proj.{'bias' if match[3] else 'weight'}" for p in parts]
            shape = experts, outputs // len(parts), *inputs
        elif name.endswith(("conv1d.weight", "shared_expert_gate.weight")):
            shape = tuple(size for size in shape if size > 1)
        for each in names:
            shapes[table.get_name(each, (".weight", ".bias", ".scale")) or each] = shape
    return shapes


def rotary_divisors(architecture, folder):
    """What the converter stores for Llama 3's scaling and for Gemma 4's, if anything."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if architecture == "gemma4":
        share = config.rope_parameters["full_attention"]["partial_rotary_factor"]
        pairs = Settings.read(folder / "config.json").size("global_head_dim") // 2
        return np.where(np.arange(pairs) < share * pairs, 1, 1e30)
    if config.rope_parameters.get("rope_type") != "llama3":
        return None
    scaled = transformers.ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0].numpy()
    return config.rope_parameters["rope_theta"] ** -np.linspace(0, 1, len(scaled), False) / scaled


def vocabulary(model, size, special, padding=0):
    """The keys of a tokenizer of bytes. `special` has the text and the type of some ids."""
    letters = sorted(ByteLevel.alphabet())
    plain = letters if model == "gpt2" else [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab"]
    texts = itertools.chain(plain, ["ab"], (f"<word {n}>" for n in itertools.count()))
    entries = [special.get(id_) or (next(texts), NORMAL) for id_ in range(size - padding)]
    entries += [(f"[PAD{id_}]", UNUSED) for id_ in range(size - padding, size)]
    tokens, types = map(list, zip(*entries, strict=True))
    joins = {"scores": [0.0] * size} if model == "llama" else {"merges": ["a b"]}
    own = {"model": model, "tokens": tokens, "token_type": types, **joins}
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def write_header(path, metadata, like, types=("F32",), architecture=None):
    """Its tensors are those of the config `like`, and its matrices take the types in turn."""
    (folder := path.with_suffix(".like")).mkdir(exist_ok=True)
    write_json(folder / "config.json", like)
    keys = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, name := keys.pop("general.architecture"))
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    shapes = tensor_shapes(architecture or name, folder)
    turns = defaultdict(itertools.cycle(types).__next__)
    values = {name: -np.ones(shape) for name, shape in shapes.items() if name.endswith("ssm_a")}
    if (divisors := rotary_divisors(architecture or name, folder)) is not None:
        values["rope_freqs.weight"], shapes["rope_freqs.weight"] = divisors, divisors.shape
    size = 0
    for name, shape in shapes.items():
        # llama.cpp's quantizer gives an expert's gate and up parts one type.
        turn = turns[re.sub("(gate|up)_exps", "exps", name)]
        kind = Type[turn] if len(shape) > 1 and name.endswith("weight") else Type.F32
        kind = Type.F32 if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind
        weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(
            name, shape, np.float32, n := math.prod(shape) // weights * block_bytes, kind
        )
        size += n + writer.data_alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + size)
    if values:
        with path.open("r+b") as file:
            for name, tensor in read_header(path).tensors.items():
                file.seek(tensor.offset)
                file.write(np.float32(values.get(name, [])).tobytes())
    return path


def _attributes(value):
    """A layer's settings and those of its parts, with numbers rounded as float32 rounds them."""
    if isinstance(value, float | np.ndarray):
        return np.float32(value).tolist()
    if isinstance(value, list | tuple):
        return [*map(_attributes, value)]
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if hasattr(value, "__dict__"):
        return {"class": type(value).__name__} | {k: _attributes(v) for k, v in vars(value).items()}
    return value


def assert_decoder_is_like(path, like):
    """Builds both with no arithmetic. The file's takes each of its tensors, in its own shape."""
    spec = ModelSpec(path, EngineOptions(str(path)))
    checkpoint, theirs = spec.open_checkpoint(), Settings(like, "like")
    ours = spec.family.build(spec.config, blank_weights(checkpoint)).decoder
    checkpoint.require_all_used()
    theirs = find_family(theirs).build(theirs, blank_weights()).decoder
    for name in ("context_length", "default_length", "embedding_scale", "norm", "blocks"):
        assert _attributes(getattr(ours, name)) == _attributes(getattr(theirs, name)), name
    assert ours.config.logit_cap == theirs.config.logit_cap
    for name in ("rope", "window_rope"):
        ropes = [getattr(decoder.config, name) for decoder in (ours, theirs)]
        if any(ropes):  # Text has the same position on each axis.
            np.testing.assert_allclose(*(rope.gain for rope in ropes), 1e-6)
            np.testing.assert_allclose(
                *(r.table(ours.context_length).sum(0) for r in ropes), 1e-5, 1e-20
            )
