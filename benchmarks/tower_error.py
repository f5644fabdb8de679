"""What the int8 tower costs the three real vision models, beside transformers' own bf16.

A figure is the mean distance from transformers in float32 of the five largest logprobs, at each
token of Foveal's answers about a photo and two documents.
"""

import argparse
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.accuracy.documents import document
from benchmarks.common.workloads import PHOTO, VLM
from foveal import LLM, SamplingParams

MODELS = VLM, "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "ibm-granite/granite-docling-258M"
CASES = [
    (Image.open(PHOTO), "Describe this photo in detail."),
    (document(0, 0).image.convert("RGB"), "Convert this page to docling."),
    (document(0, 1).image.convert("RGB"), "What does this document say?"),
]
FIVE_VIEWS = {"size": {"longest_edge": 1024}}
TOWER = {"mm_encoder_quantization": "int8"}
FORMS: dict[str, dict[str, Any]] = {
    "Foveal": {},
    "int8 tower": TOWER,
    "int8 tower and w8a8": TOWER | {"quantization": "w8a8"},
}
TOKENS, TOP = 32, 5


def answers(model: str) -> list[tuple[list[int], list[int]]]:
    """Each case's prompt and answer."""
    llm, greedy = (
        LLM(model, mm_processor_kwargs=FIVE_VIEWS),
        SamplingParams(temperature=0, max_tokens=TOKENS),
    )
    chats = [[{"role": "user", "content": [{"image_pil": image}, text]}] for image, text in CASES]
    outputs = llm.chat(chats, greedy, use_tqdm=False)
    return [(each.prompt_token_ids, [*each.outputs[0].token_ids]) for each in outputs]


@torch.no_grad()
def theirs(model: str, dtype: str, texts: list[tuple[list[int], list[int]]]) -> np.ndarray:
    """[token, vocabulary]"""
    processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
    network = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
    rows = []
    for (image, _), (prompt, answer) in zip(CASES, texts, strict=True):
        pixels = processor([[image]], return_tensors="pt", **FIVE_VIEWS)
        ids = torch.tensor([prompt + answer[:-1]])
        logits = network(input_ids=ids, pixel_values=pixels["pixel_values"]).logits
        rows.append(logits[0, len(prompt) - 1 :].float().log_softmax(-1))
    return torch.cat(rows).numpy()


def ours(llm: LLM, texts: list[tuple[list[int], list[int]]], tops: np.ndarray) -> np.ndarray:
    """The logprobs of each position's `tops`. The prefix cache makes each request one step."""
    rows = []
    for (image, _), (prompt, answer) in zip(CASES, texts, strict=True):
        for length in range(len(answer)):
            ids = tops[len(rows)].tolist()
            request = {
                "prompt_token_ids": prompt + answer[:length],
                "multi_modal_data": {"image": image},
            }
            params = SamplingParams(max_tokens=1, logprob_token_ids=ids)
            [scores] = llm.generate(request, params, use_tqdm=False)[0].outputs[0].logprobs
            rows.append([scores[id_].logprob for id_ in ids])
    return np.array(rows)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"| | Tokens | transformers in bf16 | {' | '.join(FORMS)} |\n" + "|---" * 6 + "|")
    for model in MODELS:
        texts = answers(model)
        exact, half = (theirs(model, dtype, texts) for dtype in ("float32", "bfloat16"))
        tops = np.argsort(-exact, axis=1)[:, :TOP]
        found = [np.take_along_axis(half, tops, 1)]
        for options in FORMS.values():
            found.append(ours(LLM(model, mm_processor_kwargs=FIVE_VIEWS, **options), texts, tops))
        errors = (np.abs(each - np.take_along_axis(exact, tops, 1)).mean() for each in found)
        cells = " | ".join(f"{error:.3f}" for error in errors)
        print(f"| {model.partition('/')[2]} | {len(tops)} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
