"""Times the host's share of a GPU's decode step, with the GPU stubbed out. It prints Markdown.

The engine and the CUDA back end run as they are, on SmolLM2's shapes and tokenizer. Tensors are on
PyTorch's meta device, and a graph's replay only makes the stub busy for the time of a 7B's step.
The host's share is what a step takes beyond that.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import support.environment  # noqa: F401  It must come before Triton.
from foveal import SamplingParams
from foveal.backends.cuda import gpu, graphs
from foveal.sampling_params import RequestOutputKind
from foveal.worker.runner import Runner
from gpu import stand_in
from support.engines import add, new_engine
from workloads import LM

PROMPT, ANSWER = 256, 200
KINDS = {"offline": RequestOutputKind.FINAL_ONLY, "streamed": RequestOutputKind.DELTA}


class Stub:
    """A device that takes `seconds` for each step, in turn, and draws random words."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._free_at = seconds, 0.0
        self._generator = np.random.default_rng(0)

    def replay(self) -> None:
        self._free_at = max(self._free_at, time.perf_counter()) + self._seconds

    def download_later(self, values: Any) -> Callable[[], np.ndarray]:
        ready, tokens = self._free_at, self._generator.integers(300, 40_000, len(values))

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
        stand_in.StandIn("meta", total=80 << 30, free=80 << 30).installed(),
        mock.patch.object(stand_in.Graph, "replay", stub.replay),
        mock.patch.multiple(gpu.Gpu, download=stub.download, download_later=stub.download_later),
        mock.patch.object(Runner, "rehearse"),
        mock.patch.object(graphs, "BUCKETS", (sequences,)),
    ):
        options = {"hf_overrides": {"num_hidden_layers": 1}, "async_scheduling": overlaps}
        engine = new_engine(LM, device="cuda", load_format="dummy", **options)
        params = SamplingParams(top_p=0.9, max_tokens=2 * ANSWER, ignore_eos=True, output_kind=kind)
        for number in range(sequences):
            add(engine, str(number), generator.integers(300, 40_000, PROMPT).tolist(), params)
        while any(
            s.num_computed <= PROMPT for s in engine.scheduler.running + engine.scheduler.waiting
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
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()

    def share(kind: RequestOutputKind, device_ms: float, overlaps: bool) -> str:
        arguments = flags.sequences, kind, device_ms / 1e3, overlaps
        median = statistics.median(step_seconds(*arguments) for _ in range(flags.rounds))
        return f"{median * 1e3 - device_ms:.2f}"

    print("| Outputs | All the host's work (ms) | Its share, in turn | Its share, overlapped |")
    print("|---|---|---|---|")
    for name, kind in KINDS.items():
        cases = (0, True), (flags.device_ms, False), (flags.device_ms, True)
        print(f"| {name} | {' | '.join(share(kind, *case) for case in cases)} |", flush=True)


if __name__ == "__main__":
    main()
