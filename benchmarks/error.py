"""How far each engine's logprobs are from those of transformers in float32, in Markdown.

An engine answers a few questions greedily, and transformers then reads that engine's own answers.
The error is the mean distance between their five largest logprobs, rank by rank.
"""

import argparse
import json
import tempfile
import urllib.request
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.common.engines import Engine, foveal_engine, foveal_variant, load_peers
from benchmarks.common.servers import started
from benchmarks.common.workloads import LM, MODEL_KEYS, PHOTO, VLM
from benchmarks.quantization_loss import QUESTIONS, TOPICS
from foveal.bench.datasets.sample import data_url
from foveal.hub import download as hub
from foveal.utils import host

TOKENS, TOP = 32, 5
PROMPTS = {LM: [f"Explain {topic} briefly." for topic in TOPICS], VLM: QUESTIONS[1::3]}


def answer(url: str, model: str, text: str) -> Iterator[dict[str, Any]]:
    """Yields each token with its logprobs."""
    image = {"type": "image_url", "image_url": {"url": data_url("image/jpeg", PHOTO.read_bytes())}}
    content = [image, {"type": "text", "text": text}] if model == VLM else text
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": TOKENS}
    body |= {"temperature": 0, "stream": True, "logprobs": True, "top_logprobs": TOP}
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), headers
    )
    with urllib.request.urlopen(request) as lines:
        for line in lines:
            for choice in json.loads(line[5:])["choices"] if line.startswith(b"data: {") else ():
                yield from (choice.get("logprobs") or {}).get("content") or ()


class Reference:
    def __init__(self, model: str) -> None:
        self._sees, self._processor = (
            model == VLM,
            transformers.AutoProcessor.from_pretrained(model),
        )
        [name] = transformers.AutoConfig.from_pretrained(model).architectures
        self._network = getattr(transformers, name).from_pretrained(model, dtype=torch.float32)
        tokenizer = getattr(self._processor, "tokenizer", self._processor)
        ids = set(range(len(tokenizer))) - set(tokenizer.all_special_ids)
        self._ids = {tokenizer.decode([id_]): id_ for id_ in ids}
        self._images = cache(self._embed_images)

    @torch.no_grad()
    def errors(self, text: str, entries: list[dict[str, Any]]) -> list[float]:
        """One for each token, up to the first that is special, or only a part of a character."""
        ids = [self._ids.get(entry["token"]) for entry in entries]
        ids = ids[: [*ids, None].index(None)]
        content = [{"type": "image"}, {"type": "text", "text": text}] if self._sees else text
        prompt = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
        media = {"images": [Image.open(PHOTO)]} if self._sees else {}
        first = self._processor(text=prompt, return_tensors="pt", **media)["input_ids"]
        tokens = torch.cat([first, torch.tensor([ids], dtype=torch.long)], 1)
        embedded = self._network.get_input_embeddings()(tokens)
        if self._sees:
            embedded[tokens == self._network.config.image_token_id] = self._images()
        logits = self._network(inputs_embeds=embedded).logits[0, first.shape[1] - 1 : -1]
        exact = logits.log_softmax(-1).topk(TOP).values.numpy()
        found = (
            sorted((e["logprob"] for e in each["top_logprobs"]), reverse=True) for each in entries
        )
        return [np.abs(row - own[:TOP]).mean() for row, own in zip(exact, found, strict=False)]

    def _embed_images(self) -> torch.Tensor:
        inputs = self._processor.image_processor([[Image.open(PHOTO)]], return_tensors="pt")
        views = self._network.get_image_features(inputs["pixel_values"]).pooler_output
        return torch.cat([view.reshape(-1, view.shape[-1]) for view in views])


def mean_error(engine: Engine, model: str, reference: Reference, log: Path) -> str:
    folder, threads = hub.locate(model), host.kernel_threads()
    with started(engine, MODEL_KEYS[model], folder, threads, log, 600) as up, up[0].running():
        answers = {text: [*answer(up[0].url, model, text)] for text in PROMPTS[model]}
    errors = [error for pair in answers.items() for error in reference.errors(*pair)]
    return f"{np.mean(errors):.3f} ({len(errors)} tokens)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="as for run.py, but each must take chats")
    parser.add_argument("--variant", action="append", default=[], help="as for run.py")
    arguments = parser.parse_args()
    engines = [foveal_engine(), *map(foveal_variant, arguments.variant)]
    engines += load_peers(arguments.peers) if arguments.peers else []
    references = {model: Reference(model) for model in PROMPTS}
    print("| | SmolLM2 | SmolVLM |\n|---|---|---|")
    with tempfile.NamedTemporaryFile() as log:
        for engine in engines:
            cells = (mean_error(engine, *pair, Path(log.name)) for pair in references.items())
            print(f"| {engine.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
