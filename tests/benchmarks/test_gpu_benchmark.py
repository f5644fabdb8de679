"""The GPU benchmark's own logic, on the CPU and at a small size."""

import pytest

import on_gpu
from support.checkpoints import SIZES


@pytest.mark.parametrize("name", ["llava-1.5", "qwen2.5-vl"])
@pytest.mark.parametrize("engine", ["Foveal-NF4", "transformers"])
def test_each_engine_does_every_workload(family, name, engine):
    sizes = on_gpu.Sizes(prompt=8, answer=2, batch=2, photo=(60, 40), rounds=1)
    figures = on_gpu.measure(engine, family(name).folder, "cpu", sizes)
    assert min(figures.first_token, figures.photo, figures.batch_rate) > 0


@pytest.mark.parametrize("name", ["llava-1.5", "qwen2.5-vl"])
def test_a_token_s_bytes_are_the_decoder_s(family, name):
    folder = family(name).folder
    config = on_gpu.Transformers(folder, "cpu")._model.config.text_config
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kv = 2 * config.num_key_value_heads * size
    layer = config.hidden_size * (
        2 * config.num_attention_heads * size + kv + 3 * config.intermediate_size
    )
    values = config.num_hidden_layers * (layer + 10 * kv) + SIZES["vocab_size"] * config.hidden_size
    assert on_gpu.bytes_per_token(folder, 10, is_nf4=False) == 2 * values
