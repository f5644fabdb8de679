"""Each family as Ollama's own converter writes it, against the checkpoint that it came from."""

import json

import numpy as np
import pytest

from foveal import LLM, InputError
from foveal.hub.settings import merged
from foveal.models.files import CENTRED_NORMALIZATION, CLIP_NORMALIZATION
from foveal.prompts.template import ChatTemplate
from foveal.prompts.tokenizer.gguf import read_templates
from foveal.weights.gguf.header import Header
from foveal.weights.gguf.ollama import translated
from support import checkpoints, families, ollama_store
from support.families import expert_layouts, qwen
from support.helpers import all_logprobs, chat, every_logprob, picture, slow, user
from support.uploads import ROOT, folder_of

# Published configs state these, and the converter has no defaults for them.
STATED = {"rms_norm_eps": 1e-6, "max_position_embeddings": 8192}
GEMMA3 = {"query_pre_attn_scalar": 20, "sliding_window_pattern": 6, "rope_local_base_freq": 10_000}
QWEN3 = {"rope_scaling": {"type": "default"}, "norm_topk_prob": True}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
CONFIGS = {
    "gemma3-text": STATED | GEMMA3 | {"rope_theta": 1e6},
    "gemma3": {"text_config": GEMMA3, "num_attention_heads": 6, "num_key_value_heads": 2},
    "gemma4-small": {"text_config": STATED},
    "gemma4-sparse": {"text_config": STATED},
    "glm-ocr": {"text_config": {"rope_parameters": {"partial_rotary_factor": 1.0}}},
    "gpt-oss": {
        "rope_theta": 150_000,
        "rope_scaling": YARN | {"beta_fast": 32.0, "beta_slow": 1.0},
        "experts_per_token": 3,
        "initial_context_length": 256,
    },
    "mistral3": {"text_config": {"rms_norm_eps": 1e-5}},
    "qwen2.5-vl": {},
    "qwen3-vl": {"text_config": QWEN3},
    "qwen3-vl-moe": {"text_config": QWEN3},
    "qwen3.5": {},
    "qwen3.5-moe": {},
}


def prepared(name, family, folder):
    source = family(name).folder
    if name == "qwen3-vl-moe":  # The converter knows no dense layer among sparse ones.
        (source := folder.with_name("sparse")).mkdir()
        qwen.save_3(source, **qwen.EXPERTS)
    elif name == "gpt-oss":
        source = expert_layouts.mxfp4(source, folder.parent)[0]
    checkpoints.copy_with(source, folder)
    changes = {"config.json": CONFIGS[name]}
    if name in families.VISION and not name.startswith("gemma4"):
        is_clip = name.startswith(("mistral", "qwen2", "glm"))
        _, mean, std = CLIP_NORMALIZATION if is_clip else CENTRED_NORMALIZATION
        changes["preprocessor_config.json"] = {"image_mean": mean, "image_std": std}
    for file, values in changes.items():
        if (path := folder / file).exists():
            path.write_text(json.dumps(merged(json.loads(path.read_text()), values)))
    return folder


@pytest.fixture(scope="module")
def converted(family, tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    sources = {name: prepared(name, family, root / name) for name in CONFIGS}
    modelfiles = {name: f"FROM {folder}" for name, folder in sources.items()}
    return sources, ollama_store.create(tmp_path_factory.mktemp("ollama"), modelfiles)


@ollama_store.needs_program
@pytest.mark.parametrize("name", [*map(slow, CONFIGS)])
def test_a_converted_model_answers_as_its_original(converted, name, monkeypatch):
    sources, store = converted
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    messages = user(*[picture()] * (name in families.VISION), "The cat sat")
    # The small tokenizers are not their families' own, which Ollama's engine assumes.
    options = {"dtype": "float32", "max_logprobs": -1, "tokenizer": str(sources[name])}
    if name.startswith("gemma4"):
        options["mm_processor_kwargs"] = {"max_soft_tokens": 70}
    theirs, ours = (
        chat(LLM(each, generation_config="vllm", **options), messages, every_logprob(1))
        for each in (sources[name], name)
    )
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    np.testing.assert_allclose(all_logprobs(ours), all_logprobs(theirs), 0, 1e-3)


def template_for(architecture, keys=()):
    """What stands in for the template of a file that has a tower inside."""
    own = {"context_length": 8, "rope.local.freq_base": 1e4, **dict(keys)}
    metadata = {f"{architecture}.{key}": value for key, value in own.items()}
    header = Header(ROOT, metadata | {"general.architecture": architecture}, {})
    return read_templates(translated(header)[0])["default"]


@pytest.mark.skipif(not ROOT.is_dir(), reason="FOVEAL_UPLOADS names no folder")
@pytest.mark.parametrize(
    ("architecture", "keys", "original"),
    [
        ("gemma3", {}, "template--trl-gemma3"),
        ("gemma4", {}, "template--google-gemma-4-31B-it"),
        ("gemma4", {"embedding_length_per_layer_input": 256}, "@gemma-4-E2B-it"),
        ("gptoss", {}, "@gpt-oss-20b"),
        ("mistral3", {}, "template--Mistral-Small-3.2-24B-Instruct-2506"),
    ],
)
def test_a_missing_template_s_stand_in_writes_what_the_original_does(architecture, keys, original):
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    ours = ChatTemplate(template_for(architecture, keys), tokens)
    theirs = ChatTemplate(str(folder_of(original) / "chat_template.jinja"), tokens)
    parts = [{"type": "image"}, *({"type": "text", "text": text} for text in (" a ", "b\n"))]
    contents = [" Be brief. ", "Hi " if architecture == "gptoss" else parts, " Hello\n", "Bye"]
    roles = "system", "user", "assistant", "user"
    turns = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
    # Ollama keeps Mistral's default system message in the Modelfile.
    chats = [turns, turns[:2], *[turns[1:], turns[3:]] * (architecture != "mistral3")]
    for messages in chats:
        for variables in ({}, {"enable_thinking": True, "reasoning_effort": "low"}):
            expected = theirs.render(messages, True, **variables)
            assert ours.render(messages, True, **variables) == expected
    if architecture != "gemma3":
        with pytest.raises(InputError, match=r"takes no tools\. Name the original model"):
            ours.render(turns, True, tools=[{"type": "function"}])
