"""Times Foveal beside transformers, and vLLM if it is installed, on one GPU.

The checkpoints are random and of full size (22 GB), so nothing is downloaded. Every engine is
timed the same way, in a process of its own: a call for one token, then a call for many.
"""

import importlib.util
import os
import statistics
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open

from benchmarks.common.checkpoints import locate
from benchmarks.common.flags import new_parser
from benchmarks.common.measuring import heading, in_new_process, row, timed
from benchmarks.common.workloads import PHOTO
from foveal import FovealError

MODELS = ("llava-1.5-7b", "qwen2.5-vl-3b")
QUESTION = {"type": "text", "text": "What is this?"}
NF4_BYTES = 0.5 + 4 / 64  # A weight's code, and its share of a scale.


class Sizes(NamedTuple):
    prompt: int = 512
    answer: int = 128
    batch: int = 64
    photo: tuple[int, int] = (1024, 768)
    rounds: int = 5
    trial_bytes: int = 2 << 30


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

        from foveal.verify.processors import load_processor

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


def measure(name: str, folder: Path, device: str, sizes: Sizes) -> tuple[float, ...]:
    """Medians: seconds for a first token, a later one and a photo, then a batch's token rate."""
    engine, generator = ENGINES[name](folder, device), np.random.default_rng(0)

    def complete(count: int, length: int, tokens: int) -> float:
        prompts = generator.integers(20, 250, (count, length)).tolist()
        seconds, made = timed(engine.complete, prompts, tokens)
        if made != count * tokens:
            raise FovealError(f"{name} made {made} tokens, and not {count * tokens}")
        return seconds

    rounds, photo = [], Image.open(PHOTO).resize(sizes.photo)
    for number in range(1 + sizes.rounds):  # The first warms up. No input comes twice.
        first, whole = (complete(1, sizes.prompt, tokens) for tokens in (1, 1 + sizes.answer))
        rate = sizes.batch * sizes.answer / complete(sizes.batch, sizes.prompt // 2, sizes.answer)
        look, _ = timed(engine.look, photo.rotate(number))
        rounds.append((first, (whole - first) / sizes.answer, look, rate))
    return tuple(map(statistics.median, zip(*rounds[1:], strict=True)))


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


def read_bandwidth(device: str, size: int) -> float:
    """The best of several trials, each of which sums a large tensor 20 times."""
    values = torch.ones(size // 4, device=device)
    trials = (timed(lambda: torch.stack([values.sum() for _ in range(20)]).cpu()) for _ in range(5))
    return 20 * size / min(seconds for seconds, _ in trials)


def report(folders: list[Path], engines: list[str], device: str, sizes: Sizes) -> None:
    bandwidth = in_new_process(read_bandwidth, device, sizes.trial_bytes)
    print(f"It reads {bandwidth / 1e9:.0f} GB/s.\n")
    times = "First token (ms)", "Per token (ms)", "Photo's first token (ms)"
    print(heading("Model", "Engine", *times, "Batch (tokens/s)", "A token, of the bandwidth"))
    for folder, engine in product(folders, engines):
        *seconds, rate = in_new_process(measure, engine, folder, device, sizes)
        traffic = bytes_per_token(folder, sizes.prompt + sizes.answer // 2, "NF4" in engine)
        share = traffic / bandwidth / seconds[1]
        times = (f"{each * 1e3:.2f}" for each in seconds)
        print(row(folder.name, engine, *times, f"{rate:.0f}", f"{share:.0%}"))


parser = new_parser(__doc__, "--checkpoints")
parser.add_argument("--model", action="append", choices=MODELS, help="default: both")
parser.add_argument("--engine", action="append", choices=ENGINES, help="default: all at hand")


def main(checkpoints: Path, model: list[str] | None, engine: list[str] | None) -> None:
    if not torch.cuda.is_available():
        raise FovealError("PyTorch finds no GPU")
    print(in_new_process(torch.cuda.get_device_name))
    at_hand = [name for name in ENGINES if name != "vLLM" or importlib.util.find_spec("vllm")]
    folders = [locate(name, checkpoints) for name in model or MODELS]
    report(folders, engine or at_hand, "cuda", Sizes())
