"""What a user does in the playground, and scripted answers for it."""

import base64
import functools
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from .helpers import picture, saved

CHAT = "**/v1/chat/completions"
DONE = b"data: [DONE]\n\n"


def event(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def chunk(tokens=1, finish_reason=None, **delta):
    choice = {"delta": delta, "finish_reason": finish_reason}
    return event({"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": tokens}})


def script(page, body=None, status=200):
    body = body or chunk(content="Yes.") + DONE
    page.route(CHAT, lambda route: route.fulfill(status=status, body=body))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def draft(page):
    return page.get_by_role("textbox", name="Message")


def say(page, text):
    draft(page).fill(text)
    draft(page).press("Enter")


def ask(page, text):
    """Runs a turn to its end, and returns the request."""
    with page.expect_request(CHAT) as sent:
        say(page, text)
    expect(page.locator("#send")).to_be_visible()
    return sent.value.post_data_json


def png(name, seed=0):
    return {"name": name, "mimeType": "image/png", "buffer": saved(picture(seed=seed))}


def image_part(file, detail="auto"):
    url = f"data:{file['mimeType']};base64,{base64.b64encode(file['buffer']).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def pick(page, *files):
    with page.expect_file_chooser() as chooser:
        button(page, "Add files").press("Enter")
    chooser.value.set_files(files)


def transfer(page, files, event):
    page.evaluate(
        f"""files => {{
            const data = new DataTransfer();
            for (const {{name, mimeType, buffer}} of files)
                data.items.add(new File([new Uint8Array(buffer)], name, {{type: mimeType}}));
            document.activeElement.dispatchEvent({event});
        }}""",
        [file | {"buffer": list(file["buffer"])} for file in files],
    )


def drop(page, *files):
    transfer(page, files, "new DragEvent('drop', {dataTransfer: data, bubbles: true})")


def paste(page, *files):
    transfer(page, files, "new ClipboardEvent('paste', {clipboardData: data, bubbles: true})")


def file(name, data):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": data}


def thumbnails(page, count):
    images = page.locator("#attachments img[src]")
    expect(images).to_have_count(count)
    urls = (image.get_attribute("src") for image in images.all())
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


@functools.cache
def phone_photo(seed=0):
    """Twelve megapixels in over 4 MB, as a phone's camera saves them."""
    scene = Image.open(Path(__file__).parents[2] / "examples/cat.jpg").resize((4032, 3024))
    grain = np.random.default_rng(seed).integers(0, 24, (3024, 4032, 1), np.uint8)
    pixels = np.minimum(np.asarray(scene), 231) + grain
    data = saved(Image.fromarray(pixels), "JPEG", quality=92)
    assert len(data) > 4 << 20
    return {"name": f"IMG_{seed:04}.jpg", "mimeType": "image/jpeg", "buffer": data}


def reload(page):
    """Waits until the page would let go without a warning."""
    page.evaluate(
        """async () => {
            while (!dispatchEvent(new Event("beforeunload", {cancelable: true})))
                await new Promise(resolve => setTimeout(resolve, 10));
        }"""
    )
    page.reload()


def copied(page, control):
    control.click()
    expect(page.get_by_role("status")).to_have_text("Copied.")
    page.get_by_role("status").evaluate("status => status.textContent = ''")
    draft(page).press("Control+V")
    text = draft(page).input_value()
    draft(page).clear()
    return text


def downloaded(page, control):
    with page.expect_download() as started:
        control.click()
    return started.value.suggested_filename, started.value.path().read_text()


def choose(page, kind):
    name = page.locator("#model option", has_text=f"/{kind}-model").text_content()
    page.get_by_label("Model").select_option(name)


def limit_tokens(page, count):
    """Also makes answers greedy, since a sampled one may end sooner."""
    button(page, "Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill(str(count))
    page.get_by_label("Low").check()
    page.keyboard.press("Escape")


def speak(page):
    """Records two seconds of the microphone, by the recorder's own clock."""
    page.evaluate(
        """void (spoken = new Promise(resolve => {
            const {start} = MediaRecorder.prototype;
            MediaRecorder.prototype.start = function () {
                MediaRecorder.prototype.start = start;
                this.addEventListener("start", () => setTimeout(resolve, 2000));
                this.start();
            };
        }))"""
    )
    button(page, "Record").click()
    page.evaluate("spoken")
    button(page, "Record").click()
