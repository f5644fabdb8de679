"""No client waits for the whole of another's list. Steps are counted, and nothing is timed."""

import threading
from functools import partial
from itertools import count

import pytest

from foveal import PoolingParams, SamplingParams
from foveal.engine.engine import Engine
from foveal.options import EngineOptions
from foveal.protocols.options import ProtocolOptions
from foveal.protocols.routes import ROUTES
from foveal.protocols.served import ServedModel
from foveal.serving.client import EngineClient, Submission
from foveal.serving.pools import TEXT_POOLS
from foveal.worker.model_spec import ModelSpec
from support.helpers import picture
from support.insides import encode_one_item_a_step, requests_of
from support.servers import image_part, wait_until

TEXTS = [f"the cat {'a ' * (number % 7)}" for number in range(200)]
LONG = {"max_tokens": 60, "ignore_eos": True, "seed": 0}


class Steps:
    """Lets the engine take only so many steps, and notes the one in which each request ends."""

    def __init__(self, monkeypatch):
        self.allowed, self.taken, self.ends = 0, 0, {}
        step = Engine.step

        def gated(engine, **keywords):
            if self.taken >= self.allowed or not engine.busy:
                return step(engine) if engine.has_chores else []
            outputs = step(engine, **keywords)
            self.taken += 1
            self.ends |= {output.request_id: self.taken for output in outputs if output.finished}
            return outputs

        monkeypatch.setattr(Engine, "step", gated)


def new_client(folder, **options):
    return EngineClient(ModelSpec.resolve(EngineOptions.from_keywords(folder, **options)))


def submissions(client, path, fields):
    route, served = ROUTES[path], ServedModel(client, ProtocolOptions())
    return route.endpoint(served, route.body.of(fields), None).submissions()


def results(stream):
    outputs = sorted(stream, key=lambda output: int(output.request_id.rpartition("-")[2]))
    return [
        output.vector.tolist() if hasattr(output, "vector") else [c.text for c in output.outputs]
        for output in outputs
    ]


def overtaking(monkeypatch, client, path, large, small):
    """The steps from the small request's arrival to its end, and to the large one's."""
    with client.stream() as alone:
        alone.add(submissions(client, path, large))
        expected = results(alone)
    client.reset_prefix_cache()
    steps = Steps(monkeypatch)
    with client.stream() as first, client.stream() as second:
        first.add(submissions(client, path, large)).result()
        steps.allowed = 3
        wait_until(lambda: steps.taken == 3)
        second.add(late := submissions(client, path, small)).result()
        wait_until(lambda: late[-1].id in requests_of(client.engines[0]))
        steps.allowed = float("inf")
        assert results(first) == expected and results(second)
    return max(steps.ends[each.id] for each in late) - 3, steps.taken - 3


@pytest.mark.parametrize("options", [{"max_num_seqs": 4}, {"max_num_batched_tokens": 3}])
@pytest.mark.parametrize(
    ("model", "path", "large", "small"),
    [
        ("embedder", "/v1/embeddings", {"input": TEXTS}, {"input": "cat"}),
        ("embedder", "/score", {"text_1": "a", "text_2": TEXTS}, {"text_1": "a", "text_2": "b"}),
        (
            "reranker",
            "/rerank",
            {"query": "a", "documents": TEXTS},
            {"query": "b", "documents": ["a", "b"]},
        ),
    ],
)
def test_a_short_request_passes_a_list(request, monkeypatch, model, path, large, small, options):
    client = new_client(request.getfixturevalue(f"{model}_folder"), **options)
    own, whole = overtaking(monkeypatch, client, path, large, small)
    assert own <= 4 and whole > 40


@pytest.mark.parametrize(
    ("large", "options"),
    [
        ({"prompt": TEXTS[:12]}, {"max_num_seqs": 4}),
        ({"prompt": "the cat", "n": 12}, {"max_num_seqs": 4}),
        ({"prompt": "the cat", "n": 4}, {"max_num_seqs": 4}),
        ({"prompt": "a", "n": 14}, {"max_model_len": "auto", "kv_cache_memory_bytes": 12 * 12288}),
    ],
    ids=["prompts", "choices", "every place", "every block"],
)
def test_a_short_completion_waits_for_no_long_answer(text_folder, monkeypatch, large, options):
    small = {"prompt": [7] * 90, "max_tokens": 1}
    client = new_client(text_folder, **options)
    own, whole = overtaking(monkeypatch, client, "/v1/completions", large | LONG, small)
    assert own <= 3 and whole > 50


def test_an_image_passes_a_list_of_images(vision_folder, monkeypatch):
    client = new_client(vision_folder, runner="pooling", max_num_seqs=4)
    *many, one = ({"content": [image_part(picture(seed=seed))]} for seed in range(41))
    large, small = ({"text_1": "a", "text_2": images} for images in (many, one))
    encode_one_item_a_step(monkeypatch)
    own, whole = overtaking(monkeypatch, client, "/score", large, small)
    assert own < whole / 3


def test_one_caller_s_requests_keep_their_order(text_folder, monkeypatch):
    client, steps = new_client(text_folder, max_num_seqs=1), Steps(monkeypatch)
    prepare, names = partial(client.prompts.from_prompt, "a"), count()
    with client.stream() as stream:
        for size in (5, 1, 3):
            params = SamplingParams(max_tokens=1)
            stream.add(
                [Submission(str(next(names)), prepare, params) for _ in range(size)]
            ).result()
        wait_until(lambda: "8" in requests_of(client.engines[0]))
        steps.allowed = float("inf")
        assert [output.request_id for output in stream] == [*"012345678"]


def test_a_text_is_tokenized_while_many_lists_are(embedder_folder):
    client, free = new_client(embedder_folder), threading.Event()
    prepare, names = partial(client.prompts.from_prompt, "a"), count()

    def held():
        assert free.wait(20)
        return prepare()

    def group(size, prepare):
        return [Submission(str(next(names)), prepare, PoolingParams()) for _ in range(size)]

    with client.stream() as stream:
        lists = [stream.add(group(100, held)) for _ in range(TEXT_POOLS["text"])]
        stream.add(group(1, prepare)).result()
        assert not any(each.done() for each in lists)
        free.set()
