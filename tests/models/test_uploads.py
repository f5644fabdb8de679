"""The files of real uploads, from the folder in FOVEAL_UPLOADS. They have no weights.

It has a subfolder for each, whose case.json tells its kind. `like` there names another subfolder,
or after an @ one of the folder `models` beside it.
"""

import re
import shutil

import numpy as np
import peft
import pytest
import torch

from foveal import LLM, LoRARequest, ModelError
from foveal.hub.settings import Settings, merged
from foveal.models import find_family
from foveal.models.gemma4 import unified
from foveal.options import EngineOptions
from foveal.verify.processors import load_config
from foveal.verify.reference import fold_attn_factor
from foveal.weights.dry_run import blank_weights
from foveal.weights.safetensors_file import read_header
from foveal.worker.model_spec import ModelSpec
from support import checkpoints, gguf_headers, uploads
from support.engines import model_of
from support.families.reference import TransformersReference
from support.gguf_headers import CONTROL
from support.helpers import all_logprobs, chat, every_logprob, picture, user
from support.uploads import ROOT, folder_of, read

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not ROOT.is_dir(), reason="FOVEAL_UPLOADS names no folder"),
]

CASES = {path.parent.name: read(path) for path in sorted(ROOT.glob("*/case.json"))}
CASES.get("mistralai--Mixtral-8x7B-v0.1", {}).pop("unclaimed", None)  # Foveal has it now.
UNIFIED = "google--gemma-4-12B-it"  # Foveal has this too, but the folder only names its class.
QUESTION = "The cat sat on the mat, and then the dog came in from the rain."
# The real ids of the tokens that end an answer, by the architecture of a GGUF.
END_TOKENS = {
    "gpt-oss": {
        199_999: "<|endoftext|>",
        200_002: "<|return|>",
        200_007: "<|end|>",
        200_012: "<|call|>",
    },
    "gemma3": {1: "<eos>", 106: "<end_of_turn>"},
    "gemma4": {1: "<eos>", 50: "<|tool_response>", 106: "<turn|>"},
    "qwen35": {248_044: "<|endoftext|>", 248_046: "<|im_end|>"},
}
END_TOKENS["qwen35moe"] = END_TOKENS["qwen35"]


def named(*kinds, unclaimed=False):
    return [
        name
        for name, case in CASES.items()
        if case["kind"] in kinds and case.get("unclaimed", False) == unclaimed
    ]


def test_every_folder_is_of_a_kind_that_is_run():
    assert {*CASES} == {path.name for path in ROOT.iterdir() if path.is_dir()}
    run = named("hf", "layout", "lora", "gguf", "config-only", "template")
    run += named("hf", "config-only", "gguf", unclaimed=True)
    for name in CASES.keys() - run:
        assert [path.name for path in (ROOT / name).iterdir()] == ["case.json"]
        assert CASES[name]["kind"] == "none"


def assert_answers_alike(llm, reference, **keywords):
    sees = hasattr(reference.config, "vision_config")
    messages = user(picture(70, 45), QUESTION) if sees else [{"role": "user", "content": QUESTION}]
    output, inputs = chat(llm, messages, every_logprob(1), **keywords), reference.prepare(messages)
    assert output.prompt_token_ids == inputs.ids
    expected = reference.logprobs(inputs, output.outputs[0].token_ids)
    np.testing.assert_allclose(all_logprobs(output), expected, 0, 3e-4)


def load(folder, **options):
    # The largest image of the real processors would take most of the test's time to plan for.
    limits = {"image": {"count": 1, "width": 70, "height": 45}, "video": 0}
    sees = "vision_config" in read(folder / "config.json")
    options |= {"limit_mm_per_prompt": limits} if sees else {}
    return LLM(folder, dtype="float32", max_logprobs=-1, max_num_seqs=1, **options)


def without_numbers(names):
    """Also without the ends that depend on a layer's format."""
    return {re.sub(r"\d+|(?<=weight)_scale.*", "", name) for name in names}


