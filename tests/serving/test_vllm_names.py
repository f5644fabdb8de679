"""vLLM's Python names, used as its own examples use them."""

import ast
import asyncio
import pickle
import subprocess
import sys
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path

import pytest
from foveal.lora.request import LoRARequest
from foveal.multimodal.utils import encode_image_url, fetch_image
from foveal.utils.argparse_utils import FlexibleArgumentParser
from foveal.v1.metrics.reader import Counter, Gauge, Histogram

import foveal
from foveal import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    EngineArgs,
    EngineError,
    InputError,
    LLMEngine,
    PoolingParams,
    SamplingParams,
)
from foveal.removed import REMEDIES
from support.helpers import generate, greedy, picture, user, with_images


def test_engine_args_are_a_dataclass(vision_folder, vlm, caplog):
    args = EngineArgs(model=vision_folder, max_model_len=512, limit_mm_per_prompt={"image": 1})
    args.limit_mm_per_prompt = {"image": 0, "video": 0, "audio": 0} | args.limit_mm_per_prompt
    assert (args.dtype, args.tensor_parallel_size) == ("auto", 1)
    assert replace(args, seed=3).seed == 3 and replace(args) == args
    llm, prompt = LLM(**asdict(args) | {"seed": None}), with_images("<image>a", picture())
    assert generate(llm, prompt, greedy(3)).outputs == generate(vlm, prompt, greedy(3)).outputs
    with pytest.raises(InputError, match="limit_mm_per_prompt"):
        generate(llm, with_images("<image><image>", picture(), picture()), greedy(1))
    assert caplog.messages == []
    with pytest.raises(InputError, match="did you mean max_model_len"):
        EngineArgs("m", max_model_length=3)


def test_engine_args_come_from_a_command_line():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model="m")
    parser.add_argument("--max-tokens", type=int)
    parsed = parser.parse_args(
        ["--max_model_len", "1k", "--limit-mm-per-prompt.image", "2", "--max-tokens", "3"]
    )
    assert EngineArgs.from_cli_args(parsed) == EngineArgs(
        "m", max_model_len=1000, limit_mm_per_prompt={"image": 2}
    )


def test_an_engine_is_fed_and_stepped(text_folder, llm):
    engine, prompts, ends = (
        LLMEngine.from_engine_args(EngineArgs(text_folder)),
        ["a", "The cat", "b c"],
        {},
    )
    assert engine.step() == []
    engine.add_request("endless", "a", greedy(1000))
    for number, prompt in enumerate(prompts):
        engine.add_request(str(number), prompt, greedy(5))
        with pytest.raises(InputError, match="empty"):
            engine.add_request("bad", "", greedy(5))
    assert engine.get_num_unfinished_requests() == 4
    engine.abort_request(["endless", "unknown"])
    while engine.has_unfinished_requests():
        ends |= {
            output.request_id: output.outputs[0] for output in engine.step() if output.finished
        }
    assert ends.pop("endless").finish_reason == "abort"
    assert ends == {
        str(n): generate(llm, prompt, greedy(5)).outputs[0] for n, prompt in enumerate(prompts)
    }


def test_both_engines_embed(embedder_folder):
    expected = LLM(embedder_folder).embed("the cat", use_tqdm=False)[0].outputs
    engine = LLMEngine(embedder_folder)
    engine.add_request("a", "the cat", PoolingParams())

    async def encode():
        return [output async for output in AsyncLLM(embedder_folder).encode("the cat")]

    assert [output.outputs for output in engine.step() + asyncio.run(encode())] == [expected] * 2


def test_every_call_takes_tokenization_kwargs(text_folder, llm):
    cut = {"tokenization_kwargs": {"truncate_prompt_tokens": 2}}
    engine, stepped = AsyncLLM(text_folder), LLMEngine(text_folder)
    stepped.add_request("a", "The cat sat", greedy(1), **cut)

    async def last(outputs):
        return [output async for output in outputs][-1]

    texts = [
        generate(llm, "The cat sat", greedy(1)),
        llm.generate("The cat sat", greedy(1), use_tqdm=False, **cut)[0],
        asyncio.run(last(engine.generate("The cat sat", greedy(1), **cut))),
        stepped.step()[0],
    ]
    chats = [
        llm.chat(user("a"), greedy(1), use_tqdm=False)[0],
        llm.chat(user("a"), greedy(1), use_tqdm=False, **cut)[0],
        asyncio.run(last(engine.chat(user("a"), greedy(1), **cut))),
    ]
    for whole, *others in (texts, chats):
        assert len(whole.prompt_token_ids) > 2
        assert all(other.prompt_token_ids == whole.prompt_token_ids[-2:] for other in others)


