"""The public surface: prompts, outputs and options in vLLM's shapes."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from tqdm import tqdm

import foveal
from foveal import LLM, InputError, TextPrompt, TokensPrompt
from support.engines import settled
from support.helpers import answer, generate, greedy, token_ids, user


def test_the_exports_exist_also_where_vllm_keeps_them():
    from foveal.entrypoints.llm import LLM as AtVllmPath

    assert AtVllmPath is foveal.LLM
    assert all(hasattr(foveal, name) for name in foveal.__all__)


def test_every_form_of_one_prompt(llm):
    ids = llm.get_tokenizer().encode("The cat")
    forms = [
        "The cat",
        TextPrompt(prompt="The cat"),
        ids,
        np.array(ids),
        TokensPrompt(prompt_token_ids=ids),
    ]
    singly = [output for form in forms for output in llm.generate(form, greedy(), use_tqdm=False)]
    for outputs in (singly, llm.generate(forms, greedy(), use_tqdm=False)):
        assert [output.prompt for output in outputs] == ["The cat"] * 2 + [None] * 3
        assert all(output.prompt_token_ids == ids for output in outputs)
        assert all(answer(output) == answer(singly[0]) for output in outputs)
    assert llm.generate([], use_tqdm=False) == []
    assert len(llm.chat(user("x"), use_tqdm=False)) == 1


def test_outputs_come_in_input_order_whatever_the_priority(text_folder):
    llm = LLM(text_folder, max_num_seqs=1)
    outputs = llm.generate(
        ["a", "b", "c"], [greedy(9), greedy(1), greedy(4)], priority=[1, 2, 0], use_tqdm=False
    )
    assert [(o.request_id, len(o.outputs[0].token_ids)) for o in outputs] == [
        ("0", 9),
        ("1", 1),
        ("2", 4),
    ]
    assert [o.prompt for o in sorted(outputs, key=lambda o: o.metrics.last_token_ts)] == [
        "c",
        "a",
        "b",
    ]
    [choice] = outputs[0].outputs
    assert choice.text == llm.get_tokenizer().decode(choice.token_ids, skip_special_tokens=True)
    assert (choice.logprobs, choice.cumulative_logprob, outputs[0].prompt_logprobs) == (None,) * 3


def test_the_prefix_cache_can_be_salted_reset_and_turned_off(llm, text_folder):
    def cached(llm, salt=None):
        return generate(
            llm, {"prompt_token_ids": token_ids(40), "cache_salt": salt}
        ).num_cached_tokens

    assert [cached(llm), cached(llm), cached(llm, "a"), cached(llm, "a")] == [0, 32, 0, 32]
    llm.reset_prefix_cache()
    assert cached(llm) == 0
    without = LLM(text_folder, enable_prefix_caching=False)
    assert [cached(without), cached(without)] == [0, 0]


def test_truncation_keeps_the_end(llm):
    output = generate(llm, token_ids(2000), tokenization_kwargs={"truncate_prompt_tokens": 5})
    assert output.prompt_token_ids == token_ids(2000)[-5:]


def test_the_progress_bar(llm, capsys):
    llm.generate(["a", "b"], greedy())
    assert "2/2" in capsys.readouterr().err
    llm.generate(["a"], greedy(), use_tqdm=partial(tqdm, file=(own := io.StringIO())))
    llm.generate(["a"], greedy(), use_tqdm=False)
    assert "1/1" in own.getvalue()
    assert capsys.readouterr() == ("", "")


def test_threads_can_share_one_llm(llm):
    prompts = [token_ids(30, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        shared = list(pool.map(lambda prompt: answer(generate(llm, prompt)), prompts))
    assert shared == [answer(generate(llm, prompt)) for prompt in prompts]


@pytest.mark.parametrize(
    ("prompt", "keywords", "cause"),
    [
        ("", {}, "prompt 1: the prompt is empty"),
        (token_ids(1024), {}, "1024 tokens, but max_model_len is 1024"),
        ([5, 397], {}, "token id must be at most 396"),
        ([5, 1.0], {}, "token id must be an integer"),
        (None, {}, "either prompt or prompt_token_ids"),
        ({"prompt": 5}, {}, "prompt must be a string"),
        ({"prompt_embeds": []}, {}, "does not support 'prompt_embeds'"),
        ("a", {"lora_request": "x"}, "lora_request"),
        ("a", {"priority": [1]}, "1 entries for 2 prompts"),
        ("a", {"sampling_params": [{}, {}]}, "expected SamplingParams"),
        ("a", {"tokenization_kwargs": {"padding": True}}, "does not support 'padding'"),
        ("a", {"mm_processor_kwargs": {"size": {}}}, "takes no images"),
    ],
)
def test_one_bad_input_cancels_the_call_and_the_engine_goes_on(llm, prompt, keywords, cause):
    with pytest.raises(InputError, match=cause):
        llm.generate(["The cat", prompt], **keywords)
    assert not settled(llm).busy
    assert generate(llm, "The cat").finished


@pytest.mark.parametrize(
    ("dtype", "same_as"),
    [
        (torch.bfloat16, "auto"),
        (torch.float32, "float"),
        (torch.float16, "bfloat16"),
        ("half", "auto"),
    ],
)
def test_dtype_takes_strings_and_torch_types(text_folder, caplog, dtype, same_as):
    given, other = (answer(generate(LLM(text_folder, dtype=d), "cat")) for d in (dtype, same_as))
    assert given == other
    assert (given == answer(generate(LLM(text_folder), "cat"))) == (same_as != "float")
    assert ("float16 runs as bfloat16" in caplog.text) == (dtype in (torch.float16, "half"))


def test_vllm_s_harmless_arguments_are_accepted(text_folder, llm):
    familiar = LLM(
        model=str(text_folder),
        tokenizer=text_folder,
        trust_remote_code=True,
        enforce_eager=True,
        tensor_parallel_size=1,
        quantization=None,
        gpu_memory_utilization=0.9,
        max_num_seqs=None,
        block_size=32,
        disable_log_stats=False,
        limit_mm_per_prompt={"image": 1, "video": 0},
    )
    assert answer(generate(familiar, "cat")) == answer(generate(llm, "cat"))


def test_max_model_len_auto_takes_what_fits(text_folder, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", str(50_000 / 2**30))
    [choice] = generate(LLM(text_folder, max_model_len=-1), [60], greedy(None)).outputs
    assert len(choice.token_ids) == 63


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size=2 is not supported"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size must be at least 1"),
        ({"mm_encoder_tp_mode": "both"}, "mm_encoder_tp_mode='both'"),
        ({"data_parallel_size": 2, "distributed_executor_backend": "uni"}, "with 2 ranks"),
        ({"quantization": "hqq"}, "quantization='hqq'"),
        ({"max_model_length": 9}, "did you mean max_model_len"),
        ({"max_model_len": 2000}, "context is 1024"),
        ({"dtype": torch.int8}, "dtype='int8'"),
        ({"device": "tpu"}, "device='tpu'"),
        ({"max_num_seqs": 0}, "max_num_seqs must be at least 1"),
        ({"enable_prefix_caching": "no"}, "enable_prefix_caching must be True or False"),
        ({"hf_overrides": print}, "hf_overrides must be a dict"),
        ({"mm_processor_kwargs": {"size": {}}}, "takes no images"),
        ({"override_generation_config": {"num_beams": 2}}, "does not support 'num_beams'"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(text_folder, options, cause):
    with pytest.raises(InputError, match=cause):
        LLM(text_folder, **options)


def test_an_instruction_set_that_the_machine_lacks_is_refused(text_folder, monkeypatch):
    monkeypatch.setenv("FOVEAL_ISA", "mmx")
    with pytest.raises(InputError, match=r"FOVEAL_ISA='mmx'.*'portable'"):
        LLM(text_folder)


@pytest.mark.parametrize(
    "start",
    [
        "import os; os.fork() or (ask(), os._exit(0)); os.wait()",
        "import threading as t; t.Thread(target=lambda: (t.main_thread().join(), ask())).start()",
    ],
    ids=["a forked child", "a thread that outlives the main one"],
)
def test_an_llm_answers_wherever_it_did_without_threads(text_folder, start):
    script = (
        f"import foveal; llm = foveal.LLM({str(text_folder)!r})\n"
        "params = foveal.SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)\n"
        "def ask(): print(llm.generate('a', params, use_tqdm=False)[0].outputs, flush=True)\n"
        f"ask()\n{start}"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    first, second = done.stdout.splitlines()
    assert (second, done.stderr) == (first, b"")
