"""LoRA adapters that peft makes, alone and side by side."""

import functools
import json
import re
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from foveal import LLM, InputError, LoRARequest, ModelError, SamplingParams, cli
from foveal.weights.adapter import Adapter
from support import checkpoints, families
from support.engines import client_of, counting
from support.families.formats import FORMATS
from support.families.quantized import quantize
from support.families.reference import TransformersReference
from support.helpers import (
    all_logprobs,
    answer,
    chat,
    every_logprob,
    generate,
    greedy,
    picture,
    reference_logprobs,
    slow,
    token_ids,
    user,
)
from support.hub import NAME, running_hub
from support.servers import running_server, said

EXACT = {"dtype": "float32", "max_logprobs": -1}
UP = "base_model.model.model.layers.0.mlp.up_proj"


def make_adapter(base, folder, seed=0, **config):
    """Returns the request for it, and the model as peft runs it."""
    model, config = TransformersReference(base).model(), {"r": 3, "lora_alpha": 5} | config
    linear = [
        n for n, m in model.named_modules() if type(m) is torch.nn.Linear and "lm_head" not in n
    ]
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": linear} | config))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    model.save_pretrained(folder, save_embedding_layers=False)
    return LoRARequest(f"number {seed}", seed + 1, folder), model


@pytest.fixture(scope="module")
def adapter(text_folder, tmp_path_factory):
    @functools.cache
    def make(seed=0):
        some = {"target_modules": ["k_proj", "up_proj"]} if seed % 2 else {}
        return make_adapter(
            text_folder, tmp_path_factory.mktemp("lora"), seed, r=3 + 7 * seed, **some
        )

    return make


def run(llm, lora=None, length=40):
    return generate(llm, token_ids(length), every_logprob(3), lora_request=lora)


@pytest.mark.parametrize(
    "options",
    [{}, {"backend": "torch"}, {"tensor_parallel_size": 2}, slow({"tensor_parallel_size": 7})],
)
def test_an_adapter_gives_what_peft_gives(text_folder, adapter, options):
    llm = LLM(text_folder, enable_lora=True, **EXACT, **options)
    for lora, model in map(adapter, range(2)):
        output = run(llm, lora)
        assert output.lora_request == lora
        np.testing.assert_allclose(all_logprobs(output), reference_logprobs(model, output), 0, 1e-4)
        assert np.abs(all_logprobs(output) - all_logprobs(run(llm)))[:39].max() > 0.1


def test_patterns_and_rslora_set_the_scale(text_folder, tmp_path):
    patterns = {"rank_pattern": {"v_proj": 18}, "alpha_pattern": {r"1\.mlp\.\w+": 11, "proj": 99}}
    lora, model = make_adapter(text_folder, tmp_path, use_rslora=True, **patterns)
    output = run(LLM(text_folder, enable_lora=True, **EXACT), lora)
    np.testing.assert_allclose(all_logprobs(output), reference_logprobs(model, output), 0, 1e-4)


OWN_CODE = "minicpmv-.*|pixtral-mistral|internvl"


@pytest.mark.parametrize(
    "name", families.tiered(n for n in families.ALL if not re.fullmatch(OWN_CODE, n))
)
def test_every_family_takes_one_for_its_tower_too(family, tmp_path, name):
    base = family(name).folder
    lora, model = make_adapter(base, tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "saved")
    merged = checkpoints.copy_with(base, tmp_path / "merged")
    for path in merged.glob("model*.safetensors*"):
        path.unlink()
    shutil.copy(tmp_path / "saved" / "model.safetensors", merged)
    messages = user(*[picture()] * (name in families.VISION), "The cat sat")
    llm = LLM(base, enable_lora=True, **EXACT)
    before, ours, after = (
        chat(llm, messages, every_logprob(1), lora_request=each) for each in (None, lora, None)
    )
    theirs = chat(LLM(merged, **EXACT), messages, every_logprob(1))
    np.testing.assert_allclose(all_logprobs(ours), all_logprobs(theirs), 0, 3e-4)
    assert answer(before) == answer(after) != answer(ours)


def test_the_base_may_be_quantized_in_a_mix(tmp_path):
    (folder := tmp_path / "source").mkdir()
    source = checkpoints.save_llama(folder, hidden_size=96, intermediate_size=128, head_dim=16)
    mix = FORMATS["gptq"], FORMATS["gptq in activation order"]
    quantized, decoded = quantize(
        source, tmp_path, [each.write for each in mix], config=mix[0].config
    )
    lora, model = make_adapter(decoded, tmp_path / "adapter")
    output = run(LLM(quantized, enable_lora=True, **EXACT), lora)
    np.testing.assert_allclose(all_logprobs(output), reference_logprobs(model, output), 0, 1e-4)


