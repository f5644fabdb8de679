"""Encoders and rerankers as llama.cpp's converter writes them, against their originals."""

import json

import numpy as np
import pytest
import transformers
from tokenizers import processors

from foveal import LLM, ModelError
from foveal.hub.download import locate
from support import checkpoints, encoders, llama_cpp
from support.random_checkpoint import byte_level_tokenizer

pytestmark = [pytest.mark.slow, llama_cpp.needs_tree]

TEXTS = ["", "Why? É, 猫", "a [SEP] b  \n the cat's", "the cat barks. " * 7]
YES = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]}
QWEN_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {{ messages[0].content }}\n<Document>: {{ messages[1].content }}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


def save_nomic(folder):
    """The converter reads Nomic's own keys, and transformers' too. Uploads have both."""
    source = encoders.save_nomic(folder.with_suffix(".source"))
    both = json.loads((source / "config.json").read_text())
    return encoders.with_nomic_s_keys(source, folder, **both)


def save_modernbert(folder, **changes):
    """With byte-level tokens, as the uploads have."""
    names = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "cls", "sep")}
    tokenizer = byte_level_tokenizer([*names.values()])
    ends = [(token, tokenizer.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
    frames = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing(*frames, ends)
    encoders.save_modernbert(folder, vocab_size=tokenizer.get_vocab_size(), **changes)
    (folder / "vocab.txt").unlink(missing_ok=True)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(
        folder
    )
    return folder


def save_qwen3(folder):
    """Its own template is its base model's, so the converter's is the one to use."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoders.save_reranker(folder, False))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template = "{{ messages | length }}"
    tokenizer.save_pretrained(folder)
    return checkpoints.copy_with(folder, folder, config={"max_position_embeddings": 1024})


SAVERS = {
    "nomic": save_nomic,
    "modernbert": lambda folder: save_modernbert(folder, hidden_activation="silu"),
    "gemma": encoders.save_embedding_gemma,
    "modernbert-reranker": lambda folder: save_modernbert(folder, head="ForSequenceClassification"),
    "qwen3-reranker": save_qwen3,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, commands = tmp_path_factory.mktemp("pooled"), []
    for name, save in SAVERS.items():
        (root / name).mkdir()
        dense = ["--sentence-transformers-dense-modules"] * (name == "gemma")
        commands.append(
            [save(root / name), *dense, "--outtype", "f32", "--outfile", root / f"{name}.gguf"]
        )
    llama_cpp.convert(*commands)
    return root


def results(model, scores=False, **options):
    llm = LLM(model, dtype="float32", **options)
    if scores:
        outputs = llm.score("the cat?", TEXTS[:3], use_tqdm=False)
        return [o.prompt_token_ids for o in outputs], np.array([o.outputs.score for o in outputs])
    outputs = llm.embed(TEXTS, use_tqdm=False)
    vectors = np.array([o.outputs.embedding for o in outputs])
    return [o.prompt_token_ids for o in outputs], vectors / np.linalg.norm(vectors, axis=1)[:, None]


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_gives_its_original_s_results(root, name):
    options = {"hf_overrides": YES, "chat_template": QWEN_TEMPLATE} if "qwen3" in name else {}
    ids, values = results(root / name, "reranker" in name, **options)
    our_ids, ours = results(root / f"{name}.gguf", "reranker" in name)
    assert our_ids == ids
    np.testing.assert_allclose(ours, values, atol=1e-5, rtol=0)


def test_what_would_change_the_vectors_is_refused(root, tmp_path):
    def without_dense(name, data, kind):
        return None if name.startswith("dense") else (data, kind)

    with pytest.raises(ModelError, match="lacks EmbeddingGemma's Dense"):
        LLM(llama_cpp.rewrite(root / "gemma.gguf", tmp_path / "a.gguf", without_dense))
    scaled = {"nomic-bert.rope.scaling.factor": 2.0}
    with pytest.raises(ModelError, match=r"rope\.scaling\.factor"):
        LLM(llama_cpp.rewrite(root / "nomic.gguf", tmp_path / "b.gguf", metadata=scaled))


@pytest.mark.real
def test_a_real_modernbert_in_8_bits(tmp_path):
    source = locate("ibm-granite/granite-embedding-small-english-r2")
    llama_cpp.convert([source, "--outtype", "q8_0", "--outfile", tmp_path / "model.gguf"])
    (ids, vectors), (our_ids, ours) = results(source), results(tmp_path / "model.gguf")
    assert our_ids == ids
    assert (ours * vectors).sum(1).min() >= 0.999
