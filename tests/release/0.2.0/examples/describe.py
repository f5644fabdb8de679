"""Describes the photos named on the command line, or else the bundled one."""

import sys
from pathlib import Path

from PIL import Image

from foveal import LLM, SamplingParams

paths = sys.argv[1:] or [Path(__file__).with_name("cat.jpg")]
question = {"type": "text", "text": "Describe this photo in one sentence."}
conversations = [
    [{"role": "user", "content": [{"type": "image_pil", "image_pil": Image.open(path)}, question]}]
    for path in paths
]

# A longest edge of 512 makes each photo one tile, at a thirteenth of the default's work.
llm = LLM(
    "HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs={"size": {"longest_edge": 512}}
)
outputs = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=64))
for path, output in zip(paths, outputs, strict=True):
    print(f"{path}: {output.outputs[0].text.strip()}")
