"""Folders, globs, JSONL and CSV, as items. No model runs here."""

import csv
import io
import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal import InputError
from foveal.batch.inputs import Inputs
from foveal.utils import text_file

CSV = 'id,image,prompt\na,1.png,"Café, or not?"\nb,,"Say ""hi""\ntwice"\n'
JSONL = (
    '{"id": "a", "image": "1.png", "prompt": "Café, or not?"}\n'
    '{"id": "b", "prompt": "Say \\"hi\\"\\ntwice"}\n'
)
SAVED = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\n", 1) + "\n\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "header case": lambda text: text.replace("prompt", "Prompt").replace("id", "ID").encode(),
    "other names": lambda text: text.replace("image", "Image Path").encode(),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lists")

    def read(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(Inputs(folder / name))

    read.clean = [
        ("a", "Café, or not?", [("image", folder / "1.png")]),
        ("b", 'Say "hi"\ntwice', []),
    ]
    return read


def asked(items):
    assert [item.problem for item in items] == [None] * len(items)
    return [(item.id, item.prompt, item.media) for item in items]


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize(("name", "text"), [("in.csv", CSV), ("in.JSONL", JSONL)])
def test_a_list_reads_the_same_however_it_was_saved(read, name, text, how):
    assert asked(read(name, SAVED[how](text))) == read.clean


@pytest.mark.parametrize(
    "text",
    [
        'id;image;prompt\na;1.png;Café, or not?\n;;\nb;;"Say ""hi""\ntwice"\n',
        'sep=;\nid;image;prompt\na;1.png;Café, or not?\nb;;"Say ""hi""\ntwice"\n',
        'id\timage\tprompt\na\t1.png\tCafé, or not?\nb\t\t"Say ""hi""\ntwice"\n',
        'id, image, prompt,,\na, 1.png , "Café, or not?",,\nb, , "Say ""hi""\ntwice"\n',
        ',id,image,prompt\n0,a,1.png,"Café, or not?"\n1,b,,"Say ""hi""\ntwice"\n',
        CSV.replace("\nb,", "\n\ufeffid,image,prompt\nb,"),
    ],
)
def test_dialects_of_csv(read, text):
    items = read("in.csv", text)
    assert asked(items) == read.clean
    assert not any(item.metadata for item in items)


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("in.csv", b'x,"never closed', "quote is unclosed"),
        ("in.csv", b"x,one, two", "more cells"),
        ("in.csv", b"x", "1 cell"),
        ("in.csv", b"x,caf\xe9", "not UTF-8"),
        ("in.csv", b"x,", "no prompt"),
        ("in.csv", b"a,again", "earlier item has the id 'a'"),
        ("in.csv", b"x," + b"y" * 3000, "longer than 1000"),
        ("in.jsonl", b'{"prompt": "cut', "not JSON"),
        ("in.jsonl", b'{"prompt": "caf\xe9"}', "not UTF-8"),
        ("in.jsonl", b"[" * 900, "not JSON"),
        ("in.jsonl", b'"text"', "must be an object"),
        ("in.jsonl", b'{"prompt": 3}', "must be a string"),
        ("in.jsonl", b'{"id": 1.5, "prompt": "x"}', "its id"),
        ("in.jsonl", b'{"prompt": "x", "Question": "y"}', "both 'prompt' and 'Question'"),
        ("in.jsonl", b'{"prompt": "x", "messages": []}', "within them"),
    ],
)
def test_a_bad_line_is_named_and_spoils_no_other(read, monkeypatch, name, line, cause):
    monkeypatch.setattr(text_file, "MAX_LINE_CHARACTERS", 1000)
    around = b'id,prompt\na,one\n%s\nb,two\nc,"three"\n'
    if name == "in.jsonl":
        around = b'\n{"id":"a","prompt":"one"}\n%s\n{"id":"b","prompt":"two"}\n'
        around += b'{"id":"c","prompt":"three"}'
    first, bad, *rest = read(name, around % line)
    assert asked([first, *rest]) == [("a", "one", []), ("b", "two", []), ("c", "three", [])]
    assert bad.place == "line 3"
    assert cause in bad.problem


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("in.csv", "\nMy photos\nimage,prompt\n", "line 2: the first row must be a header"),
        ("in.csv", "image,image\n", "line 1: two columns are named 'image'"),
        ("in.json", '[\n {"prompt": "x"}\n]', "line 1: this starts a JSON list"),
        ("in.jsonl", '{\n "prompt": "x"\n}', "line 1: .* an indented object"),
        ("in.csv", "prompt\nx\n".encode("utf-16")[:-1], "cannot be read"),
    ],
)
def test_a_file_of_another_shape_is_refused_whole(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)


