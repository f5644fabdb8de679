"""From the logprobs of a JSON answer's tokens to a confidence for each of its values."""

import csv
import json
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from foveal import SamplingParams, StructuredOutputsParams, run_batch
from foveal.batch.confidence import confidences
from foveal.cli import main
from support.helpers import EXAMPLES, user


def tokens(*steps):
    """A step is a forced token, or probabilities by token with the chosen one first."""

    def entry(text, probability):
        spelled = text if isinstance(text, bytes) else text.encode()
        return {"bytes": [*spelled], "logprob": math.log(probability) if probability else -9999.0}

    steps = [step if isinstance(step, dict) else {step: 1, "masked": 0} for step in steps]
    listed = [[entry(*each) for each in step.items()] for step in steps]
    return [each[0] | {"top_logprobs": each} for each in listed]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([' "', {"Ma": 0.5, "Co": 0.5}, {"ple": 0.8, "rket": 0.2}, '"'], 0.4),
        ([{' "': 0.6, '"': 0.4}, {"a": 0.9, "b": 0.1}, {'"': 0.5, '",': 0.5}], 0.9),  # Spacing.
        ([{' "': 0.3, " null": 0.2, "\n": 0.5}, {"a": 1, "b": 1e-9}, '"'], 0.6),
        (['"', {"cat": 0.5, "ca": 0.3, "dog": 0.2}, '"'], 0.8),
        (['"', {"Leeds": 1, "x": 1e-9}, {'"': 0.7, ",": 0.3}], 0.7),  # It might have gone on.
        ([{"1": 0.9, "7": 0.1}, {" ": 0.4, "}": 0.1, "5": 0.5}], 0.45),
        ([{"123": 0.5, "12": 0.3, "1234": 0.2}], 0.5),
        ([{" true": 0.9, "true": 0.09, " ": 0.01}], 1),
        ([{" null": 0.55, ' "': 0.45}], 0.55),
        ([{" []": 0.7, ' ["': 0.3}], 0.7),
        ([" [", {"]": 0.7, '"': 0.3}], 0.7),
        (['"', {b"\xc3": 0.5, "e": 0.5}, {b"\xa9": 0.5, b"\xa8": 0.5}, '"'], 0.25),
        ([{' "': 0.6, '"': 0.4}, "EUR", {'"': 0.9, '",': 0.1}], None),  # A constant.
    ],
)
def test_a_value_s_confidence_is_its_probability(steps, expected):
    written = tokens({"{": 0.1, '{"': 0.9}, '"', {"a": 0.1, "b": 0.9}, '":', *steps, "}")
    text = b"".join(bytes(token["bytes"]) for token in written).decode()
    assert confidences(text, written) == {"a": expected}


def test_a_thought_and_an_end_token_are_no_part_of_the_answer():
    written = tokens("<think>", {"7": 0.1, "8": 0.9}, "</think>", {"7": 0.8, "8": 0.2}, "<|end|>")
    assert confidences("7", written) == 0.8
    assert confidences('{"a": 7', tokens('{"a": ', {"7": 0.8, "8": 0.2})) is None


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\:,[]{} \né🐈'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('k":\\{ '), inner),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(JSON, st.sampled_from([None, 1]), st.integers(1, 5))
def test_confidences_have_the_answer_s_shape(answer, indent, size):
    def shape(value):
        if value and isinstance(value, dict):
            return {name: shape(each) for name, each in value.items()}
        return [*map(shape, value)] if value and isinstance(value, list) else "value"

    text = json.dumps(answer, indent=indent, ensure_ascii=False).encode()
    steps = [{text[at : at + size]: 0.9, "~": 0.1} for at in range(0, len(text), size)]
    assert shape(confidences(text.decode(), tokens(*steps))) == shape(answer)


SCHEMA = {
    "type": "object",
    "properties": {"unit": {"const": "kg"}, "grade": {"enum": ["A", "B", "C", "D"]}},
    "required": ["unit", "grade"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_job_s_confidence_is_the_model_s_and_changes_no_answer(llm, text_folder, temperature):
    def rows(**options):
        items = [{"id": word, "prompt": word} for word in ("one", "two", "three")]
        asked = {"json_schema": SCHEMA, "temperature": temperature, "max_tokens": 40}
        return {row["id"]: row for row in run_batch(text_folder, items, **asked, **options)}

    scored, plain = rows(), rows(max_logprobs=0)
    confidence = {id_: row.pop("confidence") for id_, row in scored.items()}
    assert scored == plain
    constraint = StructuredOutputsParams(json=SCHEMA)
    params = SamplingParams(temperature=0, max_tokens=40, logprobs=4, structured_outputs=constraint)
    for id_, row in scored.items():
        [output] = llm.chat(user(id_), params)[0].outputs
        steps = [{each.decoded_token: each.logprob for each in s.values()} for s in output.logprobs]
        [grades] = [step for step in steps if step.keys() == {*"ABCD"}]
        expected = math.exp(grades[json.loads(row["text"])["grade"]])
        assert confidence[id_] == {"unit": None, "grade": pytest.approx(expected, abs=1e-3)}


def test_another_threshold_rewrites_the_table_and_asks_nothing(
    text_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text('{"prompt": "one"}')
    words = ["batch", str(text_folder), "in.jsonl", "-o", "t.csv", "--json-schema"]
    assert main([*words, json.dumps(SCHEMA), "--min-confidence", "1"]) == 0
    assert "1 of the new ones had a field with a confidence under 1" in capsys.readouterr().err
    assert Path("t.csv").read_text().splitlines()[1].split(",")[-2] == "grade"
    assert main([*words, json.dumps(SCHEMA), "--min-confidence", "0.1"]) == 0
    assert "added 0 in" in capsys.readouterr().err
    assert Path("t.csv").read_text().splitlines()[1].split(",")[-2] == ""


@pytest.mark.real
@pytest.mark.slow
def test_a_real_model_is_sure_of_a_receipt_and_not_of_a_cat(tmp_path):
    receipt = Image.new("RGB", (512, 512), "white")
    text = "Maple Market\nDate: 2021-07-09\n\nTOTAL 18.66"
    ImageDraw.Draw(receipt).text((60, 60), text, "black", ImageFont.load_default(36))
    fields = {"date": {"type": "string", "format": "date"}, "total": {"type": "number"}}
    schema = SCHEMA | {"properties": fields, "required": [*fields]}
    asked = {"prompt": "Read the date and the total as JSON.", "json_schema": schema}
    items = [{"id": "receipt", "image": receipt}, {"id": "cat", "image": EXAMPLES / "cat.jpg"}]
    model, table = "HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "t.csv"
    [*run_batch(model, items, output=table, max_image_tokens=64, max_tokens=60, **asked)]
    rows = {row["id"]: row for row in csv.DictReader(table.read_text("utf-8-sig").splitlines())}
    read = [rows["receipt"][name] for name in ("date", "total", "doubtful")]
    assert read == ["2021-07-09", "18.66", ""] and rows["cat"]["doubtful"] == "date; total"