@pytest.mark.parametrize("name", named("hf"))
def test_a_checkpoint_answers_as_in_transformers(name, tmp_path, family):
    upload = ROOT / name
    plain = uploads.save_plain(upload, tmp_path / "plain", family)
    folder, twin = uploads.in_own_format(upload, plain, tmp_path)
    if (index := upload / "model.safetensors.index.json").exists():
        stored = (tensor.name for tensor in read_header(folder / "model.safetensors"))
        assert without_numbers(stored) == without_numbers(read(index)["weight_map"])
    llm, reference = load(folder), TransformersReference(twin)
    fold_attn_factor(reference.config)
    assert_answers_alike(llm, reference)
    # Each of these configs gives its context as it is after any scaling.
    context = reference.config.get_text_config().max_position_embeddings
    assert model_of(llm).decoder.context_length == context


@pytest.mark.parametrize("name", named("layout"))
def test_a_layout_of_tensors_answers_as_in_transformers(name, tmp_path, family):
    plain = uploads.save_plain(folder_of(CASES[name]["like"]), tmp_path / "plain", family)
    folder, twin = uploads.in_layout(ROOT / name, CASES[name], plain, tmp_path)
    assert_answers_alike(load(folder), TransformersReference(twin))


@pytest.mark.parametrize("name", named("lora"))
@pytest.mark.filterwarnings("ignore:.*base_model_name_or_path")
def test_an_adapter_answers_as_in_peft(name, tmp_path, family):
    base = uploads.save_plain(folder_of(CASES[name]["like"]), tmp_path / "base", family)
    reference, folder = TransformersReference(base), tmp_path / "adapter"
    torch.manual_seed(0)
    model = peft.get_peft_model(reference.model(), peft.LoraConfig.from_pretrained(ROOT / name))
    for key, weight in model.named_parameters():
        if "lora_B" in key:
            weight.data.normal_(std=0.05)
    model.save_pretrained(folder, save_embedding_layers=False)
    shutil.copyfile(ROOT / name / "adapter_config.json", folder / "adapter_config.json")
    reference.model = lambda _: model.eval()
    request = LoRARequest(name, 1, folder)
    assert_answers_alike(load(base, enable_lora=True), reference, lora_request=request)


@pytest.mark.parametrize("name", named("config-only"))
def test_mistral_s_own_config_gives_its_sizes(name):
    params, spec = read(ROOT / name / "params.json"), ModelSpec(ROOT / name, EngineOptions(""))
    model = spec.family.build(spec.config, blank_weights())
    c, heads = model.decoder.config, tuple(params[k] for k in ("n_heads", "n_kv_heads", "head_dim"))
    assert (c.width, c.layers, c.heads) == (params["dim"], params["n_layers"], heads)
    assert (c.rope.theta, c.epsilon) == (params["rope_theta"], params["norm_eps"])
    assert len(model.encode.tower.blocks) == params["vision_encoder"]["num_hidden_layers"]


def test_gemma_4_12b_is_known_by_its_published_name():
    assert find_family(Settings.read(ROOT / UNIFIED / "config.json")) is unified.FAMILY


@pytest.mark.parametrize("name", sorted({*named("hf", "config-only", unclaimed=True)} - {UNIFIED}))
def test_another_family_is_refused_by_its_name(name):
    [architecture] = read(ROOT / name / "config.json")["architectures"]
    with pytest.raises(ModelError, match=f"the architecture {architecture} is not supported"):
        LLM(ROOT / name)


@pytest.mark.parametrize("name", named("template"))
def test_a_template_is_read_whole(name, text_folder, tmp_path):
    """tests/prompts/ has what each does with a chat."""
    folder = checkpoints.copy_with(text_folder, tmp_path)
    source = shutil.copyfile(ROOT / name / "chat_template.jinja", folder / "chat_template.jinja")
    tokenizer = ModelSpec(folder, EngineOptions("")).tokenizer
    assert tokenizer.chat_template == source.read_text()
    assert tokenizer.template()


