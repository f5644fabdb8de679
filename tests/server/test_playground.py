"""The playground in headless Chromium, served by a real `foveal serve`."""

import base64
import http.client
import json
import re
import shutil
import socket

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from support import media_files
from support.documents import locked_pdf, pdf_of, save_reader
from support.helpers import picture, saved
from support.playground import (
    CHAT,
    DONE,
    ask,
    button,
    choose,
    chunk,
    copied,
    downloaded,
    draft,
    drop,
    event,
    file,
    image_part,
    limit_tokens,
    paste,
    phone_photo,
    pick,
    png,
    reload,
    say,
    script,
    speak,
    thumbnails,
)
from support.servers import running_server
from support.sound import encoded, recording
from support.voices import voice
from support.whisper import save_whisper

KEY = "open-sesame"
PATIENCE = 30  # Seconds. It only ends a test that has failed.
BROWSERS = ["chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome"]
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
]
MICROPHONE = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
PHONE = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}
CREDENTIALS = {"username": "anyone", "password": KEY}
MARKDOWN = """## Prices

| Item | Price |
|---|--:|
| Tea | 2.50 |
| A much longer name | 112.00 |

Run **this**:

```python
if a < b:
    print("*" * 3)
```

So $x^2$ is [known](https://example.com/)."""
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def microphone(tmp_path_factory):
    """The browser's microphone plays whatever a test writes to this file, over and over."""
    return tmp_path_factory.mktemp("microphone") / "sound.wav"


@pytest.fixture(scope="module")
def browser(microphone):
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if not path:
        pytest.skip("needs Chromium or Chrome on the PATH")
    flags = [*OFFLINE_FLAGS, *MICROPHONE, f"--use-file-for-fake-audio-capture={microphone}"]
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="module")
def tab(browser, vision_folder):
    """One tab serves every test. It answers the browser's password prompt with the key."""
    with (
        running_server(vision_folder, "--api-key", KEY) as server,
        browser.new_context(base_url=server.url, http_credentials=CREDENTIALS) as context,
    ):
        yield context.new_page(), server


@pytest.fixture(scope="module")
def shelf(browser, vision_folder, text_folder, embedder_folder, tmp_path_factory):
    """Likewise, on a server that has a model of each kind."""
    folder = tmp_path_factory.mktemp("shelf")
    save_reader(vision_folder, folder / "reader")
    (folder / "whisper").mkdir()
    folders = {"vision": vision_folder, "text": text_folder, "embedder": embedder_folder}
    folders |= {"reader": folder / "reader", "whisper": save_whisper(folder / "whisper")}
    for name, source in folders.items():
        (folder / f"{name}-model").symlink_to(source)
    with (
        running_server([folder / f"{name}-model" for name in folders]) as server,
        browser.new_context(base_url=server.url) as context,
    ):
        yield context.new_page(), server


@pytest.fixture
def page(tab):
    yield from fresh(*tab)


@pytest.fixture
def several(shelf):
    yield from fresh(*shelf)


def fresh(page, server):
    """A fresh page, which must stay within its origin and log no error."""
    urls, logged = [], []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "console": lambda line: logged.append(f"{line.location['url']} {line.text}"),
        "pageerror": lambda error: logged.append(error.message),
    }
    for name, listener in listeners.items():
        page.on(name, listener)
    page.goto("/health")
    page.evaluate(
        "sessionStorage.clear(), localStorage.clear(), indexedDB.deleteDatabase('foveal')"
    )
    page.goto("/")
    expect(page.locator("#model")).not_to_be_empty()
    yield page
    for name, listener in listeners.items():
        page.remove_listener(name, listener)
    page.unroute_all()
    assert not [url for url in urls if not url.removeprefix("blob:").startswith(f"{server.url}/")]
    # The browser itself logs each refusal that a test provokes.
    provoked = "(completions|transcriptions|ocr|preview|render|favicon.ico) Failed to load resource"
    assert not [line for line in logged if not re.search(provoked, line)]


