"""A job's prompt, filled from the columns of a list."""

import pytest

from foveal import run_batch
from foveal.prompts.processor import PromptProcessor


@pytest.fixture
def asked(text_folder, tmp_path, monkeypatch):
    """Runs a list of one row. Returns the texts that reached the model, or the row's error."""
    seen, prepare = [], PromptProcessor.from_chat

    def noting(self, messages, *rest):
        for content in (message["content"] for message in messages):
            seen.append(content if isinstance(content, str) else content[-1]["text"])
        return prepare(self, messages, *rest)

    def asked(listed, prompt, **options):
        (path := tmp_path / ("in.jsonl" if listed[0] == "{" else "in.csv")).write_text(listed)
        [row] = run_batch(text_folder, path, prompt=prompt, max_tokens=1, **options)
        return row["error"]["message"] if "error" in row else seen

    monkeypatch.setattr(PromptProcessor, "from_chat", noting)
    return asked


@pytest.mark.parametrize(
    ("listed", "prompt", "expected"),
    [
        ("Shop,question\nLidl,Why?", "At {shop}: {question}", "At Lidl: Why?"),
        ('{"shop": "Lidl", "Prompt": "Why?"}', "{prompt} At { SHOP }", "Why? At Lidl"),
        ("Shop,question\nLidl,Why?", "At {shop}:", "At Lidl:\n\nWhy?"),
        ("Shop Name;ID\nLidl;7", "{shop_name}, {shop-name}, {id}", "Lidl, Lidl, 7"),
        ("Price (€),Cafe\u0301\n3,x", "{price (€)} {Caf\xe9} {a: 1}", "3 x {a: 1}"),
        ("lang,text\nFrench,Hello", "Into {lang}:", "Into French:\n\nHello"),
        ("Lang,Text\nFrench,Hello", "{text} in {lang}", "Hello in French"),
        ("shop,Shop\na,b", "{Shop}{shop}", "ba"),
        ("shop,question\n{question},{shop}", "{shop} {question}", "{question} {shop}"),
    ],
)
def test_a_place_takes_its_column_however_that_is_spelled(asked, caplog, listed, prompt, expected):
    assert (asked(listed, prompt), caplog.messages) == ([expected], [])


def test_the_system_prompt_has_places_too(asked):
    assert asked("Shop,question\nLidl,Why?", None, system_prompt="At {shop}") == ["At Lidl", "Why?"]


@pytest.mark.parametrize(
    ("listed", "prompt", "cause"),
    [
        ("Shop,SHOP,prompt\na,b,c", "{shop}", "{shop} may be 'Shop' or 'SHOP'"),
        ("shop,Question\nLidl,", "{shop}: {question}", "it has no 'Question', which the prompt"),
        ('image\n"data:;base64,AA"', "{image}", "holds a file and not its name"),
    ],
)
def test_a_place_that_is_unclear_is_an_error(asked, listed, prompt, cause):
    assert cause in asked(listed, prompt)
