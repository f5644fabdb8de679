"""`run_batch` and `foveal batch`: what the rows hold."""

import asyncio
import itertools
import json
import os
import sys
import threading

import pytest
from PIL import Image

from foveal import LLM, EngineError, InputError, SamplingParams, run_batch
from foveal.batch import answers
from foveal.cli import main
from foveal.prompts.processor import PromptProcessor
from foveal.serving.client import EngineClient
from support import media_files
from support.helpers import chat, picture, saved, user
from support.servers import image_part, running_server, said

QUICK = {"max_tokens": 6, "num_threads": 1}


def by_id(rows):
    rows = list(rows)
    found = {row["id"]: row for row in rows}
    assert len(found) == len(rows)
    return found


def reply(llm, messages):
    return chat(llm, messages, SamplingParams(temperature=0, max_tokens=6)).outputs[0].text


def test_every_kind_of_file_gives_the_answer_of_its_clean_picture(vision_folder, vlm, tmp_path):
    clean, grey = picture(), picture().convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    clear = clean.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 20, 31))
    whitened = clean.copy()
    whitened.paste("white", (0, 0, 20, 31))
    deep = Image.frombytes("I;16", grey.size, bytes(b for b in grey.tobytes() for _ in "hl"))
    files = {
        "plain.png": (saved(clean), clean),
        "really a bmp.pdf": (saved(clean, "BMP"), clean),
        "no extension": (saved(clean, "WEBP", lossless=True), clean),
        # macOS takes only names in UTF-8.
        os.fsdecode(b"caf\xe9.png") if sys.platform == "linux" else "caf\xe9.png": (
            saved(clean),
            clean,
        ),
        "turned.png": (saved(clean.rotate(90, expand=True), exif=exif), clean),
        "clear.png": (saved(clear), whitened),
        "16 bits.png": (saved(deep), grey.convert("RGB")),
        "moving.gif": (saved(grey, "GIF", save_all=True, append_images=[clean]), grey),
        "dot.png": (saved(picture(1, 1)), picture(1, 1)),
    }
    broken = {"empty.png": b"", "cut.jpg": saved(clean, "JPEG")[:900], "notes.doc": b"hello"}
    for name, content in ({name: file for name, (file, _) in files.items()} | broken).items():
        (tmp_path / name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("nowhere")

    output = tmp_path / "out.jsonl"
    rows = by_id(run_batch(vision_folder, tmp_path, output=output, prompt="<image>?", **QUICK))
    assert rows == by_id(map(json.loads, output.read_text().splitlines()))
    for name, (_, image) in files.items():
        assert rows.pop(name)["text"] == reply(vlm, user(image, "<image>?")), name
    assert rows.keys() == {*broken, "pipe", "dangling"}
    for name, row in rows.items():
        assert (row["error"]["code"], "text" in row) == (400, False)
        assert row["error"]["message"].startswith(f"{name}: ")
    assert not list(run_batch(vision_folder, tmp_path, output=output, prompt="<image>?", **QUICK))


def test_a_document_is_one_item_of_all_its_pages(vision_folder, vlm, tmp_path):
    first, second = picture(seed=1), picture(seed=2)
    pdf = saved(picture(), "PDF", save_all=True, append_images=[picture(seed=3)])
    (tmp_path / "scan").write_bytes(saved(first, "TIFF", save_all=True, append_images=[second]))
    (tmp_path / "paper.pdf").write_bytes(pdf)
    (tmp_path / "cut.pdf").write_bytes(pdf[:200])
    rows = by_id(run_batch(vision_folder, tmp_path, prompt="x", **QUICK))
    assert rows["scan"]["text"] == reply(vlm, user(first, second, "x"))
    part = {"type": "file", "file": {"file_data": pdf}}
    assert rows["paper.pdf"]["text"] == reply(vlm, user(part, "x"))
    assert rows["cut.pdf"]["error"]["code"] == 400


def test_a_folder_may_mix_videos_and_heic_files(family, tmp_path, capsys):
    folder, options = family("qwen2.5-vl").folder, {"max_model_len": 512}
    clip = media_files.video([picture(seed=n) for n in range(4)])
    photo, upright = media_files.oriented("HEIC", 6)
    (tmp_path / "clip").write_bytes(clip)
    (tmp_path / "photo").write_bytes(photo)
    llm = LLM(folder, **options)
    expected = {
        "clip": reply(llm, user({"video": clip}, "x")),
        "photo": reply(llm, user(upright, "x")),
    }
    rows = run_batch(folder, tmp_path, prompt="x", **QUICK, **options)
    assert {row["id"]: row["text"] for row in rows} == expected
    items = [{"video": tmp_path / "clip"}, {"file": media_files.data_url(clip)}, clip]
    rows = run_batch(folder, items, prompt="x", **QUICK, **options)
    assert [row["text"] for row in rows] == [expected["clip"]] * 3
    assert not main(["chat", str(folder), "--file", str(tmp_path / "clip"), "--max-tokens=6", "x"])
    assert capsys.readouterr().out == expected["clip"].lstrip() + "\n"


def test_paths_urls_bytes_and_objects_are_the_same_item(
    vision_folder, vlm, tmp_path, served_folder
):
    picture().save(path := tmp_path / "a.png")
    url = image_part(picture())["image_url"]["url"]
    sources = [path, str(path) + "/.", url, f"{served_folder}/a.png", saved(picture()), picture()]
    items = [*sources, *({"image": source} for source in sources)]
    rows = by_id(run_batch(vision_folder, items, prompt="x", **QUICK))
    assert [row["text"] for row in rows.values()] == [reply(vlm, user(picture(), "x"))] * 12
    assert {str(path), "item-3", "item-12"} < rows.keys()


def test_prompts_join_or_are_refused(vision_folder, vlm):
    items = [
        {"id": "both", "prompt": "own", "image": [picture(), picture(seed=1)], "label": 7},
        {"id": "chat", "messages": said("x")},
        {"custom_id": "line", "url": "/v1/completions", "body": {"prompt": "x"}},
    ]
    rows = by_id(run_batch(vision_folder, items, prompt="job", system_prompt="Be brief.", **QUICK))
    messages = [{"role": "system", "content": "Be brief."}]
    messages += user(picture(), picture(seed=1), "job\n\nown")
    assert (rows["both"]["text"], rows["both"]["metadata"]) == (reply(vlm, messages), {"label": 7})
    for name in ("chat", "line"):
        assert "no place for the job's prompt" in rows[name]["error"]["message"]

    rows = by_id(run_batch(vision_folder, [items[1], picture(), {"prompt": "\ud800"}], **QUICK))
    assert rows["chat"]["text"] == reply(vlm, said("x"))
    assert "no prompt" in rows["item-2"]["error"]["message"]
    assert rows["item-3"]["error"]["code"] == 400


def test_openai_lines_get_the_servers_replies(vision_folder, tmp_path):
    chats, completions = "/v1/chat/completions", "/v1/completions"
    seeing = {"messages": user(image_part(picture()), "x"), "max_tokens": 4, "temperature": 0}
    requests = [
        (chats, seeing | {"model": "mine", "logprobs": True, "top_logprobs": 2}),
        (chats, seeing | {"temperature": 1, "seed": 3, "n": 2}),
        (completions, {"prompt": ["a", "b"], "seed": 1, "echo": True}),
        (chats, seeing | {"model": "another"}),
        (chats, seeing | {"temperature": -1}),
        (chats, {"messages": user({"type": "image_url", "image_url": "/a/local/path.png"})}),
        (completions, {}),
    ]
    refused = [("/v1/images/generations", {"input": "x"}), (chats, seeing | {"stream": True})]
    lines = [
        json.dumps({"custom_id": f"r{number}", "method": "POST", "url": url, "body": body})
        for number, (url, body) in enumerate(requests + refused)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join([*lines, lines[0][:50]]))
    rows = by_id(run_batch(vision_folder, tmp_path / "in.jsonl", served_model_name=["mine"]))

    def lasting(body):
        body.get("usage", {}).pop("prompt_tokens_details", None)
        return {key: value for key, value in body.items() if key not in ("id", "created")}

    with running_server(vision_folder, "--served-model-name", "mine") as server:
        replies = [server.request(url, body) for url, body in requests]
    assert [status for status, _, _ in replies] == [200, 200, 200, 404, 400, 400, 400]
    for number, (status, _, body) in enumerate(replies):
        row = rows.pop(f"r{number}")
        assert (row["custom_id"], row["response"]["status_code"]) == (f"r{number}", status)
        assert lasting(row["response"]["body"]) == lasting(body)
        assert (row["error"] is None) == (status == 200)
    starts = {"r7": "line 8: url=", "r8": "line 9: a batch cannot", "item-10": "line 10: it is not"}
    for name, start in starts.items():
        assert rows[name]["error"]["message"].startswith(start)
        assert rows[name]["response"]["status_code"] == 400


def test_a_schema_constrains_the_answers_and_a_bad_one_stops_the_job(text_folder, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"enum": ["cat", "dog"]}', "utf-8-sig")
    request = {"custom_id": "r", "url": "/v1/completions", "body": {"prompt": "x"}}
    rows = by_id(run_batch(text_folder, [{"prompt": "x"}, request], json_schema=schema))
    assert json.loads(rows["item-1"]["text"]) in ("cat", "dog")
    assert json.loads(rows["r"]["response"]["body"]["choices"][0]["text"]) in ("cat", "dog")
    with pytest.raises(InputError, match="cannot be compiled"):
        next(run_batch(text_folder, [{"prompt": "x"}], json_schema='{"type": "cat"}'))


def test_a_sampled_answer_depends_on_the_id_and_the_seed_but_not_the_order(text_folder):
    def texts(items, **options):
        rows = by_id(run_batch(text_folder, items, temperature=1, **QUICK, **options))
        return {name: row["text"] for name, row in rows.items()}

    items = [{"id": number, "prompt": "x"} for number in range(4)]
    assert texts(items) == texts(items[::-1]) != texts(items, seed=1)
    assert len(set(texts(items).values())) == 4


def test_the_iterator_reads_only_a_window_ahead_and_cleans_up(text_folder):
    numbers = itertools.count()
    endless = ({"prompt": f"number {number}"} for number in numbers)
    before = set(threading.enumerate())

    async def in_a_notebook():
        rows = run_batch(text_folder, endless, max_num_seqs=2, **QUICK)
        assert all("text" in row for row in itertools.islice(rows, 10))
        rows.close()

    asyncio.run(in_a_notebook())
    assert 10 <= next(numbers) <= 10 + 4
    names = {thread.name for thread in set(threading.enumerate()) - before}
    assert not names & {"foveal-engine", "foveal-watch"}


def test_rows_come_as_they_finish(text_folder, monkeypatch):
    prepare, is_free = PromptProcessor.from_chat, threading.Event()

    def held_back(self, messages, *rest):
        assert "slow" not in str(messages) or is_free.wait(60)
        return prepare(self, messages, *rest)

    monkeypatch.setattr(PromptProcessor, "from_chat", held_back)
    rows = run_batch(text_folder, [{"id": i, "prompt": i} for i in ("slow", "quick")], **QUICK)
    assert next(rows)["id"] == "quick"
    is_free.set()
    assert [row["id"] for row in rows] == ["slow"]


def test_an_engine_that_stops_fails_no_item(text_folder, tmp_path, monkeypatch):
    services = []
    monkeypatch.setattr(
        "foveal.batch.job.EngineClient",
        lambda options: services.append(EngineClient(options)) or services[-1],
    )
    items, output = [{"prompt": str(number)} for number in range(20)], tmp_path / "out.jsonl"
    with pytest.raises(EngineError):
        for _ in run_batch(text_folder, items, output=output, max_num_seqs=2, **QUICK):
            services[0].stop()
    assert 0 < len(output.read_text().splitlines()) < 20
    list(run_batch(text_folder, items, output=output, **QUICK))
    rows = by_id(map(json.loads, output.read_text().splitlines()))
    assert ["text" in row for row in rows.values()] == [True] * 20


def test_a_fault_of_ours_costs_one_item(text_folder, monkeypatch):
    monkeypatch.setattr(answers, "media_parts", lambda *_: 1 / 0)
    rows = by_id(run_batch(text_folder, [picture(), {"prompt": "x"}], prompt="y", **QUICK))
    assert (rows["item-1"]["error"]["code"], "text" in rows["item-2"]) == (500, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_token": 3}, "max_token is not supported"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"retry_errors": True}, "needs an output"),
        ({"json_schema": "missing.json"}, "json_schema cannot be read"),
        ({"output": os.devnull}, "regular file"),
    ],
)
def test_a_bad_option_is_refused_at_the_call(options, message):
    with pytest.raises(InputError, match=message):
        run_batch("no model", [], **options)


def test_the_command_reports_and_keeps_names_from_the_terminal(vision_folder, tmp_path, capsys):
    picture().save(tmp_path / "good.png")
    (tmp_path / "\x1b[2Jbad.png").touch()
    words = ["batch", str(vision_folder), "-o", str(tmp_path / "out.jsonl"), "--max-tokens", "1"]
    assert main([*words, str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert (out, "\x1b" in err) == ("", False)
    for text in (r"\x1b[2Jbad.png: ", "2/2", "1 answered and 1 failed, of 2", "cut off"):
        assert text in err
    assert main([*words, str(tmp_path / "*.jpg")]) == 1
    assert "has no items" in capsys.readouterr().err
    assert main([*words, str(tmp_path / "good.png"), "b.png"]) == 1
    assert "b.png is not a file" in capsys.readouterr().err
