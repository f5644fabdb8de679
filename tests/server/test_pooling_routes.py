"""/v1/embeddings, /score and /rerank."""

import base64
import json

import numpy as np
import pytest

from foveal import LLM, PoolingParams, cli, run_batch
from support.helpers import picture
from support.servers import image_part, running_server, said

EMBED, TEXTS = "/v1/embeddings", ["the cat", "a dog barks.", "why?"]


@pytest.fixture(scope="module")
def embedder(embedder_folder):
    with running_server(embedder_folder) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def reranker(reranker_folder):
    with running_server(reranker_folder) as running:
        yield running
        assert "Traceback" not in running.log


def vectors(server, path=EMBED, **fields):
    status, _, found = server.request(path, fields)
    assert status == 200, found
    assert [row["index"] for row in found["data"]] == [*range(len(found["data"]))]
    return [row.get("embedding", row.get("score")) for row in found["data"]]


def own_vectors(folder, texts, **params):
    outputs = LLM(folder).embed(texts, use_tqdm=False, pooling_params=PoolingParams(**params))
    return [output.outputs.embedding for output in outputs]


def test_every_form_of_input_and_output_has_the_same_bits(embedder, embedder_folder):
    expected = own_vectors(embedder_folder, TEXTS)
    ids = [embedder.request("/tokenize", {"prompt": text})[2]["tokens"] for text in TEXTS]
    assert vectors(embedder, input=TEXTS) == vectors(embedder, input=ids) == expected
    assert (
        vectors(embedder, input=TEXTS[0])
        == vectors(embedder, "/invocations", input=ids[0])
        == expected[:1]
    )
    reply = embedder.client.embeddings.create(model="", input=TEXTS)
    assert [row.embedding for row in reply.data] == expected
    assert reply.usage.prompt_tokens == sum(map(len, ids))
    [text] = vectors(
        embedder, input=TEXTS[0], encoding_format="base64", embed_dtype="float16", endianness="big"
    )
    assert np.array_equal(np.frombuffer(base64.b64decode(text), ">f2"), np.float16(expected[0]))
    asked = {"dimensions": 8, "use_activation": False}
    assert vectors(embedder, input=TEXTS, **asked) == own_vectors(embedder_folder, TEXTS, **asked)


def test_a_request_may_have_as_many_inputs_as_openai_takes(embedder):
    found = vectors(embedder, input=TEXTS * 683)
    assert found == found[:3] * 683 and embedder.metric("e2e_request_latency_seconds_count") >= 2049


def test_a_chat_with_an_image_is_embedded(vision_folder):
    with running_server(vision_folder, "--runner", "pooling") as server:
        first, second, again = (
            vectors(server, messages=said([image_part(picture(seed=seed)), "a"]))
            for seed in (1, 2, 1)
        )
    assert first == again != second


def test_scores_and_ranks(reranker, reranker_folder):
    expected = [o.outputs.score for o in LLM(reranker_folder).score("the", TEXTS, use_tqdm=False)]
    for path, first, second in (
        ("/score", "text_1", "text_2"),
        ("/v1/score", "queries", "documents"),
        ("/invocations", "data_1", "data_2"),
    ):
        assert vectors(reranker, path, **{first: "the", second: TEXTS}) == expected
    order = np.argsort(expected)[::-1].tolist()
    ranked = [
        {"index": i, "relevance_score": expected[i], "document": {"text": TEXTS[i]}} for i in order
    ]
    for path in ("/rerank", "/v1/rerank", "/v2/rerank", "/invocations"):
        assert reranker.request(path, {"query": "the", "documents": TEXTS})[2]["results"] == ranked
    brief = {
        "query": "the",
        "documents": [{"text": text} for text in TEXTS],
        "top_n": 1,
        "return_documents": False,
    }
    assert reranker.request("/rerank", brief)[2]["results"] == [
        {"index": order[0], "relevance_score": max(expected)}
    ]