@pytest.fixture
def stream(page):
    """Sends a message, and returns the socket on which the test writes the reply, bit by bit."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        routes, connections = [], []
        page.route(CHAT, lambda route: routes.append(route))

        def stream(text):
            say(page, text)
            while not routes:
                expect(button(page, "Stop")).to_be_visible()
            routes.pop().continue_(url=f"http://127.0.0.1:{listener.getsockname()[1]}/")
            connection, _ = listener.accept()
            connections.append(connection)
            connection.settimeout(PATIENCE)
            with connection.makefile("rb") as request:
                request.readline()
                request.read(int(http.client.parse_headers(request)["Content-Length"]))
            connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            return connection

        yield stream
        for connection in connections:
            connection.close()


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
    shown = copied(page, button(page, "Copy"))

    request = ask(page, "And now?")
    expect(page.locator(".written")).to_have_text(["6", "6"])
    system, first, answer, second = request["messages"]
    assert (request["temperature"], request["max_tokens"]) == (0, 6)
    assert system == {"role": "system", "content": "Be brief."}
    assert first["content"] == [image_part(photo, "low"), {"type": "text", "text": "What is this?"}]
    assert (answer["role"], answer["content"].strip()) == ("assistant", shown)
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
    expect(page.locator(".figures li:visible")).to_have_text(figures)


def test_the_view_follows_an_answer_until_the_reader_scrolls_back(page, stream):
    reply = stream("Count")
    reply.sendall(chunk(content="line\n" * 99))
    expect(page.locator(".answer br")).to_have_count(98)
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
    expect(page.get_by_role("alert")).to_contain_text("notes.txt: ")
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


def test_a_new_chat_hangs_up_and_the_old_one_stays_until_it_is_deleted(page, stream):
    drop(page, png("photo.png"))
    (reply := stream("Count")).sendall(chunk(content="One"))
    expect(page.locator(".answer")).to_have_text("One")
    button(page, "New chat").click()
    assert reply.recv(1) == b""
    expect(page.locator("#welcome")).to_be_visible()
    expect(draft(page)).to_have_value("")
    script(page)
    assert ask(page, "Hello")["messages"] == [{"role": "user", "content": "Hello"}]

    button(page, "Chats").click()
    expect(page.locator("#chats span")).to_have_text(["Hello", "Count"])
    page.locator("#chats").get_by_text("Count").click()
    expect(page.locator(".question, .answer, .ending")).to_have_text(["Count", "One", "Stopped."])
    expect(page.locator("article img")).to_be_visible()
    button(page, "Chats").click()
    for answer, titles in (("dismiss", ["Hello", "Count"]), ("accept", ["Hello"])):
        page.once("dialog", lambda dialog, answer=answer: getattr(dialog, answer)())
        button(page, "Delete Count").click()
        expect(page.locator("#chats span")).to_have_text(titles)
    expect(page.locator("article")).to_have_count(0)
    stored_files = """new Promise(resolve => indexedDB.open("foveal").onsuccess = ({target}) => {
        const count = target.result.transaction("files").objectStore("files").count();
        count.onsuccess = () => resolve(count.result);
    })"""
    assert page.evaluate(stored_files) == 0


def test_a_failed_turn_gives_back_its_text_and_images(page):
    photo = png("photo.png")
    drop(page, photo)
    for status, body, shown in [
        (400, json.dumps({"error": {"message": MARKUP}}), MARKUP),
        (502, "Bad gateway", "status 502"),
        (401, json.dumps({"error": "Unauthorized"}), "give the key as the password"),
        (200, event({"error": {"message": "It broke."}}), "It broke."),
        (200, chunk(0, role="assistant"), "closed before the answer was complete"),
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
    expect(button(page, "Add files")).to_be_hidden()
    drop(page, png("photo.png"))
    expect(page.get_by_role("alert")).to_have_text("photo.png: this model takes no images.")
    expect(page.locator("img")).to_have_count(0)


def test_the_server_decides_what_a_file_is_and_draws_it(page):
    red = Image.new("RGB", (64, 48), "red")
    pick(
        page,
        file("IMG_0001.HEIC", media_files.encoded(red, "HEIC")),
        file("no extension", saved(red, "JPEG")),
        file("scan.tif", saved(red, "TIFF")),
        file("scan.pdf", saved(red, "PDF", save_all=True, append_images=[red])),
        file("clear.png", saved(Image.new("RGBA", (64, 48)))),
    )
    colours = [tuple(round(c / 255) for c in i.getpixel((9, 9))) for i in thumbnails(page, 5)]
    assert colours == [(1, 0, 0)] * 4 + [(1, 1, 1)]
    button(page, "Settings").press("Enter")
    page.get_by_label("Max tokens").fill("1")
    page.get_by_label("Low").check()
    [message] = ask(page, "")["messages"]
    kinds = ["image_url", "image_url", "file", "file", "image_url"]
    assert [part["type"] for part in message["content"]] == kinds
    expect(page.locator(".written")).to_have_text("1")


def test_a_video_is_taken_only_by_a_model_for_videos(page, browser, family):
    clip = file("clip", media_files.encoded_video([picture(64, 64, seed) for seed in range(4)]))
    pick(page, clip)
    expect(page.get_by_role("alert")).to_contain_text("clip: this model takes no videos")
    with running_server(family("qwen3-vl").folder) as server, browser.new_context() as context:
        (page := context.new_page()).goto(server.url)
        pick(page, clip)
        assert thumbnails(page, 1)[0].size == (64, 64)
        button(page, "Settings").press("Enter")
        page.get_by_label("Max tokens").fill("1")
        assert ask(page, "")["messages"][0]["content"][0]["type"] == "video_url"
        expect(page.locator(".written")).to_have_text("1")
        pick(page, file("talk", recording("mov", [picture(64, 64)] * 4)), png("still.png"))
        ask(page, "")
        cut = "Cut off: the answer reached max tokens or the end of the context."
        notes = [cut, f"{cut} The model does not hear the soundtrack of talk."]
        expect(page.locator(".ending")).to_have_text(notes)


def test_the_message_has_the_focus_however_late_the_first_frame_comes(page):
    """Chromium applies `autofocus` at a frame, and logs a line if the script has been first."""
    expect(draft(page)).to_be_focused()
    expect(page.locator("[autofocus]")).to_have_count(0)


def test_reload_and_back_keep_the_chat_the_draft_and_the_settings(page, stream):
    button(page, "Settings").press("Enter")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Low").check()
    pick(page, first := png("first.png"))
    stream("Count").sendall(chunk(content="One"))
    expect(page.locator(".answer")).to_have_text("One")
    pick(page, second := png("second.png", 1))
    thumbnails(page, 1)
    draft(page).fill("And")
    reload(page)
    page.goto("/health")
    page.go_back()
    expect(page.locator(".question, .answer, .ending")).to_have_text(["Count", "One", "Stopped."])
    expect(draft(page)).to_have_value("And")
    script(page)
    assert [message["content"] for message in ask(page, "So")["messages"]] == [
        "Be brief.",
        [image_part(first, "low"), {"type": "text", "text": "Count"}],
        "One",
        [image_part(second, "low"), {"type": "text", "text": "So"}],
    ]


def test_what_is_sent_while_the_page_starts_joins_its_chat(page):
    script(page)
    ask(page, "Start")
    held = []
    page.route("**/v1/models", lambda route: held.append(route), times=1)
    with page.expect_request("**/v1/models"):
        reload(page)
    drop(page, photo := png("photo.png"))
    say(page, "")
    with page.expect_request(CHAT) as sent:
        held[0].continue_()
    said = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert said == ["Start", "Yes.", [image_part(photo)]]


def test_leaving_warns_if_the_browser_has_no_room_for_the_chat(page):
    page.evaluate("void (IDBObjectStore.prototype.put = () => { throw new Error('It is full.') })")
    pick(page, png("large.png"))
    expect(page.get_by_role("alert")).to_have_text("The browser cannot keep this chat: It is full.")
    with page.expect_event("dialog") as asked:
        page.evaluate("setTimeout(() => location.reload())")
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()
    button(page, "Remove large.png").click()


def test_a_lost_connection_keeps_what_came(page, stream):
    (reply := stream("Count")).sendall(chunk(content="One"))
    reply.close()
    expect(page.get_by_role("alert")).to_contain_text("closed before the answer was complete")
    expect(page.locator(".answer, .ending")).to_have_text(["One", "The answer broke off here."])


def test_a_suggestion_adds_to_the_draft(page):
    draft(page).fill("In French.")
    button(page, "Describe this image.").click()
    expect(draft(page)).to_have_value("In French.\nDescribe this image.")


def test_an_error_names_its_file_and_goes_with_it(page):
    pages = saved(picture(), "PDF", save_all=True, append_images=[picture()])
    drop(page, file("two.pdf", pages))
    script(page)
    ask(page, "Look")
    page.unroute_all()
    # The server takes this one's preview, and then gets it damaged.
    whole = base64.b64encode((photo := png("$& bad.png"))["buffer"]).decode()
    page.route(
        CHAT, lambda r: r.continue_(post_data=r.request.post_data.replace(whole, whole[:200]))
    )
    drop(page, photo)
    ask(page, "And this")
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"^\$& bad.png: "))
    button(page, "Remove $& bad.png").click()
    expect(page.get_by_role("alert")).to_be_empty()


def test_a_full_context_names_what_the_page_offers(page):
    ask(page, "word " * 9000)
    expect(page.get_by_role("alert")).to_contain_text(
        "tokens: shorten the message, or start a new chat."
    )


def test_a_wrong_key_gets_guidance(browser, tab):
    credentials = {"username": "anyone", "password": "wrong"}
    with browser.new_context(http_credentials=credentials) as context:
        (page := context.new_page()).goto(tab[1].url)
        expect(page.locator("body")).to_contain_text("give the key as the password")


def test_the_page_follows_the_server_to_another_model(page):
    model = {"id": "another", "max_model_len": 64, "input_modalities": ["text"]}
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [model]}))
    script(page)
    assert ask(page, "Hello")["model"] == "another"
    expect(page.locator("#model")).to_have_text("another")


def test_a_double_click_sends_and_escape_stops_from_anywhere(page):
    page.route(CHAT, lambda route: None)
    draft(page).fill("Count")
    with page.expect_request(CHAT):
        button(page, "Send").dblclick()
    page.locator(".question").click()
    expect(button(page, "Stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(draft(page)).to_have_value("Count")


def test_temperature_ends_at_2(page):
    button(page, "Settings").press("Enter")
    page.get_by_label("Temperature").fill("2.5")
    say(page, "a")
    expect(page.get_by_label("Temperature")).to_be_focused()
    expect(page.locator("article")).to_have_count(0)


def test_a_finger_can_remove_a_file(page):
    page.set_viewport_size({"width": 390, "height": 800})
    drop(page, png("a.png"))
    box = button(page, "Remove a.png").bounding_box()
    page.set_viewport_size({"width": 1280, "height": 720})
    assert (box["width"], box["height"]) == (44, 44)


def test_markdown_is_rendered_while_it_streams_and_can_be_copied(page, stream):
    start, rest = MARKDOWN.split("print")
    (reply := stream("Prices?")).sendall(chunk(content=start))
    cheap, dear = page.get_by_role("cell", name="2.50"), page.get_by_role("cell", name="112.00")
    expect(cheap).to_have_css("text-align", re.compile("right"))
    assert cheap.bounding_box()["x"] == dear.bounding_box()["x"]
    expect(page.locator(".answer code")).to_have_css("font-family", re.compile("monospace$"))
    cheap.select_text()

    reply.sendall(chunk(2, content=f"print{rest}") + DONE)
    expect(page.locator(".answer :is(h2, strong, msup)")).to_have_text(["Prices", "this", "x2"])
    assert page.evaluate("getSelection().toString()") == "2.50"
    expect(page.get_by_role("link", name="known")).to_have_attribute("target", "_blank")
    assert copied(page, button(page, "Copy code")) == 'if a < b:\n    print("*" * 3)'
    assert copied(page, button(page, "Copy")) == MARKDOWN
    assert downloaded(page, button(page, "Save")) == ("answer.md", f"{MARKDOWN}\n")


def test_nothing_in_an_answer_runs_or_loads(page, tab):
    """The fixture also fails on any line in the console, such as a breach of the policy."""
    here, requested = f"{tab[1].url}/leak", []
    page.route("**/leak", lambda route: requested.append(route))
    typed = [
        f"<script>document.title = 'ran'</script> <iframe src={here}></iframe> {MARKUP[:28]}",
        "[run](javascript:document.title='ran') ![own](leak)",
    ]
    others = [f"![far]({here})", f"<table><td style='background: url({here})'></table>"]
    others += [r"$\href{javascript:alert(1)}{x} \text{<img src=leak>}$"]
    script(page, chunk(content="\n\n".join(typed + others)) + DONE)
    ask(page, "Go")
    expect(page.locator(".answer a")).to_have_text(["far"])
    expect(page.locator(".answer > p")).to_contain_text(typed)
    loaders = ".answer :is(script, iframe, img, [style], [onerror], [href]:not(a))"
    expect(page.locator(loaders)).to_have_count(0)
    assert (page.title(), requested) == ("Foveal playground", [])
    policy = page.request.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'self';") and "unsafe" not in policy


def test_an_answer_is_whole_if_it_cannot_be_rendered(page, stream):
    (reply := stream("Count")).sendall(chunk(content="**One**"))
    expect(page.locator(".answer strong")).to_have_text("One")
    page.route("**/render", lambda route: route.abort())
    reply.sendall(chunk(2, content=" **two**") + DONE)
    expect(page.get_by_role("status")).to_have_text("One **two**")


def test_the_last_question_can_be_tried_again_or_edited(page):
    script(page)
    first = ask(page, "Is it?")
    script(page, "", 503)
    button(page, "Try again").click()
    expect(page.get_by_role("alert")).to_contain_text("status 503")
    expect(page.locator(".answer")).to_have_text("Yes.")
    script(page, chunk(content="No.") + DONE)
    with page.expect_request(CHAT) as again:
        button(page, "Try again").click()
    assert again.value.post_data_json == first
    expect(page.locator(".answer")).to_have_text("No.")
    button(page, "Edit the question").click()
    expect(draft(page)).to_have_value("Is it?")
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.slow
def test_a_reload_keeps_a_chat_with_full_size_photos(page):
    first, second = phone_photo(0), phone_photo(1)
    limit_tokens(page, 2)
    pick(page, first)
    ask(page, "What is this?")
    answer = copied(page, button(page, "Copy"))
    pick(page, second)
    assert thumbnails(page, 1)[0].size == (1024, 768)
    reload(page)
    expect(page.locator("article img, #attachments img")).to_have_count(2)
    one, said, two = ask(page, "And this?")["messages"]
    assert [one["content"][0], two["content"][0]] == [image_part(p, "low") for p in (first, second)]
    assert said["content"].strip() == answer
    expect(page.locator(".written")).to_have_text(["2", "2"])


@pytest.mark.slow
def test_stop_works_while_a_preview_hangs(page):
    page.route("**/preview", lambda route: None)
    with page.expect_request("**/preview"):
        pick(page, phone_photo())
    say(page, "Look")
    button(page, "Stop").click()
    expect(draft(page)).to_have_value("Look")
    expect(page.locator("article")).to_have_count(0)
    with page.expect_event("requestfailed"):
        button(page, "Remove IMG_0000.jpg").click()
    script(page)
    assert ask(page, "Hello")["messages"] == [{"role": "user", "content": "Hello"}]


@pytest.mark.slow
def test_two_tabs_on_one_chat_lose_nothing_of_each_other_s(page):
    script(page)
    ask(page, "Start")
    reload(page)
    with page.expect_popup() as opened:
        page.evaluate("void open('/')")  # It is a duplicate, with a copy of the tab's storage.
    with opened.value as other:
        script(other)
        expect(other.locator(".question")).to_have_text("Start")
        for each, text in ((page, "Left"), (other, "Right")):
            ask(each, text)
            reload(each)
        for each, text in ((page, "Left"), (other, "Right")):
            reload(each)
            expect(each.locator(".question")).to_have_text(["Start", text])


@pytest.mark.slow
def test_a_phone_adds_a_line_sends_a_photo_and_copies(browser, tab):
    with browser.new_context(http_credentials=CREDENTIALS, **PHONE) as context:
        # A phone comes over plain HTTP, where a browser withholds these.
        context.add_init_script(
            "delete Navigator.prototype.clipboard; delete Crypto.prototype.randomUUID"
        )
        (page := context.new_page()).goto(tab[1].url)
        script(page, chunk(content=(answer := f"{MARKDOWN}\n\n```\n{'wide ' * 40}\n```")) + DONE)
        pick(page, phone_photo())
        draft(page).press_sequentially("One\nTwo")
        with page.expect_request(CHAT) as sent:
            button(page, "Send").tap()
        assert sent.value.post_data_json["messages"][0]["content"][1]["text"] == "One\nTwo"
        assert copied(page, button(page, "Copy")) == answer
        for part in page.locator("header > :visible, article > :not(.unseen):visible, .code").all():
            box = part.bounding_box()
            assert 0 <= box["x"] <= box["x"] + box["width"] <= 390


@pytest.mark.slow
def test_a_chat_with_a_photo_goes_on_with_a_text_model(several):
    page = several
    names = [re.compile(f"/{name}-model$") for name in ("vision", "text", "reader", "whisper")]
    expect(page.locator("#model option")).to_have_text(names)
    limit_tokens(page, 2)
    pick(page, photo := phone_photo())
    ask(page, "Look")
    choose(page, "text")
    request = ask(page, "Go on")
    assert request["messages"][0] == {"role": "user", "content": "[IMG_0000.jpg]\nLook"}
    expect(page.locator(".author")).to_have_text(["vision-model", "text-model"])
    expect(page.locator(".written")).to_have_text(["2", "2"])
    expect(page.locator(".ending").last).to_contain_text("This model did not get IMG_0000.jpg.")

    # A new file is never left out. It waits for a model that takes it.
    reload(page)
    drop(page, second := png("second.png"))
    remedy = re.compile("^second.png: this model takes no images. Choose .*vision-model.$")
    expect(page.get_by_role("alert")).to_have_text(remedy)
    say(page, "And this")
    expect(draft(page)).to_have_value("And this")
    expect(page.get_by_role("alert")).to_have_text(remedy)
    choose(page, "vision")
    first, *_, last = ask(page, "And this")["messages"]
    assert first["content"][0] == image_part(photo, "low")
    assert last["content"][0] == image_part(second, "low")


@pytest.mark.slow
def test_every_page_of_each_document_is_converted_and_can_be_copied_or_saved(several, shelf):
    page = several
    choose(page, "reader")
    pick(page, file("three.pdf", pdf_of(3)), phone_photo())
    card = page.locator("#attachments figure").first
    expect(card.locator("span")).to_have_text(["three.pdf", "3 pages"])
    expect(card.locator("img")).to_have_css("border-top-style", "solid")
    say(page, "")
    expect(page.locator(".pages")).to_have_text(["3 of 3", "1 of 1"])
    expect(button(page, "Send")).to_be_visible()
    reload(page)
    expect(page.locator(".sheet > h3")).to_have_text(["Page 1", "Page 2", "Page 3", "Page 1"])
    cells = page.locator("article").first.locator(":is(th, td)")
    expect(cells).to_have_text(["Region", "Units", "North", "120"] * 3)
    expect(page.locator(".sheet").last).to_contain_text("North")
    expect(page.locator("main")).not_to_contain_text("<loc_")

    (third := page.locator(".sheet").nth(2)).scroll_into_view_if_needed()
    expect(third.get_by_alt_text("Page 3")).to_have_attribute("src", re.compile("^data:image/"))
    original, rendered = (side.bounding_box() for side in third.locator(".pair > *").all())
    assert original["y"] == rendered["y"] and original["x"] < rendered["x"]

    document = {"type": "document_url", "document_url": media_files.data_url(pdf_of(3))}
    body = {"model": page.get_by_label("Model").input_value(), "document": document}
    pages = shelf[1].request("/v1/ocr", body | {"include_image_base64": True})[2]["pages"]
    markdown = copied(page, button(page, "Copy").first)
    name, text = downloaded(page, button(page, "Save").first)
    assert (name, len(pages)) == ("three.md", 3)
    for each in pages:
        assert all(part in markdown for part in (each["markdown"], *each["problems"]))
        assert f"]({each['images'][0]['image_base64']})" in text


@pytest.mark.slow
def test_a_follow_up_to_a_document_goes_to_a_chat_model(several):
    page = several
    choose(page, "reader")
    drop(page, file("one.pdf", pdf_of(1)))
    say(page, "")
    markdown = copied(page, button(page, "Copy"))
    say(page, "How many units?")
    expect(page.get_by_role("alert")).to_contain_text("choose another model to ask about the text")
    expect(draft(page)).to_have_value("How many units?")
    choose(page, "text")
    script(page)
    said = [message["content"] for message in ask(page, "How many units?")["messages"]]
    assert said == ["Write out one.pdf.", markdown, "How many units?"] and "North" in markdown


@pytest.mark.slow
def test_a_locked_document_asks_for_its_password(several):
    page = several
    choose(page, "reader")
    drop(page, file("locked.pdf", locked_pdf()))
    for password, is_second in (("rose", False), ("tulip", True)):
        expect(page.locator("dialog .wrong")).to_be_visible(visible=is_second)
        page.get_by_label("The password of locked.pdf").fill(password)
        page.keyboard.press("Enter")
    expect(page.locator("#attachments .about")).to_have_text("1 page, locked")
    say(page, "")
    expect(page.locator(".ending")).to_have_text("No text was found.")
    reload(page)  # The password is not stored.
    button(page, "Try again").click()
    button(page, "Cancel").click()
    expect(page.get_by_role("alert")).to_contain_text("needs a password")


@pytest.mark.slow
def test_a_recording_is_transcribed_from_a_file_or_the_microphone(several, microphone):
    page = several
    microphone.write_bytes(encoded(voice("train")))

    def transcript(action):
        with page.expect_response("**/v1/audio/transcriptions") as reply:
            action()
        return json.loads(reply.value.text().split("data: ")[-2])["text"].strip()

    choose(page, "whisper")
    pick(page, file("note.webm", encoded(voice("garden"), "webm", 16_000)))
    expect(page.locator("#attachments audio")).to_be_visible()
    text = transcript(lambda: say(page, "Ada"))
    assert text and downloaded(page, button(page, "Save")) == ("note.txt", f"{text}\n")

    pick(page, file("quiet.wav", recording("wav")))
    say(page, "")
    expect(page.locator(".ending").last).to_have_text("No speech was found.")

    speak(page)
    expect(page.locator("#attachments .name")).to_have_text("recording.webm")
    assert transcript(lambda: say(page, ""))
    expect(page.locator("article:not([aria-busy])")).to_have_count(3)

    choose(page, "text")  # It does not hear, so this is dictation.
    text = transcript(lambda: speak(page))
    expect(draft(page)).not_to_be_empty()
    assert draft(page).input_value().split() == text.split()


@pytest.mark.slow
def test_a_chat_model_that_hears_gets_the_recording_itself(browser, family, microphone):
    microphone.write_bytes(encoded(voice("train")))
    with running_server(family("gemma4-audio").folder) as server, browser.new_context() as context:
        (page := context.new_page()).goto(server.url)
        limit_tokens(page, 1)
        speak(page)
        expect(page.locator("#attachments audio")).to_be_visible()
        sound, _ = ask(page, "What is said?")["messages"][0]["content"]
        assert sound["audio_url"]["url"].startswith("data:audio/webm")
        expect(page.locator(".written")).to_have_text("1")


def test_the_api_s_page_needs_no_other_host(page):
    page.goto("/docs")
    page.locator('[data-path="/v1/embeddings"]').click()
    expect(page.locator(".opblock-body")).to_contain_text("encoding_format")
    expect(page.locator(".errors-wrapper")).to_have_count(0)
