"""The one place where the tests of media and serving look inside the objects that they test."""

from foveal.engine.engine import Engine


def requests_of(engine):
    """The ids of the requests that have reached it, and have not ended."""
    return engine._requests.keys()


def cached_embeddings(engine):
    return sum(map(len, engine.executor.rank._embeddings.items.values()))


def waiting_claims(decode_queue):
    return len(decode_queue._waiting)


def backend_of(tokenizer):
    return tokenizer._backend


def without_length_limit(prompts):
    lenient = prompts.for_counting()
    lenient._max_length = 1 << 20
    return lenient


def encode_one_item_a_step(monkeypatch):
    encode = Engine._encode_images

    def one_at_a_time(engine, flops, until):
        pending = engine._pending_items
        engine._pending_items = lambda: pending()[:1]
        encode(engine, flops, lambda: True)
        del engine._pending_items

    monkeypatch.setattr(Engine, "_encode_images", one_at_a_time)
