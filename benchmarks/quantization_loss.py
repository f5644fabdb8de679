"""What fewer bits cost the two real models against their bf16 weights, in Markdown."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foveal import LLM, SamplingParams
from foveal.options import IN_FLIGHT

PHOTO = Image.open(Path(__file__).parents[1] / "examples" / "cat.jpg")
ANSWER_TOKENS = 48
FORMS = {name: {"quantization": name} for name in IN_FLIGHT} | {"kv8": {"kv_cache_dtype": "int8"}}
TOPICS = [
    "tides",
    "bread",
    "a binary search",
    "the Roman roads",
    "sleep",
    "glaciers",
    "rainbows",
    "taxes",
]
QUESTIONS = [
    "Describe this photo in one sentence.",
    "Describe this photo in detail.",
    "What colours do you see?",
    "What is the animal doing?",
    "Is this indoors or outdoors, and why do you think so?",
    "Write a caption for this photo.",
    "Describe the eyes.",
    "What is in the background?",
]
CHATS: dict[str, list[Any]] = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": [f"Explain {topic} briefly." for topic in TOPICS],
    "HuggingFaceTB/SmolVLM-256M-Instruct": [[{"image_pil": PHOTO}, text] for text in QUESTIONS],
}


def distributions(llm: LLM, contents: list[Any], answers: list[list[int]]) -> np.ndarray:
    """[token, vocabulary]: the logprobs before each token of the answers."""
    rows = []
    params = SamplingParams(max_tokens=1, logprobs=-1, detokenize=False)
    for content, answer in zip(contents, answers, strict=True):
        [asked] = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
        media = {} if isinstance(content, str) else {"multi_modal_data": {"image": PHOTO}}
        for length in range(len(answer)):
            prompt = {"prompt_token_ids": asked.prompt_token_ids + answer[:length], **media}
            [scores] = llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].logprobs
            rows.append([scores[token].logprob for token in range(len(scores))])
    return np.array(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="+", choices=FORMS)
    forms = parser.parse_args().forms
    print("| Model | Form | Tokens | Mean KL divergence | Same likeliest token | First answer |")
    print("|---" * 6 + "|")
    greedy = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS)
    for model, contents in CHATS.items():
        chats = [[{"role": "user", "content": content}] for content in contents]
        full = LLM(model, max_logprobs=-1)
        answers = [
            output.outputs[0].token_ids for output in full.chat(chats, greedy, use_tqdm=False)
        ]
        p = distributions(full, contents, answers)
        for form in forms:
            small = LLM(model, max_logprobs=-1, **FORMS[form])
            q = distributions(small, contents, answers)
            divergence = (np.exp(p) * (p - q)).sum(axis=1).mean()
            agreement = np.mean(p.argmax(axis=1) == q.argmax(axis=1))
            text = " ".join(small.chat(chats[0], greedy, use_tqdm=False)[0].outputs[0].text.split())
            print(
                f"| {model} | {form} | {len(p)} | {divergence:.4f} | {agreement:.0%} | {text} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
