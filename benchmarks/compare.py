"""What eight LoRA adapters and an 8-bit KV cache cost in speed, in turns with and without."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.common.workloads import LM, token_request
from foveal import LLM, LoRARequest, SamplingParams
from foveal.hub.download import locate
from foveal.weights.gguf.model import read_settings
from foveal.weights.safetensors_writer import TensorInfo, Writer

ADAPTERS, RANK, AT_ONCE = 8, 16, 16


def save_adapter(folder: Path, model: str, seed: int) -> LoRARequest:
    """It changes every linear layer of a decoder of Llama's kind."""
    config, rng = read_settings(locate(model), "config.json"), np.random.default_rng(seed)
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    kv = width * config.size("num_key_value_heads") // config.size("num_attention_heads")
    shapes = {
        f"self_attn.{p}": (n, width) for p, n in zip("qkvo", (width, kv, kv, width), strict=True)
    }
    shapes |= {"mlp.gate": (inner, width), "mlp.up": (inner, width), "mlp.down": (width, inner)}
    tensors = {
        f"model.layers.{layer}.{name}_proj.lora_{half}.weight": rng.standard_normal(
            size, np.float32
        )
        / 100
        for layer in range(config.size("num_hidden_layers"))
        for name, (outputs, inputs) in shapes.items()
        for half, size in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with (folder / "adapter_model.safetensors").open("wb") as file:
        writer = Writer(file, {n: TensorInfo("F32", t.shape, t.nbytes) for n, t in tensors.items()})
        for name, tensor in tensors.items():
            writer.append(name, tensor)
    return LoRARequest(folder.name, seed + 1, str(folder))


def batch_seconds(
    llm: LLM, prompt: int, output: int, loras: list[LoRARequest] | None = None
) -> float:
    prompts = [token_request(seed, prompt).prompt for seed in range(AT_ONCE)]
    params = SamplingParams(temperature=0, max_tokens=output, ignore_eos=True)
    llm.reset_prefix_cache()
    start = time.perf_counter()
    llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
    return time.perf_counter() - start


def token_seconds(llm: LLM, prompt: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=33, ignore_eos=True)
    [output] = llm.generate([token_request(0, prompt).prompt], params, use_tqdm=False)
    return (output.metrics.last_token_ts - output.metrics.first_token_ts) / 32


def report(name: str, rounds: int, *runs: Callable[[], float]) -> None:
    pairs = [[run() for run in runs] for _ in range(rounds + 1)][1:]  # The first warms up.
    before, after = (median(pair[side] for pair in pairs) for side in (0, 1))
    share = median(old / new for old, new in pairs)
    print(f"| {name} | {before:.4g} s | {after:.4g} s | {share:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LM)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64, help="of each prompt and each answer")
    parser.add_argument("--context", type=int, default=4000, help="for the KV cache")
    given = parser.parse_args()
    model, size = given.model, (given.tokens, given.tokens)
    print("| | Without | With | Speed kept, in the median pair |\n|---|---|---|---|")
    base, adapted = LLM(model), LLM(model, enable_lora=True)
    with tempfile.TemporaryDirectory() as root:
        loras = [save_adapter(Path(root, str(n)), model, n) for n in range(ADAPTERS)]
        report(
            f"{ADAPTERS} adapters of rank {RANK}, {AT_ONCE} requests",
            given.rounds,
            lambda: batch_seconds(base, *size),
            lambda: batch_seconds(adapted, *size, loras * (AT_ONCE // ADAPTERS)),
        )
    if given.context:
        small = LLM(model, kv_cache_dtype="int8")
        runs = (lambda llm=llm: token_seconds(llm, given.context) for llm in (base, small))
        report(f"An 8-bit KV cache, a token after {given.context:,}", given.rounds, *runs)


if __name__ == "__main__":
    main()
