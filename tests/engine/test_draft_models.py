"""Draft models and draft heads change how many steps an answer takes, and nothing else."""

import math

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from foveal import LLM, InputError, ModelError, SamplingParams
from foveal.engine.speculation.speculator import Speculator
from foveal.scheduler.kv_cache import KVCacheManager
from foveal.worker.worker import Worker
from support import checkpoints
from support.engines import counting, force_preemption, settled
from support.helpers import answer, chat, generate, greedy, picture, slow, token_ids, user

FEW = [60, 61, 62]  # Among so few tokens, even a random draft is often right.
PARAMS = [
    greedy(50, logprobs=2, prompt_logprobs=1, allowed_token_ids=FEW),
    greedy(50, frequency_penalty=0.3, repetition_penalty=1.1, allowed_token_ids=FEW),
    SamplingParams(seed=1, n=3, max_tokens=50, logprobs=1, allowed_token_ids=FEW),
]
HEAD = {"method": "mtp", "num_speculative_tokens": 2}


pytestmark = pytest.mark.usefixtures("cheap_models")


def drafting(folder, config, **options):
    config = config if isinstance(config, dict) else {"model": config, "num_speculative_tokens": 3}
    return counting(LLM(folder, speculative_config=config, **options))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return checkpoints.save_llama(tmp_path_factory.mktemp("small"), num_hidden_layers=1)


@pytest.fixture(scope="module", params=["qwen3.5", slow("qwen3.5-moe")])
def with_head(request, family, tmp_path_factory):
    """The head's block is a copy of the first layer with full attention, in another order."""
    folder = checkpoints.copy_with(family(request.param).folder, tmp_path_factory.mktemp("mtp"))
    tensors = load_file(path := folder / "model.safetensors")
    query = min(name for name in tensors if name.endswith("self_attn.q_proj.weight"))
    layer, width = query.removesuffix("self_attn.q_proj.weight"), tensors[query].shape[1]
    for name in [name for name in tensors if name.startswith(layer)]:
        tensors[name.replace(layer, "mtp.layers.0.")] = tensors[name].flip(0)
    random = torch.Generator().manual_seed(0)
    tensors["mtp.fc.weight"] = torch.randn(width, 2 * width, generator=random) * width**-0.5
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{name}.weight"] = torch.randn(width, generator=random) / 2
    path.unlink()
    save_file(tensors, path)
    return folder


@pytest.mark.parametrize("params", PARAMS)
def test_another_model_s_drafts_change_no_bit(text_folder, llm, small, params):
    fast, counts = drafting(text_folder, small)
    assert answer(generate(fast, token_ids(21), params)) == answer(
        generate(llm, token_ids(21), params)
    )
    assert 0 < counts.accepted < counts.drafted


@pytest.mark.parametrize(
    "params", [greedy(60), SamplingParams(seed=3, top_p=0.9, max_tokens=60, ignore_eos=True)]
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {"max_num_batched_tokens": 13}),
        ("gemma2", {}),
        slow("qwen3", {"tensor_parallel_size": 2}),
    ],
)
def test_a_model_accepts_all_of_its_own_drafts(family, name, options, params):
    """It would not if the draft's cache or its random numbers were at all off."""
    fast, counts = drafting(folder := family(name).folder, folder, **options)
    prompts = [token_ids(70), token_ids(70) + token_ids(9, seed=1), token_ids(1)]
    for _ in range(2):
        fast.generate(prompts, params, use_tqdm=False)
    assert counts.accepted == counts.drafted > 200


def test_a_second_turn_finds_the_first_in_the_draft_s_cache(text_folder, small, monkeypatch):
    fast, read = drafting(text_folder, small)[0], []
    first = generate(fast, token_ids(200), greedy(20))

    def run(worker, chunks, run=Worker.run_draft):
        read.extend(chunk.start for chunk in chunks)
        return run(worker, chunks)

    monkeypatch.setattr(Worker, "run_draft", run)
    generate(fast, token_ids(200) + first.outputs[0].token_ids, greedy(5))
    assert min(read) == 208


def test_with_little_room_preemption_and_images(vision_folder):
    chats = [user(picture(), "The cat"), user("A"), user("The cat sat. " * 20)]
    fast, counts = drafting(vision_folder, vision_folder, max_model_len=512)
    scheduler, proposer = force_preemption(fast, 32), settled(fast).speculator.model
    proposer.kv = KVCacheManager(5, proposer.kv.windows)
    found, expected = (
        llm.chat(chats, PARAMS[0], use_tqdm=False) for llm in (fast, LLM(vision_folder))
    )
    assert [*map(answer, found)] == [*map(answer, expected)]
    assert scheduler.preemptions and counts.accepted
    assert settled(fast).speculator.model.kv.pool.free == 5


