"""The store of responses: what it counts, and whose it forgets."""

import gc
import tracemalloc

import pytest

from foveal import LLM
from foveal.protocols.errors import APIError
from foveal.protocols.options import ProtocolOptions
from foveal.protocols.responses.body import ResponsesBody
from foveal.protocols.responses.endpoint import Responses
from foveal.protocols.responses.store import OVERHEAD, ResponseStore, Stored, Turn
from foveal.protocols.served import ServedModel
from support.engines import client_of


def stored(size, previous=None):
    """It takes so many thousands of bytes."""
    return Stored(b"", Turn(bytes(1000 * size - 2 * OVERHEAD), previous))


def kept(store, owner, ids):
    def has(id_):
        try:
            return bool(store.get(owner, id_))
        except APIError as error:
            assert "forgotten" in str(error)
            return False

    return "".join(filter(has, ids))


def test_a_shared_turn_counts_once_and_the_least_used_is_forgotten():
    store, shared = ResponseStore(100_000), stored(70).turn
    for id_ in "abc":
        assert store.add("", id_, stored(10, shared))
    store.get("", "a")
    assert not store.add("", "huge", stored(101))
    assert store.add("", "d", stored(10))
    assert kept(store, "", "abcd") == "acd"
    for id_ in "ac":
        store.delete("", id_)
    assert store.add("", "e", stored(90)) and kept(store, "", "de") == "de"


def test_an_owner_neither_sees_nor_crowds_out_another():
    store = ResponseStore(100_000)
    store.add("modest", "a", stored(30))
    for id_ in "bcdef":
        store.add("greedy", id_, stored(30))
    assert (kept(store, "modest", "abcdef"), kept(store, "greedy", "abcdef")) == ("a", "ef")
    with pytest.raises(APIError, match="not stored"):
        store.delete("greedy", "a")


def test_what_is_kept_is_what_is_counted(text_folder):
    """Many small items take the most as objects. This counts allocations, and times nothing."""
    served = ServedModel(
        client_of(LLM(text_folder)), ProtocolOptions(), responses=ResponseStore(200_000)
    )

    def answer():
        body = ResponsesBody.of({"input": [{"role": "user", "content": [{"text": "a"}]}] * 100})
        endpoint = Responses(served, body, None)
        endpoint.end = {"finish_reason": "stop"}
        assert endpoint.whole()["store"]

    answer()
    tracemalloc.start()
    for _ in range(60):
        answer()
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 150_000 < held < 250_000