def test_each_answer_has_the_bits_that_it_has_alone(text_folder, adapter, isa):
    loras = [adapter(seed % 4)[0] if seed % 5 else None for seed in range(11)]
    prompts = [token_ids(5 + 9 * seed) for seed in range(11)]
    llm = LLM(text_folder, enable_lora=True, max_logprobs=-1, max_cpu_loras=1, num_threads=3)
    together = llm.generate(prompts, every_logprob(3), lora_request=loras, use_tqdm=False)
    plain = LLM(text_folder, max_logprobs=-1)
    for prompt, lora, output in zip(prompts, loras, together, strict=True):
        alone = generate(llm if lora else plain, prompt, every_logprob(3), lora_request=lora)
        assert answer(alone) == answer(output)


def test_a_prefix_is_shared_by_one_adapter_as_long_as_its_files_stay(
    text_folder, adapter, tmp_path
):
    llm = LLM(text_folder, enable_lora=True)
    lora = LoRARequest("copy", 9, shutil.copytree(adapter()[0].path, tmp_path / "copy"))

    def cached(lora):
        return generate(llm, token_ids(40), lora_request=lora).num_cached_tokens

    assert [*map(cached, (None, lora, lora, None))] == [0, 0, 32, 32]
    shutil.copytree(adapter(2)[0].path, lora.path, dirs_exist_ok=True)
    assert cached(lora) == 0


def test_an_adapter_that_is_named_as_the_model_finds_its_base(text_folder, adapter, tmp_path):
    lora = adapter()[0]
    expected = answer(run(LLM(text_folder, enable_lora=True, **EXACT), lora))
    assert answer(run(LLM(lora.path, **EXACT))) == expected
    lost = checkpoints.copy_with(
        lora.path, tmp_path, adapter_config={"base_model_name_or_path": "/no/where"}
    )
    with pytest.raises(ModelError, match=r"base model of the adapter .* '/no/where'"):
        LLM(lost)


def test_an_adapter_beside_weights_is_applied_or_ignored_only_as_asked(
    text_folder, adapter, tmp_path, monkeypatch
):
    lora = adapter()[0]
    folder = checkpoints.copy_with(lora.path, checkpoints.copy_with(text_folder, tmp_path / "both"))
    llm = LLM(text_folder, enable_lora=True, **EXACT)
    expected = {"apply": answer(run(llm, lora)), "ignore": answer(run(llm))}
    with running_hub(folder, monkeypatch) as hub:
        for model in (folder, NAME):
            with pytest.raises(ModelError, match=r"bundled_adapter='apply'.* merged into them"):
                LLM(model, download_dir=tmp_path)
            assert "model.safetensors" not in hub.fetched
            for choice in expected:
                llm = LLM(model, download_dir=tmp_path, bundled_adapter=choice, **EXACT)
                assert answer(run(llm)) == expected[choice]
    command = ["quantize", str(folder), str(tmp_path / "nf4")]
    choices = [], ["--bundled-adapter", "apply"], ["--bundled-adapter", "ignore"]
    assert [cli.main(command + flags) for flags in choices] == [1, 1, 0]


def test_an_adapter_may_have_its_base_s_config_beside_it(text_folder, adapter, tmp_path):
    folder = checkpoints.copy_with(adapter()[0].path, tmp_path)
    shutil.copy(text_folder / "config.json", folder)
    assert answer(run(LLM(folder, **EXACT))) == answer(run(LLM(adapter()[0].path, **EXACT)))


def renamed(new):
    return lambda tensors: {name.replace(UP, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "use_dora=True is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save="),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters="),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"alpha_pattern": {"(": 2}}, "is no regular expression"),
        (
            renamed("base_model.model.lm_head"),
            "changes lm_head, but only linear layers outside the head",
        ),
        (renamed("model.layers.7.mlp.up_proj"), "has no such linear layer. It was made for /"),
        (
            lambda t: t | {f"{UP}.lora_A.weight": torch.ones(3, 80)},
            r"A \[3, 80\] .* which is 107 by 78 here",
        ),
        (lambda t: t | {f"{UP}.lora_B.weight": torch.full((107, 3), torch.nan)}, "not finite"),
        (lambda t: t | {"embed_tokens.lora_embedding_A": torch.ones(3, 9)}, "which is no A or B"),
        (lambda t: {k: v for k, v in t.items() if k != f"{UP}.lora_A.weight"}, "has only lora_B"),
        (None, r"has no adapter_model\.safetensors"),
    ],
)
def test_a_bad_adapter_is_named_and_harms_nothing(text_folder, adapter, tmp_path, change, cause):
    config = change if isinstance(change, dict) else {}
    path = (
        checkpoints.copy_with(adapter()[0].path, tmp_path, adapter_config=config)
        / "adapter_model.safetensors"
    )
    if callable(change):
        save_file(change({k: v.clone() for k, v in load_file(path).items()}), path)
    elif change is None:
        path.unlink()
    llm = LLM(text_folder, enable_lora=True, **EXACT)
    with pytest.raises(InputError, match=cause):
        run(llm, LoRARequest("bad", 1, tmp_path))
    assert run(llm, adapter()[0]).finished


