"""Constrained output in `LLM`, under models that would otherwise write noise."""

import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest

from foveal import LLM, InputError, SamplingParams, StructuredOutputsParams
from foveal.constraints import grammars
from foveal.prompts.processor import Prompt
from foveal.prompts.tokenizer import load_tokenizer
from support.engines import client_of, engine_of
from support.helpers import answer, generate, greedy, token_ids
from support.servers import wait_until


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=5)
    legs: int = pydantic.Field(ge=0, le=8)
    tags: list[bool] = pydantic.Field(max_length=2)


SCHEMA = Pet.model_json_schema()


@pytest.fixture(scope="module")
def llm(text_folder):
    return LLM(text_folder)


def texts(llm, n=6, bias=None, **form):
    constraint = StructuredOutputsParams(**form)
    params = SamplingParams(
        n, seed=0, max_tokens=900, logit_bias=bias, structured_outputs=constraint
    )
    choices = generate(llm, "The cat", params).outputs
    assert {choice.finish_reason for choice in choices} == {"stop"}
    return [choice.text for choice in choices]


@pytest.mark.parametrize("name", ["idefics3", "gemma2", "llava-1.5", "pixtral-mistral"])
def test_every_kind_of_tokenizer_follows_a_schema_and_spells_forced_text(family, name):
    llm = LLM(family(name).folder)
    for text in texts(llm, json=SCHEMA):
        jsonschema.validate(json.loads(text), SCHEMA)
    forced = f"the cat 東京 🙂 {llm.get_tokenizer().eos_token} the"
    assert texts(llm, 1, choice=[forced]) == [forced]


@pytest.mark.parametrize("name", ["idefics3", "gemma2", "llava-1.5", "pixtral-mistral"])
def test_the_bytes_of_tokens_join_up_to_their_text(family, name):
    tokenizer, text = load_tokenizer(family(name).folder), "\nthe  naïve cat\t東京 🙂\x7f­"
    spelled = b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, False)))
    assert spelled.decode().removeprefix(" ") == text
    assert tokenizer.token_bytes(len(tokenizer)) == b""


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\d{3}-[a-c]{2}"}, r"\d{3}-[a-c]{2}"),
        ({"choice": ["yes", 'n"o\\', "yes!"]}, r'yes!?|n"o\\'),
        ({"choice": [f"label {n}" for n in range(3000)]}, r"label \d+"),
        ({"grammar": 'root ::= "a" [0-9] ("+" [0-9])?'}, r"a\d(\+\d)?"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"json": Pet, "disable_any_whitespace": True}, r'\{"name":".*","legs":\d,"tags":\S+'),
        ({"json": json.dumps({"const": [1, 2]}), "whitespace_pattern": "_"}, r"\[_?1_?,_?2_?\]"),
        (
            {"json": {"type": "object", "properties": {}}, "disable_additional_properties": True},
            r"\{\s*\}",
        ),
    ],
)
def test_each_form(llm, form, pattern):
    assert all(re.fullmatch(pattern, text, re.S) for text in texts(llm, **form))


def test_a_json_object_is_one(llm):
    closing = dict.fromkeys(llm.get_tokenizer().convert_tokens_to_ids(['"', "}"]), 30)
    assert {type(json.loads(t)) for t in texts(llm, bias=closing, json_object=True)} == {dict}


def test_a_schema_s_own_options_keep_the_rule_for_whitespace(llm):
    schema = {"const": [1], "x-guidance": {"lenient": True}}
    space = {llm.get_tokenizer().encode(" ")[0]: 100}
    assert texts(llm, 1, space, json=schema, disable_any_whitespace=True) == ["[1]"]


def test_a_choice_may_hold_any_character(llm):
    option = "".join(map(chr, range(0xA1)))
    assert texts(llm, 1, choice=[option]) == [option]


def test_a_structural_tag_binds_only_after_its_trigger(llm):
    structure = {"begin": "<tool_call>f", "schema": {"const": 7}, "end": ";"}
    tag = json.dumps({"structures": [structure], "triggers": ["<tool_call>"]})
    bias = {llm.get_tokenizer().convert_tokens_to_ids("<tool_call>"): 100}
    params = greedy(8, logit_bias=bias, structured_outputs={"structural_tag": tag})
    assert generate(llm, "a", params).outputs[0].text == "<tool_call>f7;" * 2


def test_a_model_that_loves_whitespace_still_finishes(llm):
    spaces = dict.fromkeys(llm.get_tokenizer().convert_tokens_to_ids(list("ĠĊĉč")), 100)
    for text in texts(llm, bias=spaces, json=SCHEMA):
        assert 0 < max(map(len, re.findall(r"\s+", text))) <= 34


