"""Times the host's share of a GPU's decode step, with the GPU stubbed out.

The engine and the CUDA back end run as they are, with SmolLM2's tokenizer. No kernel runs, and the
model is so tiny that one of PyTorch's ops takes about as long as a launch. A graph's replay makes
the stub busy for the time of a 7B's step. The host's share is what a step takes beyond that.
"""

import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch

os.environ["TRITON_INTERPRET"] = "1"  # The stand-in takes its launches from the interpreter.

from benchmarks.common.flags import count, new_parser
from benchmarks.common.measuring import heading, in_turns, row, spread
from benchmarks.common.workloads import LM
from foveal import RequestOutputKind, SamplingParams
from foveal.backends.cuda import gpu, graphs
from foveal.backends.cuda.matrices import Plain
from foveal.worker.runner import Runner
from tests.gpu import stand_in
from tests.support.engines import add, new_engine

PROMPT, ANSWER = 256, 200
TINY = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "vocab_size": 64}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
KINDS = {"offline": RequestOutputKind.FINAL_ONLY, "streamed": RequestOutputKind.DELTA}

parser = new_parser(__doc__, rounds=7)
parser.add_argument("--sequences", type=count, default=256)
parser.add_argument("--device-ms", type=float, default=5, help="the stub's time for a step")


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


def share(sequences: int, kind: RequestOutputKind, ms: float, overlaps: bool) -> float:
    """In milliseconds, as the mean over the steps in which all the sequences decode."""
    stub, generator = Stub(ms / 1e3), np.random.default_rng(0)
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
        queues = engine.scheduler
        while any(s.num_computed <= PROMPT for s in [*queues.running, *queues.waiting]):
            engine.step()
        start = time.perf_counter()
        for _ in range(ANSWER):
            engine.step()
        return 1e3 * (time.perf_counter() - start) / ANSWER - ms


def main(sequences: int, device_ms: float, rounds: int) -> None:
    torch.set_num_threads(1)
    columns = "All the host's work (ms)", "Its share, in turns", "Its share, overlapped"
    print(heading("Outputs", *columns))
    for name, kind in KINDS.items():
        cases = (kind, 0, True), (kind, device_ms, False), (kind, device_ms, True)
        shares = in_turns(lambda case, _: share(sequences, *case), cases, rounds)
        print(row(name, *(spread(own, "z.1f") for own in shares)))
