"""Draft models and draft heads change how many steps an answer takes, and nothing else."""

import pytest
from safetensors.torch import load_file

from foveal import LLM, InputError, ModelError, SamplingParams
from foveal.scheduler.kv_cache import KVCacheManager
from foveal.worker.worker import Worker
from support import checkpoints, random_heads
from support.engines import counting, force_preemption, settled
from support.families import gemma
from support.helpers import answer, chat, generate, greedy, picture, slow, token_ids, user
from support.random_heads import CLUSTERS, proposals_of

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


@pytest.fixture(scope="module", params=["qwen3.5", "glm-ocr", slow("qwen3.5-moe")])
def with_head(request, family, tmp_path_factory):
    return random_heads.add_head(family(request.param).folder, tmp_path_factory.mktemp("mtp"))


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
    fast, counts = drafting(with_head, HEAD, **options)
    plain = LLM(with_head, speculative_config={"method": "none"}, **options)
    messages = user(picture(), "The cat sat. " * 30)
    for params in PARAMS:
        assert answer(chat(fast, messages, params)) == answer(chat(plain, messages, params))
    assert 0 < counts.accepted < counts.drafted


def test_a_head_drafts_what_its_definition_does(with_head, monkeypatch):
    proposals, reference = proposals_of(monkeypatch), random_heads.head_reference(with_head)
    fast, _ = drafting(with_head, HEAD, dtype="float32", max_num_batched_tokens=50)
    generate(fast, token_ids(170), greedy(9))
    assert len(proposals) > 2
    for ids, drafts in proposals:
        assert drafts == reference(ids)


@pytest.mark.parametrize(
    ("target", "config", "error", "cause"),
    [
        ("qwen3", {"method": "mtp"}, ModelError, "needs Qwen3.5"),
        ("qwen3.5", {"method": "mtp"}, ModelError, r"tensors mtp\.\*, which are missing"),
        ("glm-ocr", {"method": "glm_ocr_mtp"}, ModelError, r"layers\.2\.\*, which are missing"),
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
    names = load_file(with_head / "model.safetensors")
    (lost,) = (name for name in names if name.endswith(("mtp.fc.weight", "eh_proj.weight")))
    other = checkpoints.copy_with(with_head, tmp_path, lambda t: t.pop(lost))
    for folder, has_head in ((with_head, True), (other, False)):
        llm = LLM(folder)
        assert answer(generate(llm, token_ids(300), PARAMS[0])) == expected
        assert settled(llm).speculator.model.reads_states == has_head
    with pytest.raises(ModelError, match=f"{lost} is missing"):
        LLM(other, speculative_config=HEAD)


def test_a_head_is_read_from_the_side_file_that_an_index_names(family, tmp_path):
    folder = random_heads.add_head(family("qwen3.5").folder, tmp_path)
    checkpoints.move_to_files(folder, {"mtp.": "model_mtp.safetensors"})
    assert settled(LLM(folder)).speculator.model.reads_states
    (folder / "model_mtp.safetensors").unlink()
    assert not settled(LLM(folder)).speculator.model.reads_states


@pytest.fixture(scope="module", params=["gemma4-small", slow("gemma4-sparse")])
def assisted(request, family, tmp_path_factory):
    target, folder = map(tmp_path_factory.mktemp, ("target", "assistant"))
    if is_ordered := request.param == "gemma4-small":  # Its vocabulary must be whole clusters.
        size = -(-checkpoints.SIZES["vocab_size"] // CLUSTERS) * CLUSTERS
        gemma.save_4_small(target, vocab_size=size, vocab_size_per_layer_input=size)
    else:
        target = family(request.param).folder
    return target, random_heads.save_assistant(target, folder, is_ordered)


def test_an_assistant_drafts_what_its_definition_does(assisted, monkeypatch):
    proposals, reference = proposals_of(monkeypatch), random_heads.assistant_reference(*assisted)
    config = HEAD | {"model": assisted[1]}
    fast, _ = drafting(assisted[0], config, dtype="float32", max_num_batched_tokens=50)
    generate(fast, token_ids(75), greedy(20))
    assert len(proposals) > 8
    for ids, drafts in proposals:
        assert drafts == reference(ids)


@pytest.mark.parametrize("options", [{}, slow({"tensor_parallel_size": 2})])
def test_an_assistant_s_drafts_change_no_bit(assisted, options):
    fast, counts = drafting(*assisted, **options)
    plain = LLM(assisted[0], speculative_config={"method": "none"}, **options)
    messages = user(picture(), "The cat sat. " * 10)
    for params in PARAMS:
        assert answer(chat(fast, messages, params)) == answer(chat(plain, messages, params))
    assert 0 < counts.accepted < counts.drafted


def test_an_assistant_serves_only_the_model_that_it_was_made_for(assisted, tmp_path):
    target, assistant = assisted
    other = checkpoints.copy_with(assistant, tmp_path, config={"backbone_hidden_size": 8})
    with pytest.raises(ModelError, match="for a Gemma 4 model with a hidden size of 8"):
        LLM(target, speculative_config={"model": other})
    with pytest.raises(ModelError, match="name it as the model in speculative_config"):
        LLM(assistant)
    with pytest.raises(InputError, match="is no assistant model"):
        LLM(target, speculative_config={"method": "mtp", "model": target})
