"""Requests in the shapes that lmms-eval 0.7 and mistral-evals send get the answers of `LLM`."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from foveal import LLM, SamplingParams
from support.helpers import chat, picture, saved, user
from support.servers import image_part, running_server

QUESTION = "What is the total?\nOne word."
NAME = "org/Model-12B"
CONTEXT = 400  # Less than the 2048 or 4096 tokens that mistral-evals asks for.
# What data sets hold. mistral-evals keeps a file's format and mode, and lmms-eval sends RGB PNGs.
FILES = [
    *(("PNG", mode) for mode in ("RGB", "RGBA", "P", "L", "LA", "1", "I;16")),
    *(("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
    *(("GIF", "P"), ("WEBP", "RGBA"), ("TIFF", "L"), ("BMP", "RGB"), ("MPO", "RGB")),
]


@pytest.fixture(scope="module")
def folder(family):
    return family("pixtral-mistral").folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--config_format", "mistral", "--tokenizer_mode", "mistral"]  # As in its README.
    flags += ["--served-model-name", NAME, "--max-model-len", CONTEXT]
    with running_server(folder, *flags) as running:
        yield running
        assert "Traceback" not in running.log
        assert "unknown field" not in running.log


@pytest.fixture(scope="module")
def expected(folder):
    llm = LLM(folder, max_model_len=CONTEXT)
    return lambda messages, **fields: chat(llm, messages, SamplingParams(temperature=0, **fields))


def stored(format_, mode, seed=0):
    """An image's part for the server, and the same image for `LLM`."""
    image = picture(seed=seed)
    data = saved((image.convert("L") if mode == "I;16" else image).convert(mode), format_)
    url = f"data:image/{format_.lower()};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}, Image.open(io.BytesIO(data))


def post(server, messages, max_tokens):
    body = {"temperature": 0.0, "max_tokens": max_tokens, "messages": messages, "model": NAME}
    status, _, reply = server.request("/v1/chat/completions", body, {"Accept": "application/json"})
    assert status == 200, reply
    message = reply["choices"][0]["message"]
    assert message["role"] == "assistant"
    return message["content"]


def test_mistral_evals_finds_the_server_healthy(server):
    assert server.request("/health")[::2] == (200, "")


def test_mistral_evals_sends_any_format_and_mode_from_eight_threads(server, expected):
    parts, images = zip(*(stored(*file, seed) for seed, file in enumerate(FILES)), strict=True)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda part: post(server, user(part, QUESTION), 10), parts))
    assert answers == [expected(user(i, QUESTION), max_tokens=10).outputs[0].text for i in images]
    assert len(set(answers)) > 1


def test_mistral_evals_interleaves_images_over_turns_with_a_limit_past_the_context(
    server, expected
):
    def conversation(first, second):
        reply = {"role": "assistant", "content": "The first."}
        return [*user("Is ", first, " like ", second, first, "?"), reply, *user("Why?")]

    sent, images = zip(stored("PNG", "RGBA", 1), stored("JPEG", "L", 2), strict=True)
    [choice] = expected(conversation(*images), max_tokens=None).outputs
    assert post(server, conversation(*sent), 4096) == choice.text


@pytest.mark.parametrize(
    "more",
    [{}, {"top_p": 1.0, "seed": 1234, "presence_penalty": 0, "frequency_penalty": 0, "n": 1}],
)
@pytest.mark.parametrize("count", [1, 10])  # A video becomes ten images.
def test_lmms_eval_gets_text_and_usage(server, expected, count, more):
    images = [picture(seed=seed) for seed in range(count)]
    reply = server.client.chat.completions.create(
        messages=user(*map(image_part, images), QUESTION),
        model=NAME,
        max_tokens=32,
        temperature=0,
        **more,
    )
    output = expected(user(*images, QUESTION), max_tokens=32)
    assert reply.choices[0].message.content == output.outputs[0].text
    assert reply.usage.prompt_tokens == len(output.prompt_token_ids)
    assert reply.usage.completion_tokens == len(output.outputs[0].token_ids)


def test_lmms_eval_may_send_a_video_as_a_file_and_turn_thinking_off(family, tmp_path):
    frames = [picture(56, 56, seed) for seed in range(16)]
    frames[0].save(tmp_path / "clip.gif", save_all=True, append_images=frames[1:], duration=100)
    video = {"type": "video_url", "video_url": {"url": f"file://{tmp_path}/clip.gif"}}
    more = {
        "media_io_kwargs": {"video": {"num_frames": 10}},
        "chat_template_kwargs": {"enable_thinking": False},
    }
    flags = ["--allowed-local-media-path", tmp_path, "--served-model-name", NAME]
    with running_server(family("qwen2.5-vl").folder, *flags) as server:
        reply = server.client.chat.completions.create(
            messages=user(video, QUESTION), model=NAME, max_tokens=4, temperature=0, extra_body=more
        )
    assert [(seen["modality"], seen["frames"]) for seen in reply.media] == [("video", 10)]
