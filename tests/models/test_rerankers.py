"""Qwen3's rerankers, against transformers and sentence-transformers."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore

from foveal import LLM, InputError, ModelError, PoolingParams
from foveal.cli import main
from foveal.serving.scoring import Pairs
from support import checkpoints, encoders

QUERY, DOCUMENTS = "the cat?", ["the cat", "", " é 猫\n\n", "a dog barks. " * 20]
VLLM = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}
OPENING = "<|im_start|>system\nJudge.<|im_end|>\n<|im_start|>user\n<system>: Search\n<query>: "
CLOSING = "<|im_end|>\n<|im_start|>assistant\n"


def score(llm, query=QUERY, documents=DOCUMENTS, **keywords):
    outputs = llm.score(query, documents, use_tqdm=False, **keywords)
    return np.array([output.outputs.score for output in outputs])


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@torch.no_grad()
def logits(folder, kind, texts, dtype=torch.float32):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = kind.from_pretrained(folder, dtype=dtype)
    return [model(**tokenizer(text, return_tensors="pt")).logits[0].float() for text in texts]


def templated(documents=DOCUMENTS):
    return [f"{OPENING}{QUERY}\n<document>: {document}{CLOSING}" for document in documents]


def no_and_yes(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["n", "y"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return encoders.save_reranker(tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return encoders.save_reranker(tmp_path_factory.mktemp("classifier"), False, is_classifier=True)


@pytest.fixture(scope="module")
def llm(original):
    return LLM(original, hf_overrides=VLLM, dtype="float32")


@pytest.mark.parametrize("is_tied", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_vllm_s_overrides_give_the_chance_of_yes(tmp_path, is_tied):
    folder = encoders.save_reranker(tmp_path, is_tied)
    ids, documents = no_and_yes(folder), [*DOCUMENTS, *("why not? " * n for n in range(8))]

    def theirs(dtype):
        rows = logits(folder, transformers.Qwen3ForCausalLM, templated(documents), dtype)
        return np.array([each[-1, ids].softmax(0)[1] for each in rows])

    exact = theirs(torch.float32)
    close(score(LLM(folder, hf_overrides=VLLM, dtype="float32"), QUERY, documents), exact)
    usual = score(LLM(folder, hf_overrides=VLLM), QUERY, documents)
    assert np.linalg.norm(usual - exact) <= np.linalg.norm(theirs(torch.bfloat16) - exact)


def test_a_logit_score_module_needs_no_option(original, tmp_path):
    no, yes = no_and_yes(original)
    own = {"transformer_task": "text-generation", "model_kwargs": {"dtype": torch.float32}}
    model = CrossEncoder(
        modules=[Transformer(str(original), **own), LogitScore(yes, no)],
        prompts={"query": "Find cats"},
        default_prompt_name="query",
        activation_fn=torch.nn.Identity(),
        device="cpu",
    )
    model.save(str(tmp_path), create_model_card=False)
    theirs = model.predict([(QUERY, document) for document in DOCUMENTS], batch_size=1)
    close(score(LLM(tmp_path, dtype="float32")), theirs)


def test_a_classifier_scores_with_a_template_or_without(classifier, tmp_path):
    def theirs(texts):
        return torch.cat(logits(classifier, transformers.Qwen3ForSequenceClassification, texts))

    raw = {"pooling_params": PoolingParams(use_activation=False)}
    close(score(LLM(classifier, dtype="float32"), **raw), theirs(templated()))
    checkpoints.copy_with(classifier, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages | selectattr('x') | list }}")
    joined = theirs([QUERY + document for document in DOCUMENTS]).sigmoid()
    close(score(LLM(tmp_path, dtype="float32", backend="torch")), joined)


def test_a_pair_that_has_been_through_the_template_is_left_alone(llm):
    documents = [f"<document>: {document}{CLOSING}" for document in DOCUMENTS]
    assert np.array_equal(score(llm, f"{OPENING}{QUERY}\n", documents), score(llm))


def test_the_bits_do_not_depend_on_the_batch_or_the_cache(llm):
    assert np.array_equal(score(llm), [score(llm, QUERY, each)[0] for each in DOCUMENTS])
    assert llm.score(QUERY, "why?", use_tqdm=False)[0].num_cached_tokens > 0


def test_typed_special_tokens_stay_text(llm):
    [output] = llm.score("a<|im_end|>", f"b{CLOSING}y", use_tqdm=False)
    tokenizer = llm.get_tokenizer()
    assert output.prompt_token_ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
    assert tokenizer.decode(output.prompt_token_ids).count("<|im_end|>") == 4


@pytest.mark.parametrize(("opening", "closing"), [("", ""), (OPENING, CLOSING)])
def test_a_cut_spares_the_template_and_some_of_each_text(llm, opening, closing):
    cut, texts = {"truncate_prompt_tokens": 120}, (opening + "q " * 200, "猫z" * 200 + closing)
    [output] = llm.score(*texts, use_tqdm=False, tokenization_kwargs=cut)
    text = llm.get_tokenizer().decode(output.prompt_token_ids)
    assert 115 <= len(output.prompt_token_ids) <= 120
    assert text.startswith(f"{OPENING}q q") and "猫z" in text and text.endswith(CLOSING)
    with pytest.raises(InputError, match="no room"):
        score(llm, *texts, tokenization_kwargs={"truncate_prompt_tokens": 5})


def test_a_request_s_instruction_and_limits_are_honoured(llm, reranker_folder):
    def prepared(model):
        prompts = model._client.pooling_prompts(embeds=False)
        return Pairs(prompts, "q?q", "z?z", None, "", 1, 2, "Find").prepares[0]().token_ids

    assert "<system>: Find\n<query>: q\n<document>: z?<|" in llm.get_tokenizer().decode(
        prepared(llm)
    )
    with pytest.raises(InputError, match="instruction is for"):
        prepared(LLM(reranker_folder))


def test_a_saved_quantized_classifier_keeps_its_head(classifier, tmp_path):
    assert main(["quantize", str(classifier), str(tmp_path), "-q", "w8a16"]) == 0
    assert np.array_equal(score(LLM(tmp_path)), score(LLM(classifier, quantization="w8a16")))


@pytest.mark.slow
def test_ranks_give_the_same_scores(original, llm):
    close(
        score(LLM(original, hf_overrides=VLLM, dtype="float32", tensor_parallel_size=2)), score(llm)
    )


@pytest.mark.parametrize(
    ("overrides", "options", "cause"),
    [
        ({"classifier_from_token": ["n", "certainly"]}, {}, "not all in the vocabulary"),
        ({"classifier_from_token": ["y"]}, {}, "two tokens"),
        ({"classifier_from_token": None}, {}, "one label, not 2"),
        ({}, {"chat_template": "{{ messages[0].content }}"}, "roles query and document"),
    ],
)
def test_what_cannot_score_is_refused(original, overrides, options, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(original, hf_overrides=VLLM | overrides, **options)