def test_a_removed_name_is_refused_with_what_to_use(llm):
    takers = {
        "option": [partial(kind, "m") for kind in (LLM, AsyncLLM, LLMEngine, AsyncEngineArgs)],
        "parameter": [
            SamplingParams,
            SamplingParams.from_optional,
            PoolingParams,
            partial(llm.embed, "a"),
            partial(llm.score, "a", "b"),
            lambda **keys: LLM("m", pooler_config=keys),
        ],
    }
    for kind, calls in takers.items():
        for (name, remedy), call in product(REMEDIES[kind].items(), calls):
            with pytest.raises(InputError) as caught:
                call(**{name: False})
            assert str(caught.value) == f"the {kind} {name} has been removed; {remedy}"
    for module in ("foveal", "foveal.sampling_params"):
        with pytest.raises(ImportError, match="removed; use StructuredOutputsParams"):
            exec(f"from {module} import GuidedDecodingParams")
        assert not hasattr(import_module(module), "Nothing")


def test_vllm_s_import_paths_are_our_own_modules():
    """A new interpreter has imported none of them, and is told of one only by a pickle."""
    program = """
import pickle
assert pickle.loads(b"cfoveal.lora.request\\nLoRARequest\\n.")("a", 1, "b").path == "b"

import foveal.engine.arg_utils, foveal.v1.metrics.reader
from foveal.engine.llm_engine import LLMEngine
from foveal.entrypoints import llm
from foveal.v1.engine import async_llm, llm_engine

assert foveal.engine.arg_utils.EngineArgs is foveal.EngineArgs
assert foveal.v1.metrics.reader.Vector and llm is foveal.llm
assert LLMEngine is llm_engine.LLMEngine is foveal.LLMEngine
assert async_llm.AsyncLLM is foveal.AsyncLLM
import foveal.v1.worker
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.endswith("No module named 'foveal.v1.worker'\n"), done.stderr


def test_parameters_survive_pickling():
    lora, params = LoRARequest("a", 1, "b"), greedy(3, structured_outputs={"regex": "a"})
    values = [lora, params, PoolingParams(dimensions=2), EngineArgs("m", seed=3)]
    assert pickle.loads(pickle.dumps(values)) == values


def test_editors_see_the_names_that_the_package_exports():
    tree = ast.parse(Path(foveal.__file__).read_text())
    [typed] = [node for node in tree.body if isinstance(node, ast.If)]
    seen = {node.names[0].asname: node.module for node in typed.body}
    assert sorted(seen) == sorted(foveal.__all__)
    for name, module in seen.items():
        assert getattr(foveal, name) is getattr(import_module(module), name)


def test_metrics_are_kept_on_request(text_folder, llm):
    with pytest.raises(InputError, match="disable_log_stats=False"):
        llm.get_metrics()
    llm = LLM(text_folder, disable_log_stats=False)
    generate(llm, "a", greedy(7))
    found = {metric.name.removeprefix("vllm:"): metric for metric in llm.get_metrics()}
    labels = {"model_name": str(text_folder), "engine": "0"}
    assert found["generation_tokens"] == Counter("vllm:generation_tokens", labels, 7)
    assert found["num_requests_running"] == Gauge("vllm:num_requests_running", labels, 0)
    lengths = found["request_generation_tokens"]
    assert isinstance(lengths, Histogram) and (lengths.count, lengths.sum) == (1, 7)
    assert (lengths.buckets["5.0"], lengths.buckets["10.0"], lengths.buckets["+Inf"]) == (0, 1, 1)


def test_an_async_engine_tells_whether_it_lives(text_folder):
    engine = AsyncLLM(**asdict(AsyncEngineArgs(text_folder)))
    assert engine.is_running and not engine.errored
    engine.shutdown()
    assert engine.errored and engine.is_stopped and not engine.is_running
    with pytest.raises(EngineError, match="shut down"):
        raise engine.dead_error


def test_an_image_is_fetched_from_any_kind_of_url(tmp_path, served_folder):
    (image := picture()).save(path := tmp_path / "a.png")
    for url in (path.as_uri(), f"{served_folder}/a.png", encode_image_url(image)):
        assert fetch_image(url).tobytes() == image.tobytes()


def test_language_model_only_refuses_images(vision_folder, vlm):
    llm = LLM(vision_folder, language_model_only=True)
    assert generate(llm, "a", greedy(3)).outputs == generate(vlm, "a", greedy(3)).outputs
    with pytest.raises(InputError, match="image"):
        generate(llm, with_images("<image>a", picture()), greedy(1))
