"""vLLM's Python names, used as its own examples use them."""

import asyncio
from dataclasses import asdict, replace

import pytest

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
from foveal.multimodal.utils import encode_image_url, fetch_image
from foveal.utils.argparse_utils import FlexibleArgumentParser
from foveal.v1.metrics.reader import Counter, Gauge, Histogram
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


def test_a_prompt_is_truncated_by_its_sampling_params(llm):
    whole = generate(llm, "The cat sat", greedy(1)).prompt_token_ids
    params = [SamplingParams(max_tokens=1, truncate_prompt_tokens=keep) for keep in (2, None)]
    outputs = llm.generate(["The cat sat"] * 2, params, use_tqdm=False)
    assert [output.prompt_token_ids for output in outputs] == [whole[-2:], whole]
    assert len(llm.chat(user("a"), params[0], use_tqdm=False)[0].prompt_token_ids) == 2
    with pytest.raises(InputError, match="given twice"):
        llm.generate("a", params[0], tokenization_kwargs={"truncate_prompt_tokens": 3})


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