def test_the_engine_s_default_for_whitespace(text_folder):
    llm = LLM(text_folder, structured_outputs_config={"disable_any_whitespace": True})
    spaces = {llm.get_tokenizer().convert_tokens_to_ids("Ġ"): 100}
    constant = StructuredOutputsParams(json={"const": [1, 2]})
    params = greedy(20, logit_bias=spaces, structured_outputs=constant)
    assert generate(llm, "a", params).outputs[0].text == "[1,2]"


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_logprobs_are_taken_after_the_grammar(text_folder, backend):
    params = greedy(1, logprobs=3, structured_outputs={"regex": "[xy]"})
    [row] = generate(LLM(text_folder, backend=backend), "a", params).outputs[0].logprobs
    chances = {entry.decoded_token: 2.718281828**entry.logprob for entry in row.values()}
    assert chances.pop("x") + chances.pop("y") == pytest.approx(1)
    assert list(chances.values()) == [0]


def test_a_constrained_answer_survives_preemption_in_a_mixed_batch(text_folder, llm):
    tight = LLM(text_folder, max_model_len="auto", kv_cache_memory_bytes=12 * 12288)
    constrained = greedy(60, logprobs=2, structured_outputs={"regex": "([a-m][n-z]){90}"})
    prompts, params = [token_ids(30, seed) for seed in range(4)], [greedy(60), constrained] * 2
    outputs = tight.generate(prompts, params, use_tqdm=False)
    assert engine_of(tight).scheduler.preemptions > 0
    assert [*map(answer, outputs)] == [*map(answer, map(generate, [llm] * 4, prompts, params))]


def nested(depth):
    chain = {
        str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}, {"type": "array"}]} for n in range(depth)
    }
    return {"$defs": chain | {str(depth): {}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ({}, "exactly one of"),
        ({"choice": []}, "empty"),
        ({"json": "{"}, "line 1 column 2"),
        ({"json": [1]}, "must be an object"),
        ({"json": {"const": {1j}}}, "not JSON"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "http://127.0.0.1/a.json"}}, "cannot be compiled"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"description": "a" * 2**20}}, "the limit is"),
        ({"json": nested(12_000)}, "compile"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"grammar": "start: absent"}, "absent"),
        ({"grammar": "start: <absent>"}, "absent"),
        ({"structural_tag": {"structures": [{}], "triggers": ["a"]}}, "'begin' is missing"),
        ({"structural_tag": {"structures": [{"begin": "a"}], "triggers": [""]}}, "no trigger"),
    ],
)
def test_a_bad_constraint_is_refused(llm, form, words):
    with pytest.raises(InputError, match=words):
        texts(llm, **form)


def test_a_slow_compilation_is_stopped(llm, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_SECONDS", 0.001)
    with pytest.raises(InputError, match="s to compile"):
        texts(llm, regex="never seen before")


@pytest.fixture
def compilers(monkeypatch):
    """The texts that compilers have been started for."""
    started, translated = [], grammars.translate_apart
    monkeypatch.setattr(grammars, "translate_apart", lambda t: started.append(t) or translated(t))
    return started


@pytest.mark.parametrize(("regex", "outcome"), [("at once", grammars.Matcher), ("(", InputError)])
def test_requests_that_bring_one_new_constraint_share_a_compiler(
    llm, compilers, monkeypatch, regex, outcome
):
    rules, counted = client_of(llm).builder.rules, grammars.translate_apart
    params, asked, free = greedy(structured_outputs={"regex": regex}), [], threading.Event()
    monkeypatch.setattr(grammars, "translate_apart", lambda text: free.wait(60) and counted(text))

    def ask(number):
        asked.append(threading.get_ident())
        return rules.matcher(params, Prompt(None, [], cache_salt=str(number % 2)))

    def all_wait():
        return [sys._current_frames()[each].f_code.co_name for each in asked] == ["wait"] * 64

    with ThreadPoolExecutor(64) as pool:
        futures = [pool.submit(ask, number) for number in range(64)]
        wait_until(all_wait)
        free.set()
    assert len(compilers) == 1
    assert {type(each.exception() or each.result()) for each in futures} == {outcome}


def test_a_cached_constraint_does_not_show_under_another_salt(llm, compilers):
    for salt, expected in (("a", 1), ("a", 1), ("b", 2), ("a", 2)):
        prompt = {"prompt": "a", "cache_salt": salt}
        generate(llm, prompt, greedy(1, structured_outputs={"regex": "salted"}))
        assert len(compilers) == expected
