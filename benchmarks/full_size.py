"""Loads full-size random checkpoints, has each answer once, and reports peak memory in Markdown."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common.processes import in_new_process, peak_resident

# As fixtures.py names them. That file imports PyTorch, which would count in the peaks.
MODELS = (
    *("gemma-2-2b", "qwen2.5-vl-3b", "llava-1.5-7b", "qwen3-vl-2b", "qwen3.5-0.8b"),
    *("qwen3.6-35b-tenth", "gemma-4-e2b", "pixtral-12b"),
)
PHOTO = Path(__file__).parents[1] / "examples" / "cat.jpg"
ANSWER_TOKENS = 8


def random_checkpoint(name: str, root: Path) -> Path:
    """Written on first use, which needs PyTorch and transformers."""
    if not (folder := root / name).exists():
        in_new_process(_write, name, folder)
    return folder


def saved_in_nf4(folder: Path) -> Path:
    if not (out := folder.with_name(f"{folder.name}-nf4")).exists():
        command = [sys.executable, "-m", "foveal", "quantize", folder, out]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return out


def _write(name: str, folder: Path) -> None:
    from benchmarks.common.checkpoints import SAVERS

    # A run that is cut short leaves nothing that looks finished.
    partial = folder.with_name(f"{name}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    SAVERS[name](partial).rename(folder)


def answer(folder: Path, photo: tuple[int, int] | None, quantization: str | None) -> str:
    """With default settings. Returns the cells of a row."""
    start = time.monotonic()
    from PIL import Image

    from foveal import LLM, SamplingParams

    llm = LLM(folder, device="cpu", quantization=quantization)
    load = time.monotonic() - start
    content: list[dict[str, object]] = [{"type": "text", "text": "What is this?"}]
    if photo:
        content.insert(0, {"type": "image_pil", "image_pil": Image.open(PHOTO).resize(photo)})
    params = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True)
    [output] = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    if len(output.outputs[0].token_ids) != ANSWER_TOKENS:
        raise RuntimeError(f"{folder.name} ended with {output.outputs[0].finish_reason}")
    metrics = output.metrics
    per_token = (metrics.last_token_ts - metrics.first_token_ts) / (ANSWER_TOKENS - 1)
    return (
        f"{len(output.prompt_token_ids):,} | {peak_resident() / 1e9:.2f} GB "
        f"| {load:.1f} s | {metrics.first_token_latency:.1f} s | {per_token * 1000:.0f} ms"
    )


def size(text: str) -> tuple[int, int]:
    width, height = map(int, text.split("x"))
    return width, height


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the checkpoints: 75 GB for all")
    parser.add_argument("--model", action="append", choices=MODELS, help="default: all but Pixtral")
    parser.add_argument(
        "--nf4", choices=["saved", "in-flight"], help="the weights are then counted packed"
    )
    parser.add_argument(
        "--photo", action="append", type=size, metavar="WxH", help="default: 640x480"
    )
    arguments = parser.parse_args()

    print("| Model | Weights | Photo | Prompt tokens | Peak RSS | Load | First token | Per token |")
    print("|---|---|---|---|---|---|---|---|")
    for name in arguments.model or MODELS[:-1]:
        source = random_checkpoint(name, arguments.folder)
        packed = saved_in_nf4(source) if arguments.nf4 else source
        weights = sum(file.stat().st_size for file in packed.glob("*.safetensors")) / 1e9
        folder, quantization = (
            (source, "bitsandbytes") if arguments.nf4 == "in-flight" else (packed, None)
        )
        sees = any(folder.glob("*processor_config.json"))
        for photo in (arguments.photo or [(640, 480)]) if sees else [None]:
            shown = "{}x{}".format(*photo) if photo else "none"
            cells = in_new_process(answer, folder, photo, quantization)
            print(f"| {name} | {weights:.2f} GB | {shown} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