@pytest.mark.parametrize(
    "options", [{"max_num_batched_tokens": 40}, slow({"tensor_parallel_size": 2})]
)
def test_a_head_s_drafts_change_no_bit(with_head, options):
    (fast, counts), plain = drafting(with_head, HEAD, **options), LLM(with_head, **options)
    messages = user(picture(), "The cat sat. " * 30)
    for params in PARAMS:
        assert answer(chat(fast, messages, params)) == answer(chat(plain, messages, params))
    assert 0 < counts.accepted < counts.drafted


@torch.no_grad()
def reference_drafts(folder, token_ids):
    """Two drafts, from transformers' own layers."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    text, tensors = model.model.language_model, load_file(folder / "model.safetensors")
    own = {n.removeprefix("mtp."): t.float() for n, t in tensors.items() if n.startswith("mtp.")}
    block = type(text.layers[0])(text.config, text.config.layer_types.index("full_attention"))
    block.load_state_dict({n[9:]: t for n, t in own.items() if n.startswith("layers.0.")})

    def norm(x, name):
        return torch.rms_norm(x, x.shape[-1:], 1 + own[f"{name}.weight"], text.config.rms_norm_eps)

    ids, drafts = torch.tensor([token_ids]), []
    states = text(ids[:, :-1], use_cache=False).last_hidden_state
    for _ in range(2):
        embedded = norm(text.embed_tokens(ids[:, 1:]), "pre_fc_norm_embedding")
        x = torch.cat([embedded, norm(states, "pre_fc_norm_hidden")], 2) @ own["fc.weight"].T
        count = x.shape[1]
        angles = text.rotary_emb(x, torch.arange(count).expand(3, 1, count))
        mask = torch.full((1, 1, count, count), -math.inf).triu(1)
        last = norm(block(x, position_embeddings=angles, attention_mask=mask), "norm")[:, -1:]
        drafts.append(int(model.lm_head(last).argmax()))
        ids, states = torch.tensor([token_ids + drafts]), torch.cat([states, last], 1)
    return drafts


def test_a_head_drafts_what_its_definition_does(with_head, monkeypatch):
    proposals = []

    def propose(proposer, *arguments, propose=Speculator.drafts):
        drafts = propose(proposer, *arguments)
        proposals.extend(([*s.token_ids], own) for s, own in drafts.items() if len(own) == 2)
        return drafts

    monkeypatch.setattr(Speculator, "drafts", propose)
    fast, _ = drafting(with_head, HEAD, dtype="float32", max_num_batched_tokens=50)
    generate(fast, token_ids(170), greedy(9))
    assert len(proposals) > 2
    for ids, drafts in proposals:
        assert drafts == reference_drafts(with_head, ids)


@pytest.mark.parametrize(
    ("target", "config", "error", "cause"),
    [
        ("qwen3", {"method": "mtp"}, ModelError, "needs Qwen3.5"),
        ("qwen3.5", {"method": "mtp"}, ModelError, r"tensors mtp\.\*, which are missing"),
        ("qwen3.5", {"model": "qwen3.5"}, ModelError, "recurrent layers"),
        ("qwen3", {"model": "gemma2"}, InputError, "needs the tokenizer"),
        ("qwen3", {"method": "self_draft", "revision": "a"}, InputError, "revision"),
        ("qwen3", {"method": "draft_model"}, InputError, "the name of the draft model"),
        ("qwen3", {"method": "mtp", "prompt_lookup_max": 2}, InputError, "prompt_lookup_max"),
    ],
)
def test_what_cannot_draft_is_refused(family, target, config, error, cause):
    draft = {"model": family(config["model"]).folder} if "model" in config else {}
    with pytest.raises(error, match=cause):
        LLM(
            family(target).folder, speculative_config=config | draft | {"num_speculative_tokens": 2}
        )


def test_a_head_is_used_unasked_unless_it_cannot_be_run(with_head, tmp_path):
    plain = LLM(with_head, speculative_config={"method": "none"})
    expected = answer(generate(plain, token_ids(300), PARAMS[0]))
    other = checkpoints.copy_with(with_head, tmp_path, lambda t: t.pop("mtp.fc.weight"))
    for folder, has_head in ((with_head, True), (other, False)):
        llm = LLM(folder)
        assert answer(generate(llm, token_ids(300), PARAMS[0])) == expected
        assert settled(llm).speculator.model.reads_states == has_head
