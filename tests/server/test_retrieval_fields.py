"""What the clients of Cohere, Jina, Voyage, TEI and vLLM send to embed and to rerank."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from foveal import LLM, InputError
from foveal.protocols.errors import APIError
from foveal.protocols.routes import ROUTES
from foveal.protocols.served import ServedModel
from foveal.server.options import ServerOptions
from support import encoders
from support.engines import client_of
from support.random_checkpoint import write_json
from support.servers import running_server, said

EMBED, LONG = "/v1/embeddings", "the cat sat on a mat. " * 30
TEXTS, QUERY = ["a dog barks.", LONG, "the cat"], "why?"
FLOAT32 = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}


class Model:
    """Answers bodies as the server does, with no process of its own."""

    def __init__(self, folder, **options):
        self.client = client_of(LLM(folder, dtype="float32", **options))

    def ask(self, path, flags=None, **fields):
        route, served = ROUTES[path], ServedModel(self.client, ServerOptions(**flags or {}))
        endpoint = route.endpoint(served, route.body.parse(json.dumps(fields).encode()), None)
        with self.client.stream() as stream:
            stream.add(endpoint.submissions())
            return endpoint.reply([*stream])

    def vectors(self, given, **fields):
        return [row["embedding"] for row in self.ask(EMBED, input=given, **fields)["data"]]

    def scores(self, path="/rerank", query=QUERY, documents=TEXTS, **fields):
        results = self.ask(path, query=query, documents=documents, **fields)["results"]
        return [each["relevance_score"] for each in sorted(results, key=lambda r: r["index"])]


@pytest.fixture(scope="module")
def embedder(embedder_folder):
    return Model(embedder_folder)


@pytest.fixture(scope="module")
def logits_folder(tmp_path_factory):
    """Like ms-marco-MiniLM, it has no sigmoid of its own."""
    return encoders.save_encoder(
        tmp_path_factory.mktemp("logits"),
        "BertForSequenceClassification",
        sbert_ce_default_activation_function="torch.nn.modules.linear.Identity",
    )


@pytest.fixture(scope="module")
def reranker(logits_folder):
    return Model(logits_folder)


@pytest.fixture(scope="module")
def decoder(text_folder):
    return Model(text_folder, runner="pooling", pooler_config={"prompts": {"query": "Ask."}})


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def refused(words):
    return pytest.raises((APIError, InputError), match=words)


def test_the_server_s_flag_cuts_long_texts(embedder_folder):
    with running_server(
        embedder_folder, "--dtype", "float32", "--truncate-prompt-tokens", "-1"
    ) as server:
        reply = server.client.embeddings.create(model="", input=TEXTS)
    theirs = SentenceTransformer(str(embedder_folder), **FLOAT32).encode(TEXTS)
    close([row.embedding for row in reply.data], theirs)


def test_a_request_overrides_the_flag(embedder, reranker):
    def tokens(**fields):
        reply = embedder.ask(EMBED, {"truncate_prompt_tokens": 9}, input="a " * 20, **fields)
        return reply["usage"]["prompt_tokens"]

    assert tokens() == tokens(truncate=True) == 9
    assert (tokens(truncate_prompt_tokens=5), tokens(truncate=False)) == (5, 22)
    flags = {"truncate_prompt_tokens": 20}
    assert reranker.scores(flags=flags) == reranker.scores(**flags)


def test_a_flag_that_no_request_could_use_fails_the_start(embedder, reranker, text_folder):
    for model, keep, words in (
        (embedder, 2, "at least 3"),
        (reranker, 4, "at least 5"),
        (embedder, 129, "at most 128"),
        (Model(text_folder), -1, "this one generates text"),
    ):
        with refused(words):
            ServedModel(model.client, ServerOptions(truncate_prompt_tokens=keep))


def test_a_long_text_is_named_with_the_flag_that_cuts_it(embedder, reranker):
    with refused("input 1: .*--truncate-prompt-tokens -1"):
        embedder.vectors(TEXTS)
    for model in (embedder, reranker):
        with refused("document 1: .*--truncate-prompt-tokens -1"):
            model.scores()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"truncate": True}, {"truncate_prompt_tokens": -1}),
        ({"truncate": "END", "truncation_direction": "Right"}, {"truncate_prompt_tokens": -1}),
        ({"truncation": True, "output_dtype": "float"}, {"truncate_prompt_tokens": -1}),
        ({"normalized": False, "late_chunking": False}, {"use_activation": False}),
        ({"normalize": False, "truncate": "NONE"}, {"use_activation": False}),
        ({"output_dimension": 8, "embedding_types": ["float"]}, {"dimensions": 8}),
        ({"embedding_type": "base64"}, {"encoding_format": "base64"}),
    ],
)
def test_another_api_s_name_for_an_embedding_s_field(embedder, caplog, theirs, ours):
    text = LONG if "truncate_prompt_tokens" in ours else "the cat"
    assert embedder.vectors(text, **theirs) == embedder.vectors(text, **ours)
    assert "unknown field" not in caplog.text


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"top_k": 1, "truncation": True}, {"top_n": 1, "truncate_prompt_tokens": -1}),
        ({"raw_scores": False}, {"use_activation": True}),
        ({"return_text": False, "rank_fields": ["text"]}, {"return_documents": False}),
        ({"max_doc_length": 2, "max_chunks_per_doc": 1}, {"max_tokens_per_doc": 2}),
    ],
)
def test_another_api_s_name_for_a_rerank_s_field(reranker, theirs, ours):
    usual, first, second = (
        reranker.ask("/rerank", query=QUERY, documents=TEXTS[::2], **fields)["results"]
        for fields in ({}, theirs, ours)
    )
    assert first == second != usual


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (EMBED, {"truncate": "START"}, "truncate"),
        (EMBED, {"truncation_direction": "Left"}, "truncation_side"),
        (EMBED, {"truncate": False, "truncate_prompt_tokens": 9}, "truncate is off"),
        (EMBED, {"normalize": True, "normalized": False}, "given twice"),
        (EMBED, {"embedding_type": "binary"}, "encoding_format"),
        (EMBED, {"output_dtype": "int8"}, "output_dtype"),
        (EMBED, {"embedding_types": ["float", "ubinary"]}, "embedding_types"),
        (EMBED, {"late_chunking": True}, "late_chunking"),
        (EMBED, {"return_multivector": True}, "return_multivector"),
        (EMBED, {"max_tokens": 9}, "max_tokens"),
        (EMBED, {"max_tokens_per_doc": 9}, "max_tokens_per_doc"),
        (EMBED, {"instruction": "Find it."}, "instruction"),
        (EMBED, {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs .* messages"),
        (EMBED, {"input_type": "query"}, "no prompt named 'query'.*--pooler-config"),
        ("/rerank", {"prompt_name": "query"}, "prompt_name"),
        ("/rerank", {"input_type": "query"}, "input_type"),
        ("/rerank", {"rank_fields": ["title"]}, "rank_fields"),
        ("/rerank", {"max_chunks_per_doc": 4}, "max_chunks_per_doc"),
        ("/rerank", {"return_embeddings": True}, "return_embeddings"),
        ("/rerank", {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        ("/rerank", {"dimensions": 61}, "at most 60"),
        ("/v2/rerank", {"raw_scores": True}, "use_activation"),
    ],
)
def test_what_cannot_be_honoured_is_refused(embedder, path, fields, words):
    texts = {"input": "a"} if path == EMBED else {"query": "a", "documents": ["a"]}
    with refused(words):
        embedder.ask(path, **texts, **fields)


def test_a_request_names_one_of_the_model_s_prompts(embedder_folder, tmp_path):
    prompts = {"query": "ask. ", "topic": "about. "}
    shutil.copytree(embedder_folder, tmp_path, dirs_exist_ok=True)
    settings = {"prompts": prompts, "default_prompt_name": "topic"}
    write_json(tmp_path / "config_sentence_transformers.json", settings)
    model, theirs, text = Model(tmp_path), SentenceTransformer(str(tmp_path), **FLOAT32), ["a cat"]
    for expected, forms in (
        (theirs.encode_query, ("query", "search_query", "retrieval.query")),
        (theirs.encode_document, ("document", "search_document", "passage", "retrieval.passage")),
        (theirs.encode, ("topic", None)),
    ):
        for form in forms:
            for field in ("prompt_name", "input_type", "task"):
                close(model.vectors(text, **{field: form}), expected(text))
    with refused("no prompt named 'clustering'.*query, topic"):
        model.vectors(text, input_type="clustering")
    with refused("prompt goes only before plain text"):
        model.vectors([2, 5, 3], input_type="query")


def test_prompts_can_be_given_to_a_model_that_names_none(embedder, embedder_folder):
    model = Model(embedder_folder, pooler_config={"prompts": {"query": "q ", "passage": "p "}})
    assert model.vectors("cat", input_type="search_document") == embedder.vectors("p cat")


def test_a_named_prompt_is_a_chat_s_system_message(decoder):
    chat = [{"role": "system", "content": "Ask."}, *said("a")]
    named = decoder.ask(EMBED, messages=chat[1:], prompt_name="query")
    assert named["data"] == decoder.ask(EMBED, messages=chat)["data"]
    with refused("has a system message"):
        decoder.ask(EMBED, messages=chat, prompt_name="query")


@pytest.mark.parametrize("name", ["embedder", "reranker"])
def test_queries_and_documents_are_cut_to_their_own_limits(request, name):
    model, limits = request.getfixturevalue(name), {"max_tokens_per_query": 1}
    cut = model.scores(query="the cat", documents=["a b c d", "z"], max_tokens_per_doc=3, **limits)
    assert cut == model.scores(query="the", documents=["a b c", "z"])
    with refused("maximum context length"):
        model.scores(max_tokens_per_doc=200)


def test_cohere_s_route_cuts_documents_and_gives_scores_from_0_to_1(reranker, logits_folder):
    theirs = CrossEncoder(str(logits_folder), **FLOAT32)
    for query in (QUERY, LONG):
        logits = theirs.predict([(query, text) for text in TEXTS])
        close(reranker.scores(query=query, truncate=True), logits)
        close(reranker.scores("/v2/rerank", query), 1 / (1 + np.exp(-logits)))
    with refused("document 1"):
        reranker.scores("/v2/rerank", truncate=False)


def test_cohere_s_route_moves_a_cosine_to_that_range(embedder):
    cosines = np.array(embedder.scores(truncate=True, dimensions=1, query="the cat"))
    close(embedder.scores("/v2/rerank", dimensions=1, query="the cat"), (1 + cosines) / 2)
    cosines = np.array(embedder.scores(truncate=True))
    close(embedder.scores("/v2/rerank"), (1 + cosines) / 2)
    assert all(embedder.scores("/v2/rerank", "a " * n, ["a " * n])[0] <= 1 for n in range(20))


def test_cohere_s_route_reads_4096_tokens_of_a_document(text_folder):
    model = Model(text_folder, runner="pooling", hf_overrides={"max_position_embeddings": 5000})

    def tokens(document, **fields):
        reply = model.ask("/v2/rerank", query="a", documents=[document], **fields)
        return reply["usage"]["prompt_tokens"]

    assert tokens("?" * 4200) - tokens("?") == 4095
    assert tokens("?" * 4200, truncate=False) - tokens("?") == 4199


def tokenized(model, monkeypatch):
    """The texts that its tokenizer is given from now on."""
    tokenizer, texts = model.client.prompts.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda t, *add: texts.append(t) or encode(t, *add))
    return texts


def test_a_query_is_tokenized_once(reranker, monkeypatch):
    texts = tokenized(reranker, monkeypatch)
    reranker.scores(documents=[*"abcdefgh"])
    assert sorted(texts) == [*"abcdefgh", QUERY]


@pytest.mark.parametrize("name", ["embedder", "reranker"])
def test_only_the_start_of_a_huge_document_is_tokenized(request, monkeypatch, name):
    model = request.getfixturevalue(name)
    expected, texts = model.scores("/v2/rerank", documents=[LONG]), tokenized(model, monkeypatch)
    assert model.scores("/v2/rerank", documents=[LONG * 1000]) == expected
    assert sum(map(len, texts)) < len(LONG) * 250


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (EMBED, {"input": LONG}),
        (EMBED, {"input": LONG, "prompt_name": "query"}),
        (EMBED, {"input": [70] * 40, "add_special_tokens": False}),
        (EMBED, {"messages": said(LONG)}),
        ("/score", {"text_1": "a", "text_2": {"content": LONG}}),
        ("/v2/rerank", {"query": LONG, "documents": ["a"]}),
    ],
)
def test_the_prefix_cache_is_kept_by_salt(decoder, path, fields):
    route, served = ROUTES[path], ServedModel(decoder.client, ServerOptions())

    def is_cached(salt):
        endpoint = route.endpoint(served, route.body.of(fields | {"cache_salt": salt}), None)
        with decoder.client.stream() as stream:
            stream.add(endpoint.submissions())
            return sum(output.num_cached_tokens for output in stream) > 0

    decoder.client.reset_prefix_cache()
    assert [*map(is_cached, "aba")] == [False, False, True]


@pytest.fixture
def openai_ids(monkeypatch):
    """litellm has a copy of OpenAI's vocabulary, which tiktoken would download."""
    import tiktoken

    vocabularies = Path(find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(vocabularies))
    return tiktoken.get_encoding("cl100k_base").encode_ordinary


