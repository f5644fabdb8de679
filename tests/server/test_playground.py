"""The playground in headless Chromium, served by a real `foveal serve`."""

import base64
import http.client
import json
import re
import shutil
import socket

import pytest
from playwright.sync_api import expect, sync_playwright

from support.helpers import picture, saved
from support.servers import running_server

KEY = "open-sesame"
CHAT = "**/v1/chat/completions"
BROWSERS = ["chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome"]
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
DONE = b"data: [DONE]\n\n"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if not path:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)


@pytest.fixture(scope="module")
def tab(browser, vision_folder):
    """One tab serves every test. It answers the browser's password prompt with the key."""
    with running_server(vision_folder, "--api-key", KEY) as server:
        credentials = {"username": "anyone", "password": KEY}
        with browser.new_context(base_url=server.url, http_credentials=credentials) as context:
            yield context.new_page(), server


@pytest.fixture
def page(tab):
    """A fresh page, which must stay within its origin and log no error."""
    page, server = tab
    urls, logged = [], []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "console": lambda line: logged.append(f"{line.location['url']} {line.text}"),
        "pageerror": lambda error: logged.append(error.message),
    }
    for name, listener in listeners.items():
        page.on(name, listener)
    page.goto("/")
    expect(page.locator("#model")).not_to_be_empty()
    yield page
    for name, listener in listeners.items():
        page.remove_listener(name, listener)
    page.unroute_all()
    assert not [url for url in urls if not url.startswith(f"{server.url}/")]
    # The browser itself logs each refusal that a test provokes.
    assert not [line for line in logged if "/completions Failed to load resource" not in line]


