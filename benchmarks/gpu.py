"""Times Foveal beside transformers, and vLLM if it is installed, on one GPU. It prints Markdown.

The checkpoints are random and of full size, so nothing is downloaded. Every engine is timed the
same way, in a process of its own: a call for one token, then a call for many.
"""

import argparse
import importlib
import importlib.util
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open

from benchmarks.common.processes import in_new_process
from benchmarks.full_size import PHOTO, random_checkpoint

MODELS = ("llava-1.5-7b", "qwen2.5-vl-3b")
QUESTION = {"type": "text", "text": "What is this?"}
NF4_BYTES = 0.5 + 4 / 64  # A weight's code, and its share of a scale.
TRIAL_BYTES = 2 << 30


class Sizes(NamedTuple):
    prompt: int = 512
    answer: int = 128
    batch: int = 64
    photo: tuple[int, int] = (1024, 768)
    rounds: int = 5


class Figures(NamedTuple):
    first_token: float  # Seconds, as are the next two.
    per_token: float
    photo: float
    batch_rate: float  # Output tokens a second.


class LikeVllm:
    def __init__(self, package: str, folder: Path, device: str, **options: Any) -> None:
        os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        self._library = importlib.import_module(package)
        options |= {"device": device} if package == "foveal" else {}
        limits = {"max_model_len": 2048, "limit_mm_per_prompt": {"image": 1, "video": 0}}
        self._llm = self._library.LLM(str(folder), dtype="bfloat16", **limits, **options)

    def complete(self, prompts: list[list[int]], tokens: int) -> int:
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = self._llm.generate(inputs, self._params(tokens), use_tqdm=False)
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    def look(self, image: Image.Image) -> None:
        content = [{"type": "image_pil", "image_pil": image}, QUESTION]
        self._llm.chat([{"role": "user", "content": content}], self._params(1), use_tqdm=False)

    def _params(self, tokens: int) -> Any:
        return self._library.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


class Transformers:
    def __init__(self, folder: Path, device: str) -> None:
        from transformers import AutoModelForImageTextToText

        from foveal.verify.reference import load_processor

        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)
        self._model, self._processor = model.to(device), load_processor(folder)

    def complete(self, prompts: list[list[int]], tokens: int) -> int:
        ids = torch.tensor(prompts, device=self._model.device)
        return self._generate(tokens, input_ids=ids, attention_mask=torch.ones_like(ids))

    def look(self, image: Image.Image) -> None:
        messages = [{"role": "user", "content": [{"type": "image", "image": image}, QUESTION]}]
        inputs = self._processor.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt"
        )
        self._generate(1, **inputs.to(self._model.device, torch.bfloat16))

    def _generate(self, tokens: int, **inputs: Any) -> int:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        ids = self._model.generate(**inputs, **lengths, do_sample=False, pad_token_id=0).cpu()
        return ids[:, inputs["input_ids"].shape[1] :].numel()


ENGINES: dict[str, Callable[[Path, str], LikeVllm | Transformers]] = {
    "Foveal": partial(LikeVllm, "foveal"),
    "Foveal-NF4": partial(LikeVllm, "foveal", quantization="bitsandbytes"),
    "transformers": Transformers,
    "vLLM": partial(LikeVllm, "vllm"),
}


def measure(name: str, folder: Path, device: str, sizes: Sizes) -> Figures:
    """Medians. The first round only warms up, and no prompt or photo comes twice."""
    engine, generator = ENGINES[name](folder, device), np.random.default_rng(0)

    def complete(count: int, length: int, tokens: int) -> float:
        prompts = generator.integers(20, 250, (count, length)).tolist()
        start = time.perf_counter()
        if (made := engine.complete(prompts, tokens)) != count * tokens:
            raise RuntimeError(f"{name} made {made} tokens, and not {count * tokens}")
        return time.perf_counter() - start

    def look(image: Image.Image) -> float:
        start = time.perf_counter()
        engine.look(image)
        return time.perf_counter() - start

    rounds = []
    for image in itertools.islice(photos(sizes.photo), 1 + sizes.rounds):
        first, whole = (complete(1, sizes.prompt, tokens) for tokens in (1, 1 + sizes.answer))
        rate = sizes.batch * sizes.answer / complete(sizes.batch, sizes.prompt // 2, sizes.answer)
        rounds.append((first, (whole - first) / sizes.answer, look(image), rate))
    return Figures(*map(statistics.median, zip(*rounds[1:], strict=True)))


def photos(size: tuple[int, int]) -> Iterator[Image.Image]:
    photo = Image.open(PHOTO).resize(size)
    return (photo.rotate(degrees) for degrees in itertools.count())


def bytes_per_token(folder: Path, context: int, is_nf4: bool) -> float:
    """The decoder's matrices, its head, and the keys and values of so long a context."""
    shapes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    matrices = {n: s for n, s in shapes.items() if len(s) == 2 and not n.startswith("vis")}
    layers = {name: shape for name, shape in matrices.items() if "model.layers." in name}
    [head] = [shape for name, shape in matrices.items() if "embed_tokens" in name]
    kv = sum(shape[0] for name, shape in layers.items() if "k_proj" in name or "v_proj" in name)
    weights = sum(rows * columns for rows, columns in layers.values())
    return weights * (NF4_BYTES if is_nf4 else 2) + 2 * (head[0] * head[1] + kv * context)


def read_bandwidth(device: str, size: int = TRIAL_BYTES) -> float:
    """The best of several trials, each of which sums a large tensor 20 times."""
    values, seconds = torch.ones(size // 4, device=device), []
    for _ in range(5):
        start = time.perf_counter()
        torch.stack([values.sum() for _ in range(20)]).cpu()
        seconds.append(time.perf_counter() - start)
    return 20 * size / min(seconds)


def row(model: str, engine: str, figures: Figures, limit: float) -> str:
    return (
        f"| {model} | {engine} | {figures.first_token * 1e3:.1f} | {figures.per_token * 1e3:.2f} "
        f"| {limit / figures.per_token:.0%} | {figures.photo * 1e3:.0f} "
        f"| {figures.batch_rate:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the checkpoints: 22 GB")
    parser.add_argument("--model", action="append", choices=MODELS, help="default: both")
    parser.add_argument("--engine", action="append", choices=ENGINES, help="default: all at hand")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    at_hand = [name for name in ENGINES if name != "vLLM" or importlib.util.find_spec("vllm")]

    sizes, bandwidth = Sizes(), in_new_process(read_bandwidth, "cuda")
    print(
        f"{in_new_process(torch.cuda.get_device_name)}, reading {bandwidth / 1e9:.0f} GB/s\n\n"
        "| Model | Engine | First token (ms) | Per token (ms) | Of the bandwidth "
        "| Photo's first token (ms) | Batch (tokens/s) |\n|---|---|---|---|---|---|---|"
    )
    for model in arguments.model or MODELS:
        folder = random_checkpoint(model, arguments.folder)
        for engine in arguments.engine or at_hand:
            figures = in_new_process(measure, engine, folder, "cuda", sizes)
            traffic = bytes_per_token(folder, sizes.prompt + sizes.answer // 2, "NF4" in engine)
            print(row(model, engine, figures, traffic / bandwidth), flush=True)


if __name__ == "__main__":
    main()
