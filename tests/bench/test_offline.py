"""`foveal bench latency`, `throughput` and `limits`."""

import json

import pytest

from foveal import LLM
from foveal.bench import limits
from foveal.cli import main


@pytest.fixture
def run(capsys, tmp_path):
    def run(command):
        path = tmp_path / "result.json"
        status = main(["bench", *command.split(), "--num-threads=1", f"--output-json={path}"])
        return json.loads(path.read_text()) if status == 0 else None, *capsys.readouterr()

    return run


@pytest.fixture
def batches(monkeypatch):
    """What each call of `LLM.generate` returned."""
    batches, generate = [], LLM.generate

    def recording(*arguments, **keywords):
        batches.append(generate(*arguments, **keywords))
        return batches[-1]

    monkeypatch.setattr(LLM, "generate", recording)
    return batches


@pytest.mark.parametrize(("flag", "cached"), [("", 0), ("--enable-prefix-caching", 32)])
def test_latency_repeats_one_batch(run, batches, text_folder, flag, cached):
    result, out, _ = run(
        f"latency --model {text_folder} --input-len 40 --output-len 3 --batch-size 2 --n 2 "
        f"--num-iters-warmup 1 --num-iters 3 --disable-detokenize {flag}"
    )
    assert [len(batch) for batch in batches] == [2] * 4
    last = batches[-1][0]
    assert (len(last.prompt_token_ids), last.num_cached_tokens) == (40, cached)
    assert [(len(choice.token_ids), choice.text) for choice in last.outputs] == [(3, "")] * 2
    assert result["avg_latency"] == pytest.approx(sum(result["latencies"]) / 3)
    assert f"Avg latency: {result['avg_latency']} seconds" in out
    assert f"50% percentile latency: {sorted(result['latencies'])[1]} seconds" in out


def test_latency_refuses_answers_that_cannot_fit(run, text_folder):
    result, out, err = run(f"latency --model {text_folder} --max-model-len 34")
    assert (result, out) == (None, "")
    assert "after 2 of its 128 tokens" in err


def test_throughput_counts_every_token(run, text_folder):
    flags = f"throughput --model {text_folder} --input-len 20 --output-len 3 --num-prompts 5 --n 2"
    result, out, _ = run(f"{flags} --backend vllm")
    assert out.splitlines()[1:] == ["Total num prompt tokens:  100", "Total num output tokens:  30"]
    assert result["tokens_per_second"] == pytest.approx(130 / result["elapsed_time"])
    assert out.startswith(f"Throughput: {5 / result['elapsed_time']:.2f} requests/s, ")
    assert run(f"{flags} --backend vllm-chat")[0]["total_prompt_tokens"] > 100


def test_throughput_counts_image_tokens(run, vision_folder):
    def prompt_tokens(images):
        return run(
            f"throughput --model {vision_folder} --dataset-name random-mm --num-prompts 1 "
            "--input-len 4 --output-len 1 --random-mm-bucket-config {(8,8,1):1} "
            f"--random-mm-base-items-per-request {images}"
        )[0]["total_prompt_tokens"]

    none, one, two = map(prompt_tokens, range(3))
    assert two - one == one - none > 0


def test_limits_reports_what_it_measured(run, monkeypatch):
    monkeypatch.setattr(limits, "READ_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "MULTIPLY_REPEATS", 1000)
    result, out, _ = run("limits")
    assert min(result["flops"], result["bandwidth"]) > 0
    assert f"Threads: 1\nMultiplication (GFLOP/s): {result['flops'] / 1e9:.1f}\n" in out
