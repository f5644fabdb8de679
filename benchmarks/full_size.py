"""Loads full-size random checkpoints, has each answer once, and reports its peak memory.

All the checkpoints together take 75 GB.
"""

import resource
import sys
from pathlib import Path

from PIL import Image

from benchmarks.common.checkpoints import locate
from benchmarks.common.flags import count, new_parser
from benchmarks.common.measuring import heading, in_new_process, per_token, row, timed
from benchmarks.common.workloads import PHOTO, asking
from foveal import LLM, FovealError, SamplingParams

MODELS = (
    *("gemma-2-2b", "qwen2.5-vl-3b", "llava-1.5-7b", "qwen3-vl-2b", "qwen3.5-0.8b"),
    *("qwen3.6-35b-tenth", "gemma-4-e2b", "pixtral-12b"),
)
ANSWER_TOKENS = 8
Size = tuple[int, int]


def size(text: str) -> Size:
    width, height = map(count, text.split("x"))
    return width, height


parser = new_parser(__doc__, "--checkpoints")
parser.add_argument("--model", action="append", choices=MODELS, help="default: all but Pixtral")
parser.add_argument("--nf4", choices=["saved", "in-flight"], help="weights then count as packed")
parser.add_argument("--photo", action="append", type=size, metavar="WxH", help="default: 640x480")


def answer(folder: Path, photo: Size | None, quantization: str | None) -> list[str]:
    """With default settings. Returns the cells of a row."""
    load, llm = timed(
        LLM, folder, device="cpu", quantization=quantization, speculative_config={"method": "none"}
    )
    images = [{"image_pil": Image.open(PHOTO).resize(photo)}] if photo else []
    params = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True)
    [output] = llm.chat(asking(*images, "What is this?")["messages"], params, use_tqdm=False)
    if len(output.outputs[0].token_ids) != ANSWER_TOKENS:
        raise FovealError(f"{folder.name} ended with {output.outputs[0].finish_reason}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    times = (f"{s:.3g} s" for s in (load, output.metrics.first_token_latency, per_token(output)))
    return [f"{len(output.prompt_token_ids):,}", f"{peak / 1e9:.2f} GB", *times]


def main(
    checkpoints: Path, model: list[str] | None, nf4: str | None, photo: list[Size] | None
) -> None:
    times = "Load", "First token", "Per token"
    print(heading("Model", "Weights", "Photo", "Prompt tokens", "Peak RSS", *times))
    for name in model or MODELS[:-1]:
        folder, quantization = locate(f"{name}-nf4" if nf4 else name, checkpoints), None
        weights = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e9
        if nf4 == "in-flight":
            folder, quantization = locate(name, checkpoints), "bitsandbytes"
        sees = any(folder.glob("*processor_config.json"))
        for each in (photo or [(640, 480)]) if sees else [None]:
            cells = in_new_process(answer, folder, each, quantization)
            print(row(name, f"{weights:.2f} GB", "{}x{}".format(*each) if each else "", *cells))
