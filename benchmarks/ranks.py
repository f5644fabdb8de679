"""Two ranks of one core each against one rank of one core, on SmolVLM. Reports in Markdown."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks.common.engines import foveal_engine
from benchmarks.common.rounds import run_round
from benchmarks.common.servers import ServerProcess, started
from benchmarks.common.workloads import WORKLOADS
from foveal.engine.engine import open_engines
from foveal.hub import download as hub
from foveal.options import EngineOptions
from foveal.worker.worker import Worker

PHOTO = WORKLOADS["photo"]
SETUPS = {"One rank": (1, "weights"), "`data`": (2, "data"), "`weights`": (2, "weights")}
FIVE_VIEWS = "--mm-processor-kwargs.size.longest_edge 1024"
TIMEOUT_SECONDS = 600


@contextmanager
def servers(flags: str = "") -> Iterator[dict[str, ServerProcess]]:
    with tempfile.TemporaryDirectory() as logs, ExitStack() as stack:
        found, model = {}, hub.locate(PHOTO.model)
        for name, (ranks, mode) in SETUPS.items():
            engine = foveal_engine(name, f"-tp {ranks} --mm-encoder-tp-mode {mode} {flags}")
            start = started(engine, "vlm", model, 1, Path(logs, name), TIMEOUT_SECONDS)
            found[name], _ = stack.enter_context(start)
        yield found


def held_megabytes(ranks: int, mode: str) -> str:
    options = EngineOptions(PHOTO.model, tensor_parallel_size=ranks, mm_encoder_tp_mode=mode)
    [engine] = open_engines(options)
    return " and ".join(
        f"{size / 1e6:.0f}" for size in engine.executor.call_all(Worker.weight_bytes)
    )


def mean_first_token(server: ServerProcess, prompts: int) -> float:
    """In seconds, as `foveal bench serve` reports it for three images a request."""
    command = f"-m foveal bench serve --backend openai-chat --base-url {server.url} --dataset-name "
    command += "random-mm --random-mm-base-items-per-request 3 --max-concurrency 1 --save-result "
    command += f"--random-input-len 128 --random-output-len 8 --num-prompts {prompts}"
    with tempfile.TemporaryDirectory() as folder, server.running():
        words = [sys.executable, *command.split(), "--result-dir", folder]
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
        [result] = Path(folder).glob("*.json")
        return float(json.loads(result.read_text())["mean_ttft_ms"]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of photos, and of three images")
    count = parser.parse_args().rounds
    with servers() as each:
        rounds = [
            {
                n: run_round(s, PHOTO, [PHOTO.make_request(seed)], TIMEOUT_SECONDS)
                for n, s in each.items()
            }
            for seed in range(count)
        ]
    with servers(FIVE_VIEWS) as each:
        three = {name: mean_first_token(server, count) for name, server in each.items()}

    print(
        "| | Photo, first token | Sooner by | Per token | Three images, mean TTFT | Weights (MB) |"
    )
    print("|---" * 6 + "|")
    for name, setup in SETUPS.items():
        first, each_token = (
            median(times) for times in zip(*(r[name][:2] for r in rounds), strict=True)
        )
        gain = median(r["One rank"].first_token / r[name].first_token for r in rounds)
        print(
            f"| {name} | {first:.1f} s | {gain:.2f}x | {each_token * 1000:.1f} ms "
            f"| {three[name]:.1f} s | {held_megabytes(*setup)} |"
        )


if __name__ == "__main__":
    main()
