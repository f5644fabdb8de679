"""Embeddings and scores, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from foveal import LLM, InputError, ModelError, PoolingParams
from foveal.cli import main
from support import checkpoints, encoders
from support.helpers import picture
from support.hub import NAME, running_hub
from support.random_checkpoint import write_json

TEXTS = ["the cat", "", "a dog barks at the cat, twice.", "why?", "the cat " * 40, "  the\ncat é "]
LONG = "the cat sat on a mat. " * 30
FLOAT32 = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}


def embed(llm, prompts, **keywords):
    return np.array(
        [out.outputs.embedding for out in llm.embed(prompts, use_tqdm=False, **keywords)]
    )


def score(llm, *texts, **keywords):
    return np.array([out.outputs.score for out in llm.score(*texts, use_tqdm=False, **keywords)])


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@pytest.fixture
def bert(embedder_folder):
    return embedder_folder


@pytest.fixture
def cross_encoder(reranker_folder):
    return reranker_folder


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    layers = [(90, True, "Tanh"), (33, False, "GELU"), (50, True, "ReLU"), (70, False, "Identity")]
    folder = encoders.save_encoder(tmp_path_factory.mktemp("dense"))
    return encoders.add_modules(folder, "mean", dense=layers)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("architecture", "method", "normalizes"),
    [
        ("BertModel", "mean", True),
        ("BertForMaskedLM", "max", False),
        ("XLMRobertaModel", "cls", True),
        ("XLMRobertaModel", "mean", False),
    ],
)
def test_an_encoder_embeds(tmp_path, architecture, method, normalizes, backend):
    folder = encoders.add_modules(encoders.save_encoder(tmp_path, architecture), method, normalizes)
    llm, texts = LLM(folder, dtype="float32", backend=backend), [*TEXTS, "a <pad> [PAD] b", LONG]
    theirs = SentenceTransformer(str(folder), **FLOAT32).encode(texts)
    close(embed(llm, texts, tokenization_kwargs={"truncate_prompt_tokens": -1}), theirs)


def test_dense_modules_follow_the_pooling(dense):
    theirs = SentenceTransformer(str(dense), **FLOAT32).encode(TEXTS)
    close(embed(LLM(dense, dtype="float32", backend="torch"), TEXTS), theirs)
    close(ours := embed(llm := LLM(dense, dtype="float32"), TEXTS), theirs)
    assert np.array_equal(embed(llm, TEXTS[2]), ours[2:3])
    assert embed(llm, "a", pooling_params=PoolingParams(dimensions=65)).shape == (1, 65)
    assert embed(LLM(dense, load_format="dummy"), "a").shape == (1, 70)


def test_the_files_of_modules_are_downloaded(dense, tmp_path, monkeypatch):
    with running_hub(dense, monkeypatch):
        downloaded = LLM(NAME, download_dir=tmp_path)
    assert np.array_equal(embed(downloaded, TEXTS), embed(LLM(dense), TEXTS))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_residual": True}, "2_Dense/config.json: use_residual"),
        ({"module_input_name": "token_embeddings"}, "token_embeddings"),
        ({"activation_function": "mine.Tanh"}, "activation mine.Tanh"),
        ({"out_features": 91}, "linear.weight"),
        ({"bias": False}, "no place for: linear.bias"),
    ],
)
def test_a_dense_module_of_another_kind_is_refused(dense, tmp_path, changes, cause):
    shutil.copytree(dense, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "2_Dense" / "config.json"
    write_json(path, json.loads(path.read_text()) | changes)
    with pytest.raises(ModelError, match=cause):
        LLM(tmp_path)


def test_the_files_of_today_s_version_are_read(bert, tmp_path):
    model = SentenceTransformer(
        str(bert), prompts={"q": "ask. "}, default_prompt_name="q", **FLOAT32
    )
    model.max_seq_length = 20
    model.save(str(tmp_path))
    ours = embed(
        LLM(tmp_path, dtype="float32"), TEXTS, tokenization_kwargs={"truncate_prompt_tokens": -1}
    )
    close(ours, SentenceTransformer(str(tmp_path), **FLOAT32).encode(TEXTS))


@pytest.mark.parametrize("name", ["Bert", "XLMRoberta"])
def test_a_cross_encoder_scores(tmp_path, name):
    folder = encoders.save_encoder(tmp_path, f"{name}ForSequenceClassification")
    llm, model = LLM(folder, dtype="float32"), CrossEncoder(str(folder), **FLOAT32)
    documents = [text for text in [*TEXTS, LONG] if text]
    for query in ("the cat?", LONG, LONG + "why not?"):
        pairs = [(query, document) for document in documents]
        close(
            score(llm, query, documents, tokenization_kwargs={"truncate_prompt_tokens": -1}),
            model.predict(pairs),
        )
    pairs = [("why?", "the cat"), ("the cat", "a dog")]
    raw = score(llm, *zip(*pairs, strict=True), pooling_params=PoolingParams(use_activation=False))
    close(raw, model.predict(pairs, activation_fn=torch.nn.Identity()))


def test_a_special_token_in_a_pair_stays_text(cross_encoder):
    [output] = LLM(cross_encoder).score("the [SEP]", "[CLS] cat [SEP]", use_tqdm=False)
    assert [id_ for id_ in output.prompt_token_ids if id_ in (2, 3)] == [2, 3, 3]


def test_an_embedding_model_scores_by_cosine(bert):
    llm = LLM(bert)
    vectors = embed(llm, TEXTS)
    close(score(llm, TEXTS[0], TEXTS), vectors @ vectors[0])
    close(score(llm, TEXTS[:2], TEXTS[2:4]), (vectors[:2] * vectors[2:4]).sum(1))


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_decoder_embeds_its_last_token(family, tmp_path, is_tied):
    folder = checkpoints.copy_with(
        family("qwen3").folder, tmp_path, config={"tie_word_embeddings": is_tied}
    )
    texts = [*TEXTS, "the cat " * 41]
    theirs = SentenceTransformer(str(encoders.as_embedder(folder)), **FLOAT32).encode(
        texts, batch_size=1
    )
    llm = LLM(folder, dtype="float32", max_num_batched_tokens=50)
    close(ours := embed(llm, texts), theirs)
    assert llm.embed(texts[4], use_tqdm=False)[0].num_cached_tokens > 0
    assert np.array_equal(embed(llm, texts), ours)


def test_a_vision_model_embeds_images_and_texts_through_its_template(family, tmp_path):
    """sentence-transformers would need torchvision, so transformers is the reference here."""
    source, reference = family("qwen3-vl")
    template = {
        "modality_config": {"message": {}},
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    }
    prompts = {"prompts": {"default": "Represent it."}, "default_prompt_name": "default"}
    checkpoints.copy_with(
        source, tmp_path, sentence_bert_config=template, config_sentence_transformers=prompts
    )
    llm = LLM(encoders.as_embedder(tmp_path, is_bare=False), dtype="float32")
    end = llm.get_tokenizer().convert_tokens_to_ids("<|endoftext|>")

    def theirs(part):
        system = {"role": "system", "content": [{"type": "text", "text": "Represent it."}]}
        ids, _, tensors = reference.prepare([system, {"role": "user", "content": [part]}])
        tensors["mm_token_type_ids"] = torch.nn.functional.pad(tensors["mm_token_type_ids"], (0, 1))
        last = (
            reference.model().model(torch.tensor([[*ids, end]]), **tensors).last_hidden_state[0, -1]
        )
        return (last / last.norm()).detach().numpy()

    text, image = theirs({"type": "text", "text": "the cat"}), {"type": "image", "image": picture()}
    close(embed(llm, "the cat"), [text])
    close(score(llm, "the cat", {"content": [image]}), [text @ theirs(image)])
    templated = llm.get_tokenizer().decode(
        llm.embed("the cat", use_tqdm=False)[0].prompt_token_ids[:-1]
    )
    close(embed(llm, templated), [text])

    # As in sentence-transformers, a text that is cut keeps the template's end, which is pooled.
    [short] = llm.embed("the cat", use_tqdm=False)
    close(
        embed(
            llm,
            "the cat" + " why" * 9,
            tokenization_kwargs={"truncate_prompt_tokens": len(short.prompt_token_ids)},
        ),
        [text],
    )


def test_any_decoder_embeds_if_it_is_asked_to(text_folder):
    with pytest.raises(InputError, match="runner='pooling'"):
        LLM(text_folder).embed("a")
    theirs = SentenceTransformer(str(text_folder), **FLOAT32)[0].auto_model
    for options in ({"runner": "pooling"}, {"convert": "embed"}):
        llm = LLM(text_folder, dtype="float32", **options)
        [output] = llm.embed("the cat", use_tqdm=False)
        last = theirs(torch.tensor([output.prompt_token_ids])).last_hidden_state[0, -1].detach()
        close(output.outputs.embedding, last / last.norm())
    with pytest.raises(InputError, match="embeds, and generates no text"):
        llm.generate("a")


def test_the_bits_do_not_depend_on_the_batch(bert, cross_encoder, isa):
    texts = [LONG[:length] for length in np.random.default_rng(0).integers(0, 150, 40)]
    for folder, run in ((bert, embed), (cross_encoder, lambda llm, t: score(llm, "the cat", t))):
        alone = np.concatenate([run(llm, [text]) for llm in [LLM(folder)] for text in texts])
        for options in ({}, {"max_num_batched_tokens": 7}, {"kv_cache_memory_bytes": 100_000}):
            assert np.array_equal(run(LLM(folder, **options), texts), alone)


@pytest.mark.parametrize("options", [{"tensor_parallel_size": 2}, {"data_parallel_size": 2}])
def test_ranks_give_the_same_scores(cross_encoder, options):
    alone = score(LLM(cross_encoder, dtype="float32"), "the cat", TEXTS)
    close(score(LLM(cross_encoder, dtype="float32", **options), "the cat", TEXTS), alone)


def test_dimensions_and_the_pooler_s_config_are_honoured(bert):
    raw = embed(LLM(bert, pooler_config={"use_activation": False}), TEXTS)[:, :8]
    expected = raw / np.linalg.norm(raw, axis=1, keepdims=True)
    close(embed(LLM(bert), TEXTS, pooling_params=PoolingParams(dimensions=8)), expected)
    close(embed(LLM(bert, pooler_config={"dimensions": 8}), TEXTS), expected)
    assert not np.allclose(np.linalg.norm(raw, axis=1), 1)


def test_an_encoder_with_no_modules_pools_as_vllm_does(bert, tmp_path):
    bare = embed(LLM(encoders.save_encoder(tmp_path)), TEXTS)
    assert np.array_equal(bare, embed(LLM(bert, pooler_config={"pooling_type": "CLS"}), TEXTS))


def test_a_saved_quantized_embedder_keeps_its_modules(dense, tmp_path):
    assert main(["quantize", str(dense), str(tmp_path), "-q", "w8a16"]) == 0
    in_flight = embed(LLM(dense, quantization="w8a16"), TEXTS)
    assert np.array_equal(embed(LLM(tmp_path), TEXTS), in_flight)


@pytest.mark.parametrize("path", ["../other", "/other"])
def test_a_module_outside_the_folder_is_not_copied(bert, tmp_path, path, capsys):
    source = shutil.copytree(bert, tmp_path / "source")
    (source / "modules.json").write_text(json.dumps([{"path": path, "type": "models.Pooling"}]))
    assert main(["quantize", str(source), str(tmp_path / "out")]) == 1
    assert "lists a module outside" in capsys.readouterr().err
    assert [*tmp_path.iterdir()] == [source]


def test_bad_input_names_its_cause(bert, cross_encoder):
    llm, scorer = LLM(bert), LLM(cross_encoder)
    assert len(llm.embed("a " * 126, use_tqdm=False)[0].prompt_token_ids) == 128
    for call, words in (
        (lambda: llm.embed(["a", "a " * 127]), "prompt 1: .* 129 tokens.*truncate_prompt_tokens"),
        (lambda: llm.embed("a b", tokenization_kwargs={"truncate_prompt_tokens": 2}), "at least 3"),
        (lambda: llm.embed("a", pooling_params=PoolingParams(dimensions=61)), "at most 60"),
        (lambda: llm.score(["a", "b"], ["a", "b", "c"]), "2 queries for 3 documents"),
        (lambda: llm.chat([{"role": "user", "content": "a"}]), "generates no text"),
        (lambda: scorer.embed("a"), "cross-encoder"),
        (lambda: scorer.score("a", LONG), "maximum context length is 128"),
        (lambda: scorer.score("a", [{"content": []}]), "must be a string"),
    ):
        with pytest.raises(InputError, match=words):
            call()


def test_what_would_change_the_vectors_is_refused(bert, text_folder, tmp_path):
    def refused(words, folder=tmp_path, **options):
        with pytest.raises((ModelError, InputError), match=words):
            LLM(folder, **options)

    refused("is an encoder", bert, runner="generate")
    refused("needs a model that embeds", text_folder, pooler_config={"dimensions": 4})
    refused("last token", text_folder, runner="pooling", pooler_config={"pooling_type": "MEAN"})
    refused("is_causal", text_folder, runner="pooling", hf_overrides={"is_causal": False})
    refused("relative_key", bert, hf_overrides={"position_embedding_type": "relative_key"})
    shutil.copytree(bert, tmp_path, dirs_exist_ok=True)
    write_json(tmp_path / "1_Pooling" / "config.json", {"pooling_mode": ["cls", "mean"]})
    refused("cls and mean")
    (tmp_path / "modules.json").write_text(
        json.dumps([{"path": "2_Dense", "type": "models.Dense"}])
    )
    refused("Dense")
    (tmp_path / "modules.json").write_text("[1]")
    refused("modules.json cannot be read")
    folder = encoders.save_encoder(
        tmp_path / "labels", "BertForSequenceClassification", num_labels=3
    )
    refused("one label, not 3", folder)


REAL_TEXTS = [
    "A cat sleeps on the windowsill.",
    "",
    "Der Käse kostet 3,50 € im Café. 東京は日本の首都です。 🙂",
    "  Tabs\tand\nnew lines, ＦＵＬＬ width, and a [SEP] or a </s>.  ",
    "The committee met to discuss the budget, and postponed the vote. " * 60,
]


@pytest.mark.real
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_embeddings(name):
    theirs = SentenceTransformer(name, **FLOAT32).encode(REAL_TEXTS)
    close(
        embed(
            LLM(name, dtype="float32"),
            REAL_TEXTS,
            tokenization_kwargs={"truncate_prompt_tokens": -1},
        ),
        theirs,
    )
    usual = embed(LLM(name), REAL_TEXTS, tokenization_kwargs={"truncate_prompt_tokens": -1})
    assert (usual * theirs).sum(1).min() >= 0.9995


@pytest.mark.real
def test_real_scores():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Where does the cat sleep?"
    documents = [text.replace("[SEP]", "") for text in REAL_TEXTS if text]
    theirs = CrossEncoder(name, **FLOAT32).predict([(query, text) for text in documents])
    close(
        score(
            LLM(name, dtype="float32"),
            query,
            documents,
            tokenization_kwargs={"truncate_prompt_tokens": -1},
        ),
        theirs,
    )
    assert (
        score(
            LLM(name), query, documents, tokenization_kwargs={"truncate_prompt_tokens": -1}
        ).argmax()
        == 0
    )
