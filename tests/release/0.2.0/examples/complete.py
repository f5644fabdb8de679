"""Samples two completions of each prompt, and shows how likely the model finds them."""

from foveal import LLM, SamplingParams

prompts = ["The capital of France is", "A good name for a cat is"]
params = SamplingParams(n=2, temperature=0.8, top_p=0.95, seed=1, stop=".", logprobs=0)

for output in LLM("HuggingFaceTB/SmolLM2-135M-Instruct").generate(prompts, params):
    for choice in output.outputs:
        print(f"{choice.cumulative_logprob:6.1f}  {output.prompt}{choice.text}")