@pytest.fixture
def stream(page):
    """Sends a message, and returns the socket on which the test writes the reply, bit by bit."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        routes, connections = [], []
        page.route(CHAT, lambda route: routes.append(route))

        def stream(text):
            say(page, text)
            while not routes:
                expect(button(page, "Stop")).to_be_visible()
            routes.pop().continue_(url=f"http://127.0.0.1:{listener.getsockname()[1]}/")
            connection, _ = listener.accept()
            connections.append(connection)
            connection.settimeout(10)
            with connection.makefile("rb") as request:
                request.readline()
                request.read(int(http.client.parse_headers(request)["Content-Length"]))
            connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            return connection

        yield stream
        for connection in connections:
            connection.close()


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
    url = f"data:image/png;base64,{base64.b64encode(file['buffer']).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def pick(page, *files):
    with page.expect_file_chooser() as chooser:
        button(page, "Add images").press("Enter")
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


def test_a_real_conversation_behind_an_api_key(page, tab):
    _, server = tab
    assert server.request("/")[0] == 401
    photo = png("photo.png")
    button(page, "Settings").press("Enter")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("6")
    page.get_by_label("Low").check()
    pick(page, photo)
    ask(page, "What is this?")
    expect(page.locator(".figures")).to_contain_text(re.compile(r"\d m?s to first token"))
    expect(page.locator(".written")).to_have_text("6")
    expect(page.locator(".ending")).to_contain_text("Cut off")
    shown = page.locator(".answer").text_content()

    request = ask(page, "And now?")
    expect(page.locator(".written")).to_have_text(["6", "6"])
    system, first, answer, second = request["messages"]
    assert (request["temperature"], request["max_tokens"]) == (0, 6)
    assert system == {"role": "system", "content": "Be brief."}
    assert first["content"] == [image_part(photo, "low"), {"type": "text", "text": "What is this?"}]
    assert (answer["role"], answer["content"].lstrip()) == ("assistant", shown)
    assert second == {"role": "user", "content": "And now?"}


def test_an_answer_streams_with_figures_from_its_usage(page, stream):
    page.evaluate("now = 0; performance.now = () => now")
    reply = stream("Hello")
    page.evaluate("now = 250")
    second = chunk(13, content=" au café")
    split = second.index("é".encode()) + 1
    reply.sendall(chunk(0, role="assistant") + chunk(3, content=" Un") + second[:split])
    expect(page.locator(".answer")).to_have_text("Un")
    expect(page.locator(".rate")).to_be_hidden()

    page.evaluate("now = 750")
    reply.sendall(second[split:])
    expect(page.locator(".answer")).to_have_text("Un au café")

    page.evaluate("now = 5000")
    usage = {"prompt_tokens": 9, "completion_tokens": 13}
    reply.sendall(chunk(13, "stop") + event({"choices": [], "usage": usage}) + DONE)
    expect(page.get_by_role("status")).to_have_text("Un au café")
    figures = ["250 ms to first token", "20.0 tokens/s", "9 in", "13 out"]
    expect(page.locator(".figures li")).to_have_text(figures)


def test_the_view_follows_an_answer_until_the_reader_scrolls_back(page, stream):
    reply = stream("Count")
    reply.sendall(chunk(content="line\n" * 99))
    expect(page.locator(".figures")).to_be_in_viewport()
    page.locator("#scroller").evaluate(
        """async scroller => {
            await new Promise(requestAnimationFrame);
            scroller.scrollTop = 0;
            await new Promise(requestAnimationFrame);
        }"""
    )
    reply.sendall(chunk(2, content="more\n" * 9) + DONE)
    expect(page.get_by_role("status")).to_contain_text("more")
    expect(page.locator(".question")).to_be_in_viewport()


def test_images_are_picked_dropped_pasted_and_removed(page):
    files = [png(f"{seed}.png", seed) for seed in range(5)]
    pick(page, *files[:2])
    drop(page, *files[2:4], {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"text"})
    expect(page.get_by_role("alert")).to_have_text("Not an image: notes.txt")
    paste(page, files[4])
    button(page, "Remove 1.png").click()
    del files[1]
    script(page)
    assert ask(page, "")["messages"] == [{"role": "user", "content": [*map(image_part, files)]}]
    expect(page.locator("article img")).to_have_count(4)
    expect(page.locator("#attachments img")).to_have_count(0)


def test_stop_hangs_up_and_keeps_what_came(page, stream):
    reply = stream("Count")
    reply.sendall(chunk(content="One"))
    expect(page.locator(".answer")).to_have_text("One")
    button(page, "Stop").click()
    assert reply.recv(1) == b""
    expect(page.locator(".ending")).to_have_text("Stopped.")

    reply = stream("Go on")
    draft(page).press("Escape")
    assert reply.recv(1) == b""
    expect(draft(page)).to_have_value("Go on")  # Nothing had come, so the turn is taken back.
    script(page)
    assert [m["content"] for m in ask(page, "More")["messages"]] == ["Count", "One", "More"]


def test_starting_over_hangs_up_and_forgets(page, stream):
    reply = stream("Count")
    button(page, "Start over").click()
    assert reply.recv(1) == b""
    expect(page.locator("#welcome")).to_be_visible()
    expect(draft(page)).to_have_value("")
    script(page)
    assert ask(page, "Hello")["messages"] == [{"role": "user", "content": "Hello"}]


def test_a_failed_turn_gives_back_its_text_and_images(page):
    photo = png("photo.png")
    drop(page, photo)
    for status, body, shown in [
        (400, json.dumps({"error": {"message": MARKUP}}), MARKUP),
        (502, "Bad gateway", "status 502"),
        (200, chunk(content="A") + event({"error": {"message": "It broke."}}), "It broke."),
        (200, chunk(content="A"), "closed before the answer was complete"),
    ]:
        script(page, body, status)
        [message] = ask(page, "Look")["messages"]
        assert message["content"] == [image_part(photo), {"type": "text", "text": "Look"}]
        expect(page.get_by_role("alert")).to_contain_text(shown)
        expect(draft(page)).to_have_value("Look")
        expect(page.locator("article")).to_have_count(0)


def test_markup_stays_text_and_reasoning_folds_away(page):
    script(page, chunk(1, reasoning=f"Hm {MARKUP}") + chunk(2, content=MARKUP) + DONE)
    drop(page, png(MARKUP))
    ask(page, MARKUP)
    expect(page.locator(".question, .answer")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("img")).to_have_attribute("alt", MARKUP)
    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.get_by_text(f"Hm {MARKUP}")).to_be_visible()


def test_enter_sends_only_a_finished_message_with_valid_settings(page):
    say(page, " ")
    draft(page).fill("a")
    draft(page).press("Shift+Enter")
    draft(page).dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(draft(page)).to_have_value("a\n")
    button(page, "Settings").press("Enter")
    page.get_by_label("Max tokens").fill("0")
    page.keyboard.press("Escape")
    say(page, "a")
    expect(page.get_by_label("Max tokens")).to_be_focused()
    expect(page.locator("article")).to_have_count(0)


def test_a_text_model_has_no_image_controls(page):
    model = {"id": MARKUP, "max_model_len": 64, "input_modalities": ["text"]}
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [model]}))
    page.reload()
    expect(page.locator("#model")).to_have_text(MARKUP)
    expect(button(page, "Add images")).to_be_hidden()
    drop(page, png("photo.png"))
    expect(page.get_by_role("alert")).to_have_text("This model reads no images.")
    expect(page.locator("img")).to_have_count(0)


def test_the_api_s_page_needs_no_other_host(page):
    page.goto("/docs")
    page.locator('[data-path="/v1/embeddings"]').click()
    expect(page.locator(".opblock-body")).to_contain_text("encoding_format")
    expect(page.locator(".errors-wrapper")).to_have_count(0)
