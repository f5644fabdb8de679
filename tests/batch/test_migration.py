"""Jobs of format 1 that tests/release has none of. They are written from that format's manual."""

import hashlib
import json
from pathlib import Path

import pytest
import tokenizers

from foveal import InputError, run_batch
from support.checkpoints import copy_with, move_to_files
from support.documents import PAGE, pdf_of, save_reader
from support.helpers import picture

ANSWER = {"text": "old", "finish_reason": "stop"}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def short(value):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    return hashlib.sha256(data).hexdigest()[:16]


def sampled(path, samples):
    data = Path(path).read_bytes()
    starts = range(0, len(data), max(4096, -(-len(data) // samples)))
    return short(b"%d:" % len(data) + b"".join(data[start:][:4096] for start in starts))


def store(name, model, settings, rows, **more):
    kinds = (
        "config.json",
        "tokenizer*.json",
        "vocab.json",
        "*processor_config.json",
        "chat_template.*",
    )
    files = {path for kind in (*kinds, "model.safetensors") for path in model.glob(kind)}
    settings = {"model_digest": short([sampled(path, 512) for path in sorted(files)])} | settings
    job = {"format": 1, "foveal": "0.1.0", "model": "old", "settings": settings} | more
    Path(f"{name}.job.json").write_text(json.dumps(job))
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def texts(name):
    return {r["id"]: r.get("text") for r in map(json.loads, Path(name).read_text().splitlines())}


def test_a_folder_s_job_of_the_first_release(vision_folder):
    """It took sidecars for items, wrote rows under any name, and skipped special tokens."""
    reader = save_reader(vision_folder, Path("reader"))
    Path("in/@eaDir").mkdir(parents=True)
    for name in ("a.png", "b.png", "@eaDir/a.png", "@eaDir/b.png"):
        picture().save(f"in/{name}")
    digest = short([None, [sampled("in/a.png", 2)], None])
    rows = [{"id": name, "digest": digest} | ANSWER for name in ("a.png", "@eaDir/a.png")]
    store("out.csv", reader, {"prompt": "Describe this image."}, rows)
    for added in (1, 0):
        assert len([*run_batch(reader, "in", output="out.csv")]) == added
    bare = PAGE.removeprefix("<doctag>").removesuffix("</doctag>")
    assert texts("out.csv") == {"a.png": "old", "@eaDir/a.png": "old", "b.png": bare}
    with pytest.raises(InputError, match="skip_special_tokens was True"):
        [*run_batch(reader, "in", output="out.csv", skip_special_tokens=False)]


@pytest.mark.parametrize(
    ("rules", "item", "read"),
    [
        ({}, {"shop": "Lidl", "prompt": "Why?"}, ["Why?", [], None]),
        ({}, {"shop": "Lidl", "text": "Why?"}, ["Why?", [], None]),
        ({}, {"Shop": "a", "SHOP": "b", "prompt": "Why?"}, ["Why?", [], None]),
        ({"rules": 2}, {"shop": "Lidl", "text": "Why?"}, [None, [], None, {"shop": "Lidl"}]),
        ({"rules": 2}, {"shop": "Lidl", "question": "Why?"}, ["Why?", [], None, {"shop": "Lidl"}]),
    ],
)
def test_an_answer_stays_though_its_item_is_now_read_otherwise(text_folder, rules, item, read):
    def run(*items):
        return [row["id"] for row in run_batch(text_folder, items, output="out", **settings)]

    settings = {"prompt": "At {shop}: {question}", "max_tokens": 1}
    metadata = {name: value for name, value in item.items() if value != read[0]}
    row = {"id": "item-1", "metadata": metadata, "digest": short(read)} | ANSWER
    store("out", text_folder, settings, [row], **rules)
    changed = {name: f"{value}!" for name, value in item.items()}
    with pytest.raises(InputError, match="'item-1' has changed"):
        run(changed)
    assert run(item, {"shop": "Aldi", "question": "How?"}) == ["item-2"]
    assert texts("out")["item-1"] == "old"


def test_a_table_keeps_pages_whose_item_today_s_prompt_would_refuse(vision_folder):
    Path("a.pdf").write_bytes(pdf_of(1))
    Path("in.csv").write_text("id,file,question\na,a.pdf,\n")
    digest = short([None, [[sampled("a.pdf", 2), 0]], None])
    row = {"id": "a#page=1", "page": 1, "digest": digest} | ANSWER
    store("out.csv.jsonl", vision_folder, {"prompt": "{question}"}, [row], rules=2)
    options = {"output": "out.csv", "prompt": "{question}", "per_page": True}
    assert [*run_batch(vision_folder, "in.csv", **options)] == []
    assert "a#page=1,1,old" in Path("out.csv").read_text()


def test_a_column_that_a_later_row_s_item_gains_is_a_change(text_folder):
    settings = {"prompt": "At {shop}", "max_tokens": 1}
    store("out", text_folder, settings, [{"id": "gone", "digest": ""} | ANSWER])
    assert len([*run_batch(text_folder, [{"prompt": "a"}], output="out", **settings)]) == 1
    with pytest.raises(InputError, match="'item-1' has changed"):
        [*run_batch(text_folder, [{"prompt": "a", "shop": "b"}], output="out", **settings)]


def resumes(model, stored, **options):
    row = {"id": "item-1", "digest": short(["a", [], None])} | ANSWER
    store("out", model, stored, [row], rules=2)
    return [*run_batch(model, [{"prompt": "a"}], output="out", **options)] == []


def test_a_setting_whose_name_has_changed(embedder_folder):
    stored = {"pooler_config": {"normalize": False}}
    assert resumes(embedder_folder, stored, pooler_config={"use_activation": False})
    with pytest.raises(InputError, match="pooler_config was"):
        resumes(embedder_folder, stored, pooler_config={"use_activation": True})


def test_a_model_with_tokens_to_suppress(text_folder):
    defaults = {"top_k": 3, "suppress_tokens": [5]}
    model = copy_with(text_folder, Path("model"), generation_config=defaults)
    assert resumes(model, {"generation_config": {"top_k": 3}})


def test_a_model_whose_tokenizer_is_in_the_older_files(text_folder):
    model = copy_with(
        text_folder, Path("model"), tokenizer_config={"tokenizer_class": "GPT2Tokenizer"}
    )
    tokenizers.Tokenizer.from_file("model/tokenizer.json").model.save("model")
    Path("model/tokenizer.json").unlink()
    assert resumes(model, {})


def test_a_token_file_that_has_gone_is_another_model(text_folder):
    with pytest.raises(InputError, match="another model"):
        resumes(text_folder, {"token_files_digest": short(["a file's digest"])})


def test_the_one_digest_comes_to_cover_weights_in_a_side_file(text_folder):
    model = copy_with(text_folder, Path("model"))
    move_to_files(model, {"model.norm": "side.safetensors"})
    assert resumes(model, {})
    with open("model/side.safetensors", "ab") as file:
        file.write(b" ")
    with pytest.raises(InputError, match="another model"):
        [*run_batch(model, [{"prompt": "a"}], output="out")]
