"""Times one workload on one engine. Each runs in a process of its own, for honest memory."""

import io
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

# When the first and the last token came, and how many tokens the prompt and the answer had.
Answer = tuple[float, float, int, int]
Generate = Callable[[Any, int], Answer]


class Timings(NamedTuple):
    load: float  # Seconds, imports included.
    first_token: list[float]
    per_token: list[float]
    peak_resident: int


def time_workload(
    engine: str, model: str, name: str, threads: int, requests: int, quantization: str | None
) -> Timings:
    """Only the engine `foveal` quantizes. Its peers run the 16-bit weights."""
    start = time.monotonic()
    if engine.startswith("foveal"):
        generate = _foveal(model, threads, quantization if engine == "foveal" else None)
    else:
        generate = _peer(model, threads, engine)
    load = time.monotonic() - start

    from workloads import WORKLOADS

    workload = WORKLOADS[name]
    first_token, per_token = [], []
    for seed in range(requests):
        request = workload.make_request(seed)
        start = time.monotonic()
        first, last, *lengths = generate(request, workload.output_tokens)
        if lengths != [workload.prompt_tokens, workload.output_tokens]:
            raise RuntimeError(f"{engine} ran {lengths} tokens, which is not the {name} workload")
        first_token.append(first - start)
        per_token.append((last - first) / (workload.output_tokens - 1))
    return Timings(load, first_token, per_token, peak_resident())


def _foveal(model: str, threads: int, quantization: str | None) -> Generate:
    from foveal import LLM, SamplingParams

    llm = LLM(model, num_threads=threads, quantization=quantization)

    def generate(request: Any, tokens: int) -> Answer:
        prompt = request.prompt
        if request.jpeg:
            prompt = {"prompt": prompt, "multi_modal_data": {"image": request.jpeg}}
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        [output] = llm.generate(prompt, params, use_tqdm=False)
        times = output.metrics.first_token_ts, output.metrics.last_token_ts
        return *times, len(output.prompt_token_ids), len(output.outputs[0].token_ids)

    return generate


def _peer(model: str, threads: int, engine: str) -> Generate:
    import torch
    import transformers
    from PIL import Image

    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    processor = transformers.AutoProcessor.from_pretrained(model)
    [architecture] = transformers.AutoConfig.from_pretrained(model).architectures
    dtype = engine.removeprefix("transformers-")
    network = getattr(transformers, architecture).from_pretrained(model, dtype=dtype)

    def generate(request: Any, tokens: int) -> Answer:
        if request.jpeg:
            image = Image.open(io.BytesIO(request.jpeg))
            inputs = processor(text=request.prompt, images=[image], return_tensors="pt")
        else:
            inputs = {"input_ids": torch.tensor([request.prompt])}
        times: list[float] = []

        def clock(ids: Any, scores: Any) -> Any:
            times.append(time.monotonic())
            return scores

        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        network.generate(**inputs, **lengths, do_sample=False, logits_processor=[clock])
        return times[0], times[-1], inputs["input_ids"].shape[1], len(times)

    return generate


def peak_resident() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
