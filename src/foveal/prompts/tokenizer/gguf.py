"""Builds a tokenizer from a GGUF file's vocabulary, to give the ids that its original gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models

from foveal.errors import ModelError
from foveal.hub.settings import Settings
from foveal.prompts.template_files import DEFAULT
from foveal.prompts.tokenizer import patterns
from foveal.prompts.tokenizer.hf_files import framing, set_steps, split_by
from foveal.weights.gguf.header import Header, Strings

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)
NAMED = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
# By `tokenizer.ggml.pre`: the transformers class whose steps it has, or else its pattern.
CLASSES = {
    **dict.fromkeys(("gpt-2", "smollm", "granite-docling"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), "Qwen2Tokenizer"),
    "qwen35": "Qwen3_5Tokenizer",
}
PATTERNS = {
    **dict.fromkeys(
        ("llama3", "llama-v3", "llama-bpe", "dbrx", "smaug-bpe", "glm4"), patterns.LLAMA3
    ),
    **dict.fromkeys(("tekken", "pixtral"), patterns.TEKKEN),
    "gpt-4o": patterns.GPT_4O,
}
REMEDY = "Name the original model as `tokenizer`"


def build_tokenizer(header: Header) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Returns the tokenizer and its named tokens."""
    own = header.section("tokenizer.ggml")
    tokens = own.get("tokens", Strings(b"")).decoded()
    types = _for_each(own, "token_type", tokens, NORMAL)
    # The converter pads the vocabulary to the size of the embeddings.
    while tokens and types[len(tokens) - 1] == UNUSED and tokens[-1].startswith("[PAD"):
        tokens.pop()
    backend = _backend(own, tokens)
    added = np.flatnonzero(np.isin(types, (UNKNOWN, CONTROL, USER_DEFINED))).tolist()
    backend.add_tokens(
        [
            AddedToken(tokens[i], special=bool(types[i] != USER_DEFINED), normalized=False)
            for i in added
        ]
    )
    ids = {f"{theirs}_token": own.get(f"{name}_token_id", -1) for name, theirs in NAMED.items()}
    named = {name: tokens[id_] for name, id_ in ids.items() if 0 <= id_ < len(tokens)}
    adds_bos = own.get("model", "") != "gpt2" or own.get("pre", "").startswith(
        ("llama", "tekken", "pixtral")
    )
    backend.post_processor = framing(backend, named, own.with_defaults({"add_bos_token": adds_bos}))
    return backend, named


def read_templates(header: Header) -> dict[str, str]:
    named = {DEFAULT: header.metadata.get("tokenizer.chat_template")}
    named |= header.section("tokenizer.chat_template").values
    return {name: text for name, text in named.items() if isinstance(text, str)}


def _backend(own: Settings, tokens: Sequence[str]) -> tokenizers.Tokenizer:
    model, pre = own.get("model", ""), own.get("pre", "")
    if model not in ("gpt2", "llama", "gemma4") or not tokens:
        raise ModelError(
            f"{own.origin}: a tokenizer of the kind {model!r} is not supported. {REMEDY}"
        )
    if model == "gpt2" and pre not in CLASSES | PATTERNS:
        raise ModelError(f"{own.origin}: the pre-tokenizer {pre!r} is not supported. {REMEDY}")
    # Of two tokens with one text, the earlier is the original.
    vocabulary = dict(zip(reversed(tokens), reversed(range(len(tokens))), strict=True))
    merges: list[Any]
    if model == "llama":
        merges = _merges_by_score(vocabulary, _for_each(own, "scores", tokens, 0).tolist())
    else:
        merges = [tuple(merge.split(" ")) for merge in own.get("merges", Strings(b"")).decoded()]
    has_pieces = model != "gpt2"
    unknown = "<unk>" if has_pieces and "<unk>" in vocabulary else None
    options: dict[str, Any] = (
        {"unk_token": unknown, "fuse_unk": True, "byte_fallback": True} if has_pieces else {}
    )
    try:
        bpe = models.BPE(vocabulary, merges, ignore_merges=pre in PATTERNS, **options)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"{own.origin}: the merges cannot be read: {error}") from error
    backend = tokenizers.Tokenizer(bpe)
    if has_pieces:
        adds_space = own.get("add_space_prefix", model == "llama")
        set_steps(backend, "LlamaTokenizer" if adds_space else "GemmaTokenizer", adds_space)
    elif pre in CLASSES:
        set_steps(backend, CLASSES[pre], adds_space=False)
    else:
        backend.pre_tokenizer, backend.decoder = (
            split_by(PATTERNS[pre], False),
            decoders.ByteLevel(),
        )
    return backend


def _merges_by_score(
    vocabulary: Mapping[str, int], scores: Sequence[float]
) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, the best-scoring one first."""
    ranked = sorted(vocabulary, key=lambda token: (-scores[vocabulary[token]], vocabulary[token]))
    return [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def _for_each(own: Settings, key: str, tokens: Sequence[str], usual: int) -> Any:
    values = np.asarray(own.values.get(key, [usual] * len(tokens)))
    if values.shape != (len(tokens),) or values.dtype.kind not in "iuf":
        raise ModelError(f"{own.origin}: {key} must have a number for each token")
    return values
