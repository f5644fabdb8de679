"""Images are decoded beside the model's work, a bounded way ahead of it, and by priority."""

import asyncio
import io
import threading

import pytest
from PIL import Image

from foveal import LLM, AsyncLLM, InputError
from foveal.engine.engine import Engine
from foveal.errors import EngineError
from foveal.prompts.modalities import image
from foveal.prompts.multimodal import decode_queue, items
from foveal.prompts.multimodal.decode_queue import Claim, DecodeQueue
from support.engines import client_of, engine_of
from support.helpers import answer, generate, greedy, picture, saved, user, with_images
from support.insides import requests_of, waiting_claims
from support.servers import wait_until

PROMPTS = [with_images("A <image>", picture(seed=seed)) for seed in range(6)]


@pytest.fixture
def one_ahead(monkeypatch):
    monkeypatch.setattr(decode_queue, "READ_AHEAD_BYTES", 1)
    monkeypatch.setattr("foveal.utils.system.usable_cores", lambda *_: 2)


@pytest.fixture
def paused(monkeypatch):
    """No step runs until this event is set."""
    free, step = threading.Event(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda e, **k: step(e, **k) if free.wait(0.01) else [])
    return free


async def last(stream):
    return [output async for output in stream][-1]


def test_llm_answers_one_prompt_while_another_is_still_decoded(vlm, monkeypatch):
    has_token, load = threading.Event(), items.ItemLoader.load
    engine_of(vlm).observer.token = lambda _: has_token.set()
    late = PROMPTS[1]["multi_modal_data"]["image"][0]

    def waiting(loader, modality, source, *rest):
        assert source.data is not late or has_token.wait(60)
        return load(loader, modality, source, *rest)

    monkeypatch.setattr(items.ItemLoader, "load", waiting)
    assert all(output.finished for output in vlm.generate(PROMPTS[:2], greedy(), use_tqdm=False))


def test_the_read_ahead_does_not_cap_the_requests_that_run(vision_folder, vlm, one_ahead):
    expected = [answer(generate(vlm, prompt, greedy(400))) for prompt in PROMPTS]
    llm, running = LLM(vision_folder), []
    [engine] = client_of(llm).engines
    engine.observer.step = lambda _: running.append(len(engine.scheduler.running))
    assert [*map(answer, llm.generate(PROMPTS, greedy(400), use_tqdm=False))] == expected
    assert max(running) > 2


def test_images_wait_as_files_until_the_model_has_read_those_ahead(
    vision_folder, one_ahead, paused
):
    engine = AsyncLLM(vision_folder)
    client = client_of(engine)

    async def run():
        streams = [asyncio.create_task(last(engine.generate(p, greedy()))) for p in PROMPTS]
        await asyncio.to_thread(wait_until, lambda: waiting_claims(client.decode_queue) == 5)
        await asyncio.to_thread(wait_until, lambda: client.replicas.loops[0].sequences)
        assert client.prompts.media.loader.cache.queries == 1
        streams.pop().cancel()
        paused.set()
        return await asyncio.gather(*streams)

    assert len(asyncio.run(run())) == 5
    wait_until(lambda: not (client.is_working or client.decode_queue.is_full))


def test_a_bad_image_far_back_fails_the_call_before_the_model_gets_there(vision_folder, paused):
    llm = LLM(vision_folder, max_num_seqs=1)
    with pytest.raises(InputError, match="prompt 6: image 0"):
        llm.generate([*PROMPTS, with_images("<image>", b"no image")], use_tqdm=False)


def test_turns_go_by_priority_and_a_withdrawn_request_gets_none(one_ahead):
    queue, seen = DecodeQueue(), []
    claims = [Claim(queue, order) for order in ((0, 1), (0, 2), (-1, 3))]

    def decode(claim):
        try:
            with queue.turn(claim, "image"):
                seen.append(claim.order)
        except EngineError:
            seen.append("withdrawn")

    threads = [threading.Thread(target=decode, args=[claim]) for claim in claims]
    with queue.turn(Claim(queue), "image"):
        for thread in threads:
            thread.start()
        wait_until(lambda: waiting_claims(queue) == 3)
        claims[1].close()
        threads[1].join()
    wait_until(lambda: len(seen) == 3)
    assert seen == ["withdrawn", (-1, 3), (0, 1)]


def test_an_urgent_image_passes_a_backlog_that_fills_the_pool(vision_folder, monkeypatch, paused):
    engine = AsyncLLM(vision_folder)
    size = client_of(engine).prompts.from_prompt(PROMPTS[0]).media[0].item.nbytes
    monkeypatch.setattr(decode_queue, "READ_AHEAD_BYTES", 8 * size)

    async def run():
        backlog = [asyncio.create_task(last(engine.generate(PROMPTS[0]))) for _ in range(60)]
        await asyncio.to_thread(wait_until, lambda: client_of(engine).decode_queue.is_full)
        urgent = asyncio.create_task(last(engine.generate(PROMPTS[1], None, "u", priority=-1)))
        await asyncio.to_thread(wait_until, lambda: "u" in requests_of(engine_of(engine)))
        paused.set()
        await asyncio.gather(urgent, *backlog)

    asyncio.run(run())


def test_a_small_image_is_decoded_while_a_huge_one_is(vision_folder, monkeypatch, one_ahead):
    monkeypatch.setattr(image, "LARGE_PIXELS", 2000)
    engine, load = AsyncLLM(vision_folder), image.load_first_frame
    huge, begun, free = picture(90, 90), threading.Event(), threading.Event()

    def slow(source):
        assert source is not huge or begun.set() or free.wait(60)
        return load(source)

    monkeypatch.setattr(image, "load_first_frame", slow)

    async def run():
        first = asyncio.create_task(last(engine.chat(user(huge), greedy())))
        await asyncio.to_thread(begun.wait)
        await last(engine.chat(user(picture()), greedy()))
        assert not first.done()
        free.set()
        await first

    asyncio.run(run())


def test_one_unread_pil_image_can_be_in_many_prompts(vision_folder, vlm, monkeypatch):
    monkeypatch.setattr("foveal.utils.system.usable_cores", lambda: 64)
    llm, data = LLM(vision_folder, num_threads=1), saved(picture(1500, 1500))
    prompt = with_images("<image>", Image.open(io.BytesIO(data)))
    expected = answer(generate(vlm, with_images("<image>", data), greedy()))
    assert [*map(answer, llm.generate([prompt] * 8, greedy(), use_tqdm=False))] == [expected] * 8