def test_one_that_fails_as_it_loads_harms_no_other_request(text_folder, adapter, monkeypatch):
    llm, (good, bad) = LLM(text_folder, enable_lora=True), (adapter(seed)[0] for seed in range(2))
    client_of(llm).builder.adapters.find(bad)
    expected, read = answer(generate(llm, "Hi", greedy(), lora_request=good)), Adapter.read
    monkeypatch.setattr(
        Adapter, "read", lambda own: 1 / 0 if str(own.folder) == bad.path else read(own)
    )
    outputs = llm.generate(["Hi"] * 2, greedy(), lora_request=[bad, good], use_tqdm=False)
    assert outputs[0].outputs[0].finish_reason == "error"
    assert answer(outputs[1]) == expected


def test_it_must_be_enabled(llm, adapter):
    with pytest.raises(InputError, match="enable_lora"):
        generate(llm, "Hi", lora_request=adapter()[0])
    with pytest.raises(InputError, match="must be a LoRARequest, not str"):
        generate(llm, "Hi", lora_request="sql")


def test_a_server_offers_adapters_as_models_and_loads_more_if_allowed(
    text_folder, adapter, monkeypatch
):
    paths = [adapter(seed)[0].path for seed in range(3)]
    modules = f"first={paths[0]}", json.dumps({"name": "second", "path": paths[1]})
    llm, load = LLM(text_folder, enable_lora=True), {"lora_name": "third", "lora_path": paths[2]}
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    with running_server(text_folder, "--max-lora-rank", 64, "--lora-modules", *modules) as server:
        assert [server.request("/v1/load_lora_adapter", load)[0] for _ in range(2)] == [200, 400]
        assert (
            server.request("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": "/no/where"})[0]
            == 400
        )
        cards = server.client.models.list().data
        assert [(card.id, card.root) for card in cards[1:]] == [
            *zip(("first", "second", "third"), paths, strict=True)
        ]
        for seed, card in enumerate(cards[1:]):
            reply = server.client.chat.completions.create(
                model=card.id, messages=said("Hi"), temperature=0, max_tokens=4
            )
            assert (
                reply.choices[0].message.content
                == chat(llm, said("Hi"), lora_request=adapter(seed)[0]).outputs[0].text
            )
        assert [
            server.request("/v1/unload_lora_adapter", {"lora_name": "first"})[0] for _ in range(2)
        ] == [200, 404]
        assert server.request("/v1/completions", {"model": "first", "prompt": "Hi"})[0] == 404
    monkeypatch.delenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    with running_server(text_folder, "--enable-lora") as server:
        assert server.request("/v1/load_lora_adapter", load)[0] == 404


@pytest.mark.parametrize("method", ["auto", "self_draft", "draft_model"])
def test_drafts_change_no_bit_of_an_adapter_s_answers(text_folder, adapter, cheap_models, method):
    loras = [adapter(0)[0], None, adapter(1)[0]]
    params = [
        greedy(60, logprobs=1, allowed_token_ids=[60, 61, 62]),
        greedy(60, logprobs=1, structured_outputs={"regex": "([01]{3} and then ){8}"}),
        SamplingParams(
            seed=0, max_tokens=60, logprobs=1, structured_outputs={"regex": "(a[bc] ){30}"}
        ),
    ]
    config = {"method": method} | ({"model": text_folder} if method == "draft_model" else {})
    plain = LLM(text_folder, enable_lora=True, speculative_config={"method": "none"})
    fast, counts = counting(LLM(text_folder, enable_lora=True, speculative_config=config))
    expected, found = (
        llm.generate([token_ids(30)] * 3, params, lora_request=loras, use_tqdm=False)
        for llm in (plain, fast)
    )
    assert [*map(answer, found)] == [*map(answer, expected)]
    assert 0 < counts.accepted < counts.drafted