def test_other_columns_become_metadata_with_one_warning(read, caplog):
    items = read("in.csv", "image_1,image_2,,imge\na.png,b.png,note,c.png\nd.png,,,\n")
    assert [[path.name for _, path in item.media] for item in items] == [
        ["a.png", "b.png"],
        ["d.png"],
    ]
    assert [item.id for item in items] == ["item-1", "item-2"]
    assert items[0].metadata == {"column 3": "note", "imge": "c.png"}
    assert caplog.text.count("'imge'") == 1
    [item] = read("in.jsonl", '{"prompt": "x", "image": NaN, "score": [NaN, 1e999, 2]}')
    assert (item.media, item.metadata) == ([], {"score": [None, None, 2]})


def test_a_circular_object_is_one_bad_item():
    circle = []
    circle.append(circle)
    bad, good = Inputs([{"messages": circle}, {"prompt": "x"}])
    assert ("Circular" in bad.problem, len(bad.digest), good.problem) == (True, 16, None)


def test_a_cell_can_hold_a_large_data_url(read):
    url = "data:image/png;base64," + "A" * 300_000
    assert read("in.csv", f'image\n"{url}"\n')[0].media == [("image", url)]


def test_ids_of_files_do_not_depend_on_how_the_folder_is_named(tmp_path, monkeypatch):
    folder = tmp_path / "photos"
    for name in ("b.png", "a/c.png", "a/[1].jpg", ".DS_Store", ".git/x.png", "out.jsonl"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "a/loop").symlink_to(folder)

    def ids(source):
        return [item.id for item in Inputs(source, [Path(os.path.realpath(folder / "out.jsonl"))])]

    monkeypatch.chdir(folder)
    assert ids(folder) == ids(".") == ids("../photos/") == ["a/[1].jpg", "a/c.png", "b.png"]
    assert ids("a/[1].jpg") == ["[1].jpg"]
    (folder / "a/loop").unlink()
    assert ids(folder / "**/*.png") == ids("**/*.png") == ["a/c.png", "b.png"]
    assert ids("*") == ["b.png"]
    with pytest.raises(InputError, match="not a file, a folder or a glob"):
        Inputs("missing")


AWKWARD = ",;\t|\"'\n\\ x\xe9\x85\x0c\u2028\U0001f408"
PROMPTS = st.lists(st.lists(st.sampled_from(AWKWARD)).map(lambda text: f"<{''.join(text)}>"))


@settings(max_examples=40)
@given(PROMPTS, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_what_is_written_is_read_back(read, prompts, delimiter, encoding):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    lines = [json.dumps({"id": n, "prompt": p}, ensure_ascii=False) for n, p in enumerate(prompts)]
    expected = [(str(number), prompt, []) for number, prompt in enumerate(prompts)]
    assert asked(read("in.csv", table.getvalue().encode(encoding))) == expected
    assert asked(read("in.jsonl", "\n".join(lines).encode(encoding))) == expected


PIECES = [b'"', b",", b"\0", b"\xff", b"{", b"}", b":", b"[", b'"id"', b'"image"', b"a", b"1", b" "]
JUNK = st.lists(st.sampled_from(PIECES)).map(b"".join).filter(bytes.strip)


@settings(max_examples=40)
@given(st.lists(JUNK | st.just(b'{"id": "a", "prompt": "x"}')))
def test_any_line_of_jsonl_is_one_item_with_an_id_of_its_own(read, lines):
    items = read("in.jsonl", b"\n".join([b'{"prompt": "x"}', *lines]))
    assert [item.place for item in items] == [f"line {n + 1}" for n in range(len(lines) + 1)]
    assert len({item.id for item in items}) == len(items)


@settings(max_examples=40)
@given(JUNK)
def test_no_junk_in_a_csv_takes_the_next_row_with_it(read, junk):
    items = read("in.csv", b"id,prompt\n%s\nlast,good\n" % junk)
    assert asked(items[-1:]) == [("last", "good", [])]


@pytest.mark.parametrize(
    "prompts",
    [
        ['"Unclosed', "plain", 'a 5 inch nail: 5"', "last"],
        ['"Hello" she said', '"Hello," and "bye"', "last"],
        ['"Never closed', "last"],
    ],
)
def test_a_quote_in_a_tsv_s_cell_swallows_no_row(read, prompts):
    for row in ("{0}\t{1}", "{1}\t{0}"):
        lines = [row.format(*cells) for cells in [("id", "prompt"), *enumerate(prompts)]]
        items = read("in.tsv", "\n".join(lines))
        assert asked(items) == [(str(n), prompt, []) for n, prompt in enumerate(prompts)]


def test_a_csv_s_quote_that_may_have_swallowed_rows_is_told_of(read, caplog):
    [item] = read("in.csv", "id,prompt\n" + "\n" * 70 + 'a,"One\nb,two\nc,three"\n')
    assert item.prompt == "One\nb,two\nc,three"
    assert "a quote makes one item of 'lines 72 to 74'" in caplog.text


def test_half_an_emoji_in_a_line_is_a_replacement_character(read):
    [item] = read("in.jsonl", r'{"prompt": "\ud83d\ude00 \\ud83d \ud83d"}')
    assert item.prompt == "😀 \\ud83d \ufffd"
