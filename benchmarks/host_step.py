"""Times the host's share of a GPU's decode step, with the GPU stubbed out. It prints Markdown.

The engine and the CUDA back end run as they are, with SmolLM2's tokenizer. No kernel runs, and the
model is so tiny that one of PyTorch's ops takes about as long as a launch. A graph's replay makes
the stub busy for the time of a 7B's step. The host's share is what a step takes beyond that.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
os.environ["TRITON_INTERPRET"] = "1"  # The stand-in takes its launches from the interpreter.

from benchmarks.common.workloads import LM
from foveal import SamplingParams
from foveal.backends.cuda import gpu, graphs
from foveal.backends.cuda.matrices import Plain
from foveal.sampling_params import RequestOutputKind
from foveal.worker.runner import Runner
from gpu import stand_in
from support.engines import add, new_engine

PROMPT, ANSWER = 256, 200
TINY = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "vocab_size": 64}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
KINDS = {"offline": RequestOutputKind.FINAL_ONLY, "streamed": RequestOutputKind.DELTA}


class Stub:
    """A device that takes `seconds` for each step, in turn, and draws tokens by Zipf's law."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._free_at = seconds, 0.0
        self._generator = np.random.default_rng(0)
        self._words = np.geomspace(250, 49_000, 1 << 20).astype(np.int32)

    def replay(self) -> None:
        self._free_at = max(self._free_at, time.perf_counter()) + self._seconds

    def download_later(self, values: Any) -> Callable[[], np.ndarray]:
        ready, tokens = self._free_at, self._generator.choice(self._words, len(values))

        def wait() -> np.ndarray:
            while time.perf_counter() < ready:
                pass
            return tokens

        return wait

    def download(self, values: Any) -> np.ndarray:
        return self.download_later(values)()


def step_seconds(sequences: int, kind: RequestOutputKind, seconds: float, overlaps: bool) -> float:
    """The mean over the steps in which all the sequences decode."""
    stub, generator = Stub(seconds), np.random.default_rng(0)
    with (
        stand_in.StandIn().installed(),
        mock.patch.object(stand_in.StandIn, "launch", lambda *_: None),
        mock.patch.object(stand_in.Graph, "replay", stub.replay),
        mock.patch.multiple(gpu.Gpu, download=stub.download, download_later=stub.download_later),
        mock.patch.object(Plain, "__getitem__", lambda table, ids: table.values[0 * ids]),
        mock.patch.object(Runner, "rehearse"),
        mock.patch.object(graphs, "BUCKETS", (sequences,)),
    ):
        options = {"hf_overrides": TINY, "async_scheduling": overlaps}
        options |= {"kv_cache_memory_bytes": sequences << 16, "max_model_len": 1024}
        engine = new_engine(LM, device="cuda", load_format="dummy", **options)
        params = SamplingParams(top_p=0.9, max_tokens=2 * ANSWER, ignore_eos=True, output_kind=kind)
        for number in range(sequences):
            add(engine, str(number), generator.integers(0, 64, PROMPT).tolist(), params)
        while any(
            s.num_computed <= PROMPT for s in [*engine.scheduler.running, *engine.scheduler.waiting]
        ):
            engine.step()
        start = time.perf_counter()
        for _ in range(ANSWER):
            engine.step()
        return (time.perf_counter() - start) / ANSWER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--device-ms", type=float, default=5, help="the stub's time for a step")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    torch.set_num_threads(1)

    cases = (0, True), (flags.device_ms, False), (flags.device_ms, True)
    shares: dict[str, list[list[float]]] = {name: [[] for _ in cases] for name in KINDS}
    for _, (name, kind) in product(range(flags.rounds), KINDS.items()):
        for (ms, overlaps), found in zip(cases, shares[name], strict=True):
            found.append(1e3 * step_seconds(flags.sequences, kind, ms / 1e3, overlaps) - ms)
    print("| Outputs | All the host's work (ms) | Its share, in turns | Its share, overlapped |")
    print("|---|---|---|---|")
    for name, row in shares.items():
        cells = [f"{statistics.median(x):.1f} ({min(x):z.1f} to {max(x):.1f})" for x in row]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