@pytest.mark.parametrize(
    ("name", "path", "body", "words"),
    [
        ("embedder", EMBED, {"input": []}, "either input or messages"),
        ("embedder", EMBED, {"input": ["a", "a " * 200]}, "input 1: This model's maximum context"),
        ("embedder", EMBED, {"input": [2, 999, 3]}, "at most"),
        ("embedder", EMBED, {"input": "a", "dimensions": 61}, "at most 60"),
        ("embedder", EMBED, {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("embedder", EMBED, {"input": "a", "truncation_side": "left"}, "truncation_side"),
        ("embedder", EMBED, {"messages": said("a")}, "template"),
        ("embedder", EMBED, {"input": ["a"] * 17000}, "the number of inputs is 17000"),
        ("embedder", "/v1/chat/completions", {"messages": said("a")}, "generates no text"),
        ("embedder", "/v1/responses", {"input": "a"}, "generates no text"),
        ("reranker", EMBED, {"input": "a"}, "cross-encoder"),
        ("reranker", "/rerank", {"query": "a", "documents": []}, "empty"),
        ("reranker", "/rerank", {"query": "a", "documents": [{"image": "a"}]}, "'image'"),
        (
            "reranker",
            "/rerank",
            {"query": "a", "documents": ["a"], "max_tokens_per_doc": -1},
            "max_tokens_per_doc",
        ),
        ("reranker", "/score", {"text_1": TEXTS[:2], "text_2": TEXTS}, "2 queries for 3"),
    ],
)
def test_a_bad_request_names_its_cause(request, name, path, body, words):
    status, _, found = request.getfixturevalue(name).request(path, body)
    assert status == 400 and words in found["error"]["message"]


def test_a_job_embeds_a_folder_of_texts_or_a_list(embedder_folder, tmp_path):
    expected = own_vectors(embedder_folder, [f"say {text}" for text in TEXTS], dimensions=8)
    (folder := tmp_path / "notes").mkdir()
    for text, encoding in zip(TEXTS, ("utf-8", "utf-8-sig", "utf-16"), strict=True):
        (folder / f"{TEXTS.index(text)}.txt").write_text(f"{text}\r\n", encoding)
    (tmp_path / "list.csv").write_text(
        "id;Text\n" + "".join(f"{i}.txt;{text}\n" for i, text in enumerate(TEXTS))
    )
    for name in ("notes", "list.csv"):
        words = [
            "batch",
            embedder_folder,
            tmp_path / name,
            "-o",
            output := tmp_path / f"{name}.jsonl",
        ]
        for _ in range(2):
            assert cli.main([*map(str, words), "--prompt", "say ", "--dimensions", "8"]) == 0
        rows = sorted(map(json.loads, output.read_text().splitlines()), key=lambda row: row["id"])
        assert [row["embedding"] for row in rows] == expected


def test_a_job_embeds_photos_with_no_prompt(vision_folder, tmp_path):
    picture().save(tmp_path / "a.png")
    [row] = run_batch(vision_folder, tmp_path, runner="pooling")
    with running_server(vision_folder, "--runner", "pooling") as server:
        assert vectors(server, messages=said([image_part(picture())])) == [row["embedding"]]


def test_run_batch_replaces_its_output_with_replies_in_order(embedder_folder, tmp_path):
    bodies = [
        (EMBED, {"input": "the cat " * 50}),
        ("/nowhere", {}),
        ("/score", {"text_1": "a", "text_2": "a"}),
    ]
    lines = [
        {"custom_id": f"r{i}", "method": "POST", "url": url, "body": body}
        for i, (url, body) in enumerate(bodies)
    ]
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (output := tmp_path / "out.jsonl").write_text("older\n")
    words = ["run-batch", "-i", str(source), "--model", str(embedder_folder), "-o"]
    assert cli.main([*words, str(source)]) == 1 and cli.main([*words, str(output)]) == 0
    rows = [*map(json.loads, output.read_text().splitlines())]
    assert [(row["custom_id"], row["response"]["status_code"]) for row in rows] == [
        ("r0", 200),
        ("r1", 400),
        ("r2", 200),
    ]
    assert rows[2]["response"]["body"]["data"][0]["score"] == pytest.approx(1)
