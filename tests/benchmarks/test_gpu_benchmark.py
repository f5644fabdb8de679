"""The GPU benchmark's own logic, on the CPU and at a small size."""

from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from benchmarks import gpu
from benchmarks.common import measuring
from support.checkpoints import SIZES


@pytest.mark.parametrize("name", ["llava-1.5", "qwen2.5-vl"])
@pytest.mark.parametrize("engine", ["Foveal-NF4", "transformers"])
def test_each_engine_does_every_workload(family, name, engine, monkeypatch):
    """On a clock that gives each prompt token 1 s, each answer token 10 s, and a photo 500 s."""
    now, made = [0], gpu.ENGINES[engine](family(name).folder, "cpu")

    def complete(prompts, tokens):
        count = made.complete(prompts, tokens)
        now[0] += sum(map(len, prompts)) + 10 * count
        return count

    def look(image):
        made.look(image)
        now[0] += 500 * (image.size == (60, 40))

    timed = SimpleNamespace(complete=complete, look=look)
    monkeypatch.setitem(gpu.ENGINES, engine, lambda *_: timed)
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    sizes = gpu.Sizes(prompt=8, answer=2, batch=2, photo=(60, 40), rounds=1)
    assert gpu.measure(engine, None, "cpu", sizes) == (18, 10, 500, 4 / 48)


@pytest.mark.parametrize("name", ["llava-1.5", "qwen2.5-vl"])
def test_a_token_s_bytes_are_the_decoder_s(family, name):
    folder = family(name).folder
    config = AutoConfig.from_pretrained(folder).text_config
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kv = 2 * config.num_key_value_heads * size
    layer = config.hidden_size * (
        2 * config.num_attention_heads * size + kv + 3 * config.intermediate_size
    )
    values = config.num_hidden_layers * (layer + 10 * kv) + SIZES["vocab_size"] * config.hidden_size
    assert gpu.bytes_per_token(folder, 10, is_nf4=False) == 2 * values


@pytest.mark.slow
def test_the_report_has_a_row_for_each_engine(family, capsys):
    """All that a run on a GPU does, with each engine in its own process."""
    sizes = gpu.Sizes(prompt=8, answer=2, batch=2, photo=(60, 40), rounds=1, trial_bytes=1 << 20)
    gpu.report([family("llava-1.5").folder], ["Foveal", "transformers"], "cpu", sizes)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [(row[1], len(row)) for row in rows] == [("Foveal", 7), ("transformers", 7)]
