"""Runs llama.cpp's converter: SOURCE_TREE, then a JSON list of its command lines.

It is told what it would see in real checkpoints and cannot in small ones.
"""

import json
import runpy
import sys

tree, commands = sys.argv[1:]
sys.path[:1] = [tree, f"{tree}/gguf-py"]

import gguf  # noqa: E402
from conversion import base, ernie, gemma, glm, phi  # noqa: E402


def pre_tokenizer(model, tokenizer, known=base.TextModel.get_vocab_base_pre):
    """It knows a pre-tokenizer by the hash of a real vocabulary."""
    if len(tokenizer) > 10_000:
        return known(model, tokenizer)
    return "qwen2" if "Qwen" in type(tokenizer).__name__ else "gpt-2"


base.TextModel.get_vocab_base_pre = pre_tokenizer
gguf.get_tensor_name_map = lambda arch, blocks: gguf.TensorNameMap(arch, max(blocks, 8))
phi.Phi3MiniModel.set_vocab = ernie.Ernie4_5Model.set_vocab = base.TextModel._set_vocab_llama_hf
glm.Glm4Model.set_vocab = base.TextModel._set_vocab_gpt2


def gemma_vocabulary(model):
    """Real checkpoints have SentencePiece's own file."""
    model._set_vocab_llama_hf()
    model.gguf_writer.add_add_space_prefix(False)


gemma.Gemma2Model.set_vocab = gemma.Gemma3Model.set_vocab = gemma_vocabulary
for command in json.loads(commands):
    sys.argv[1:] = command
    runpy.run_path(f"{tree}/convert_hf_to_gguf.py", run_name="__main__")
