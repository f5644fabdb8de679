"""A script for vLLM and a 4-bit checkpoint, with only its import changed. Takes another path."""

import sys

import torch

from foveal import LLM, SamplingParams

prompts = [
    "Hello, my name is",
    "The capital of France is",
    "The future of AI is",
]
llm = LLM(
    model=sys.argv[1] if len(sys.argv) > 1 else "unsloth/gemma-2-2b-it-bnb-4bit",
    dtype=torch.bfloat16,
    trust_remote_code=True,
    quantization="bitsandbytes",
    load_format="bitsandbytes",
    enforce_eager=True,
)
for output in llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95)):
    print(f"{output.prompt!r} -> {output.outputs[0].text!r}")
