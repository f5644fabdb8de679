"""The variants of Llama's relatives that the suite for every family does not reach."""

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from foveal import LLM
from foveal.prompts.tokenizer import load_tokenizer
from support import checkpoints, llama_cpp
from support.families import text
from support.families.reference import TransformersReference
from support.helpers import all_logprobs, answer, chat, every_logprob, generate, token_ids

pytestmark = pytest.mark.slow

STORY = [{"role": "user", "content": "Then the dog came, and they ran 12 miles in the rain. " * 2}]
EXACT = {"dtype": "float32", "max_logprobs": -1}
FACTORS = {"short_factor": text.FACTORS[:8], "long_factor": text.FACTORS[2:]}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
OTHER_CLASSES = {
    "granite": ("granite-moe", {"name": "Granite", "tie_word_embeddings": True}),
    "shared": ("granite-moe", {"name": "GraniteMoeShared", "shared_intermediate_size": 50}),
    "olmo2": ("smollm3", {"name": "Olmo2", "no_rope_layers": None}),
}


def assert_like_transformers(folder, **options):
    reference = TransformersReference(folder)
    output, inputs = (
        chat(LLM(folder, **EXACT, **options), STORY, every_logprob(1)),
        reference.prepare(STORY),
    )
    assert output.prompt_token_ids == inputs.ids
    expected = reference.logprobs(inputs, output.outputs[0].token_ids)
    np.testing.assert_allclose(all_logprobs(output), expected, 0, 1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("phi3", {"rope_scaling": {"type": "su", **FACTORS}, "partial_rotary_factor": 1.0}),
        ("phi3", {"rope_scaling": {"type": "yarn", **FACTORS}, "partial_rotary_factor": 1.0}),
        ("phi3", {"rope_scaling": None, "sliding_window": None, "num_key_value_heads": 6}),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2, **WINDOW}),
        ("granite4", {"position_embedding_type": "nope"}),
        ("granite4", text.EXPERTS),
        ("olmo3", {"layer_types": None, "num_hidden_layers": 4}),
        *OTHER_CLASSES.values(),
    ],
)
def test_a_variant_answers_as_in_transformers(tmp_path, name, changes):
    assert_like_transformers(text.SAVERS[name](tmp_path, **changes))


@pytest.mark.parametrize("name", ["granite-moe", "granite4", "olmo3"])
def test_the_tokenizer_s_file_counts_and_not_the_class_that_it_names(family, tmp_path, name):
    """The published ones name GPT-2's class, but split a text in another way."""
    steps = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
    checkpoints.copy_with(family(name).folder, tmp_path, tokenizer={"pre_tokenizer": steps})
    ours, before = (load_tokenizer(each).encode("cat") for each in (tmp_path, family(name).folder))
    assert ours == AutoTokenizer.from_pretrained(tmp_path).encode("cat") != before


def test_phi_takes_its_long_factors_for_a_long_context(tmp_path):
    folder = text.save_phi3(tmp_path, original_max_position_embeddings=32, tie_word_embeddings=True)
    assert_like_transformers(folder, max_model_len=300)


@pytest.mark.parametrize("heads", [6, 2])
def test_olmo_norms_over_heads_that_ranks_share(tmp_path, heads):
    """Two of the ranks have the same keys, and with two heads the same queries too."""
    folder = text.SAVERS["olmo3"](tmp_path, num_attention_heads=heads)
    assert_like_transformers(folder, tensor_parallel_size=3)


def test_olmo_s_rotary_settings_may_be_saved_for_the_full_layers_alone(family):
    folder = family("olmo3").folder
    rope = text.SCALINGS["yarn"] | {"attention_factor": 1.2, "rope_theta": 5e5}
    flat = {"rope_scaling": None, "rope_theta": None, "rope_parameters": rope}
    assert answer(chat(LLM(folder, hf_overrides=flat), STORY)) == answer(chat(LLM(folder), STORY))


def test_granite_s_hidden_states_are_those_of_transformers(family):
    folder, reference = family("granite4")
    llm = LLM(folder, dtype="float32", runner="pooling", pooler_config={"use_activation": False})
    [output] = llm.embed("The cat", use_tqdm=False)
    with torch.no_grad():
        states = reference.model().model(torch.tensor([output.prompt_token_ids])).last_hidden_state
    np.testing.assert_allclose(output.outputs.embedding, states[0, -1], 0, 1e-4)


@llama_cpp.needs_tree
def test_the_gguf_files_of_other_classes_and_of_early_converters(family, tmp_path):
    sources = {"mixtral": family("mixtral").folder}
    for name, (saver, changes) in OTHER_CLASSES.items():
        (tmp_path / name).mkdir()
        dense = (
            dict.fromkeys(("num_local_experts", "num_experts_per_tok")) if name == "granite" else {}
        )
        sources[name] = text.SAVERS[saver](tmp_path / name, **changes | dense)
    files = {name: tmp_path / f"{name}.gguf" for name in sources}
    llama_cpp.convert(*([sources[n], "--outtype", "f32", "--outfile", files[n]] for n in sources))
    files["mixtral"] = with_a_tensor_for_each_expert(files["mixtral"], tmp_path / "early.gguf")
    for name, source in sources.items():
        ours, theirs = (
            all_logprobs(generate(LLM(each, **EXACT), token_ids(50), every_logprob(1)))
            for each in (files[name], source)
        )
        np.testing.assert_allclose(ours, theirs, 0, 1e-4, err_msg=name)


def with_a_tensor_for_each_expert(source, path):
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(path, "llama")
    for key, field in reader.fields.items():
        if key.startswith(("llama.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        if "_exps" not in tensor.name:
            writer.add_tensor(tensor.name, tensor.data)
            continue
        for number, data in enumerate(tensor.data):
            writer.add_tensor(tensor.name.replace("_exps", f".{number}"), data)
    return llama_cpp.finish(writer, path)