def text_config(case):
    """The config of a model that has only the decoder of `like`."""
    config = merged(read(folder_of(case["like"]) / "config.json"), case["differences"])
    config.pop("quantization_config", None)
    if "text_config" not in config:
        return config
    whole = load_config(
        Settings(merged(config, {}) | {"text_config": dict(config["text_config"])}, "")
    )[0]
    name = config["architectures"][0].replace("ForConditionalGeneration", "ForCausalLM")
    own = {"architectures": [name], "tie_word_embeddings": whole.tie_word_embeddings}
    config["text_config"].pop("use_bidirectional_attention", None)  # It is for images.
    return config["text_config"] | own


def write_gguf(name, path):
    """It has the real sizes, but for an eighth of the experts and a small vocabulary.

    Returns the config that it should equal, and the new id of each token that matters.
    """
    case, header = CASES[name], read(ROOT / name / "header.json")
    keys, like = header["metadata"], text_config(case)
    kind, real_tokens = keys["general.architecture"], keys.pop("vocab")
    # A case's differences leave out this width, which no setting depends on.
    if isinstance(inner := keys.get(f"{kind}.feed_forward_length"), int):
        like["intermediate_size"] = inner
    for values in (keys, like):
        counts = (f"{kind}.expert_count", "num_experts", "num_local_experts")
        values |= {key: values[key] // 8 for key in counts if values.get(key)}
        sizes = (f"{kind}.vocab_size", "vocab_size", "vocab_size_per_layer_input")
        values |= {key: uploads.VOCABULARY for key in sizes if key in values}
    like["vocab_size"] = uploads.VOCABULARY

    named_ids = {key: id_ for key, id_ in keys.items() if key.endswith("_token_id")}
    texts = {id_: f"<|{id_}|>" for id_ in named_ids.values()} | END_TOKENS.get(kind, {})
    ids = {real: number for number, real in enumerate(sorted(texts))}
    types = case.get("token_types", {})
    special = {ids[i]: (text, types.get(str(i), CONTROL)) for i, text in texts.items()}
    padding = 63 * (real_tokens == 262_208)
    keys |= {key: ids[id_] for key, id_ in named_ids.items()}
    keys |= gguf_headers.vocabulary(
        keys["tokenizer.ggml.model"], like["vocab_size"], special, padding
    )
    like = {key: value for key, value in like.items() if not key.endswith("_token_id")}
    gguf_headers.write_header(path, keys, like, [*header["types"]], kind.replace("ptoss", "pt-oss"))
    return like, ids


@pytest.mark.parametrize("name", named("gguf"))
def test_a_gguf_has_the_decoder_of_its_original(name, tmp_path):
    like, ids = write_gguf(name, path := tmp_path / "model.gguf")
    header = read(ROOT / name / "header.json")
    gguf_headers.assert_decoder_is_like(path, like)
    spec = ModelSpec(path, EngineOptions(""))
    keys, stops, tokenizer = header["metadata"], spec.eos_ids, spec.tokenizer
    usual = {keys["tokenizer.ggml.eos_token_id"], *END_TOKENS.get(keys["general.architecture"], ())}
    assert stops == {ids[id_] for id_ in CASES[name].get("stops", usual)}
    # Of these families' own tokenizers, only Llama 2's puts a space before a text.
    space = ["▁"] * (keys["general.architecture"] == keys["tokenizer.ggml.model"] == "llama")
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("ab", False)) == [*space, "ab"]


@pytest.mark.parametrize("name", ["gguf--ollama-gemma3-4b", "gguf--ollama-gpt-oss-20b"])
def test_a_gguf_in_ollama_s_own_form_has_the_decoder_of_its_original(name, tmp_path):
    like, _ = write_gguf(name, path := tmp_path / "sha256-0")
    gguf_headers.assert_decoder_is_like(path, like)