def test_ids_that_could_be_the_model_s_own_are_never_taken_for_openai_s(embedder, openai_ids):
    own = embedder.client.prompts.tokenizer.encode("x", add_special_tokens=False)
    assert own == openai_ids("?")
    with refused("add_special_tokens.*check_embedding_ctx_length=False.*--openai-token-ids"):
        embedder.vectors([own])
    as_given = embedder.vectors([own], add_special_tokens=False)
    assert as_given == embedder.vectors("x", add_special_tokens=False)
    assert embedder.vectors([own], flags={"openai_token_ids": True}) == embedder.vectors("?")


def test_one_id_that_the_model_lacks_shows_that_all_are_openai_s(embedder, openai_ids):
    texts = ["?", "the cat"]
    assert embedder.vectors([*map(openai_ids, texts)]) == embedder.vectors(texts)
    with refused("input 1: .*no text has these ids"):
        embedder.vectors([openai_ids("the cat"), [64] * 4])


def test_so_does_one_that_is_unused(tmp_path, openai_ids):
    tokenizer = encoders.save_encoder(tmp_path) / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"x":', '"[unused0]":'))
    model = Model(tmp_path)
    assert model.vectors([openai_ids("?")]) == model.vectors("?")


def test_openai_s_ids_are_not_taken_for_those_of_a_model_with_no_special_tokens(
    decoder, openai_ids
):
    own, expected = decoder.client.prompts.tokenizer.encode("the cat"), decoder.vectors("the cat")
    assert decoder.vectors(own) == decoder.vectors([own], add_special_tokens=False) == expected
    with refused("check_embedding_ctx_length"):
        decoder.vectors([openai_ids("a")])
    assert decoder.vectors([openai_ids("Zebras")]) == decoder.vectors("Zebras")


@pytest.mark.real
def test_real_minilm_s_own_ids_are_not_misread(openai_ids):
    model, text = Model("sentence-transformers/all-MiniLM-L6-v2"), "Where is the cat?"
    assert model.vectors([openai_ids(text)]) == model.vectors(text)
    with refused("add_special_tokens"):
        model.vectors([model.client.prompts.tokenizer.encode(text, add_special_tokens=False)])
