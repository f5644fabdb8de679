"""Loads full-size random checkpoints, has each answer once, and reports peak memory in Markdown."""

import argparse
import time
from pathlib import Path

from engines import peak_resident
from run import in_new_process

MODELS = {
    "gemma-2-2b": "save_gemma2",
    "qwen2.5-vl-3b": "save_qwen2_5_vl",
    "llava-1.5-7b": "save_llava",
}
PHOTO = Path(__file__).parents[1] / "examples" / "cat.jpg"
ANSWER_TOKENS = 8


def write(name: str, folder: Path) -> None:
    import random_models

    # A run that is cut short leaves nothing that looks finished.
    partial = folder.with_name(f"{name}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    getattr(random_models, MODELS[name])(partial).rename(folder)


def answer(folder: Path, photo: tuple[int, int] | None) -> str:
    """With default settings. Returns the cells of a row."""
    start = time.monotonic()
    from PIL import Image

    from foveal import LLM, SamplingParams

    llm = LLM(folder)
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
    weights = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e9
    return (
        f"{len(output.prompt_token_ids):,} | {weights:.2f} GB | {peak_resident() / 1e9:.2f} GB "
        f"| {load:.1f} s | {metrics.first_token_latency:.1f} s | {per_token * 1000:.0f} ms"
    )


def size(text: str) -> tuple[int, int]:
    width, height = map(int, text.split("x"))
    return width, height


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the checkpoints, 27 GB for all three")
    parser.add_argument("--model", action="append", choices=MODELS, help="default: all")
    parser.add_argument(
        "--photo", action="append", type=size, metavar="WxH", help="default: 640x480"
    )
    arguments = parser.parse_args()

    print("| Model | Photo | Prompt tokens | Weights | Peak RSS | Load | First token | Per token |")
    print("|---|---|---|---|---|---|---|---|")
    for name in arguments.model or MODELS:
        folder = arguments.folder / name
        if not folder.exists():
            in_new_process(write, name, folder)
        sees = (folder / "preprocessor_config.json").exists()
        for photo in (arguments.photo or [(640, 480)]) if sees else [None]:
            shown = "{}x{}".format(*photo) if photo else "none"
            print(f"| {name} | {shown} | {in_new_process(answer, folder, photo)} |", flush=True)


if __name__ == "__main__":
    main()
