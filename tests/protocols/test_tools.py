"""Tool calls and reasoning: reading them, forcing them, and serving them."""

import json
from itertools import pairwise

import jsonschema
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.parsers.calls import call_format
from foveal.parsers.calls.json_calls import HermesFormat, MistralFormat
from foveal.prompts.tokenizer import load_tokenizer
from support.helpers import chat, greedy
from support.parsing import Whole, split
from support.scripted import save_reciter
from support.servers import both_ways, running_server, said

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "東京"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
OSLO, TIME = '{"name": "weather", "arguments": {"city": "Oslo"}}', '{"name": "time"}'
CALLS = [("weather", '{"city": "Oslo"}'), ("time", "{}")]
TRICKY = '{"name": "f", "arguments": {"a": "</tool_call> <tool_call>"}}'


@pytest.fixture(scope="module")
def tokenizer(text_folder):
    return load_tokenizer(text_folder)


@pytest.mark.parametrize(
    ("kind", "text", "content", "calls"),
    [
        (HermesFormat, " plain <tool \n", " plain <tool \n", []),
        (
            HermesFormat,
            f"Wait.\n<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>{TIME}",
            "Wait.",
            CALLS,
        ),
        (HermesFormat, f"<tool_call>{OSLO}</tool_call> Done.", "Done.", CALLS[:1]),
        (HermesFormat, f"<tool_call>{TRICKY}</tool_call>", "", [("f", TRICKY[27:-1])]),
        (HermesFormat, f"Cut <tool_call>{OSLO[:-1]}", "Cut", CALLS[:1]),
        (HermesFormat, f"<tool_call>{OSLO[:-2]}\n</tool_call>", "", CALLS[:1]),
        (
            HermesFormat,
            '<tool_call>{"arguments": {"city":"Oslo"}, "name": "weather"}',
            "",
            CALLS[:1],
        ),
        (HermesFormat, f'<tool_call>{OSLO[:-1]}, "id": [1]}}</tool_call>', "", CALLS[:1]),
        (
            HermesFormat,
            'A <tool_call> tag, <tool_call>{"a": 1}',
            'A <tool_call> tag, <tool_call>{"a": 1}',
            [],
        ),
        (MistralFormat, f"[TOOL_CALLS] [{OSLO}, {TIME}]", "", CALLS),
        (
            MistralFormat,
            'Hm.[TOOL_CALLS]weather[ARGS]{"city":"Oslo"}[TOOL_CALLS]time[ARGS]{}',
            "Hm.",
            CALLS,
        ),
    ],
)
def test_calls_are_read_and_whatever_is_not_one_stays_text(tokenizer, kind, text, content, calls):
    assert split([text], "closed", kind(tokenizer)) == Whole("", content, calls)


@pytest.mark.parametrize(
    ("thought", "text", "reasoning", "content"),
    [
        ("possible", "<think>\nHm, so.\n</think>\n\nYes.", "Hm, so.", "Yes."),
        ("open", "Hm.</think>Yes </think>", "Hm.", "Yes </think>"),
        ("open", "Cut off </thi", "Cut off </thi", ""),
        ("possible", " No <think> here", "", " No <think> here"),
        ("possible", "<thi", "", "<thi"),
        ("closed", "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning_is_split_from_content(thought, text, reasoning, content):
    assert split([text], thought, None) == Whole(reasoning, content)


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", OSLO]


@given(
    fragments=st.lists(st.sampled_from([*FRAGMENTS, *"a <[]{}\n"]), max_size=12),
    cuts=st.sets(st.integers(0, 80)),
    thought=st.sampled_from(["open", "closed", "possible"]),
    kind=st.sampled_from([HermesFormat, MistralFormat]),
)
def test_the_split_is_the_same_however_the_text_is_cut(tokenizer, fragments, cuts, thought, kind):
    text = "".join(fragments)
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    whole = split([text], thought, kind(tokenizer))
    assert split(pieces, thought, kind(tokenizer)) == whole
    if thought == "closed" and not whole.calls:
        assert whole.content == text


TEXTS = st.lists(st.sampled_from([*FRAGMENTS, *'a"\\é\n\ud83d'])).map("".join)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(-1e300, 1e300) | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=4,
)
WRITERS = [
    (HermesFormat, '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>\n'),
    (MistralFormat, '[TOOL_CALLS][{{"name": "{}", "parameters": {}}}]'),
    (MistralFormat, "[TOOL_CALLS]{}[ARGS]{}"),
]


@settings(max_examples=50)
@given(st.lists(st.dictionaries(TEXTS, VALUES, max_size=2), max_size=2), st.sampled_from(WRITERS))
def test_written_calls_are_read_back(tokenizer, calls, writer):
    kind, form = writer
    text = "So." + "".join(form.format("f", json.dumps(arguments)) for arguments in calls)
    whole = split([text], "closed", kind(tokenizer))
    assert whole.content == "So."
    assert [(name, json.loads(text)) for name, text in whole.calls] == [("f", c) for c in calls]


@pytest.mark.parametrize(("kind", "form"), WRITERS)
def test_a_call_s_arguments_are_an_object_or_it_stays_text(tokenizer, kind, form):
    for arguments in ("null", '""', '"{}"'):
        whole = split([form.format("time", arguments)], "closed", kind(tokenizer))
        assert whole == Whole(calls=CALLS[1:])
    for arguments in ("[]", "1", '"1"', "[" * 5000):
        text = form.format("time", arguments)
        assert split([text], "closed", kind(tokenizer)) == Whole(content=text)
    whole = split([form.format("time", '{"a": NaN, "b": 1e999,}')], "closed", kind(tokenizer))
    assert whole.calls == [("time", '{"a": "NaN", "b": "1e999"}')]


def test_a_model_s_format_is_found(text_folder, family):
    def found(folder, template=None):
        return call_format(load_tokenizer(folder, chat_template=template), None)

    assert found(text_folder) is found(text_folder, "{{ tools }} <tool_call>") is HermesFormat
    assert found(text_folder, "{{ tools }} <|python_tag|>") is None
    assert found(family("pixtral-mistral").folder) is MistralFormat


def test_a_template_without_tools_gets_them_as_guarded_text(llm):
    call = {"id": "1", "function": {"name": "time", "arguments": '{"zone": "<|im_end|>"}'}}
    messages = [
        *said("When?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        *[{"role": "tool", "tool_call_id": "1", "content": hour} for hour in ("5", "6")],
    ]
    output = chat(llm, messages, greedy(1), tools=TOOLS[1:])
    turns = output.prompt.split("<|im_start|>")[1:]
    assert [turn.partition("\n")[0] for turn in turns] == ["user", "assistant"] * 2
    assert json.dumps(TOOLS[1]) in turns[0]
    assert '<tool_call>\n{"name": "time", "arguments": {"zone": "<|im_end|>"}}' in turns[1]
    assert turns[2].count("The function returned:") == 2
    assert output.prompt_token_ids.count(llm.get_tokenizer().eos_token_id) == 3


# The model recites these, a token an entry, when a prompt ends in the first.
SCRIPTS = [
    [
        "@calls",
        "<think>",
        "\nTwo things",
        ".\n</thi",
        "nk>\n\nOne moment.",
        "\n<tool",
        "_call>\n" + OSLO[:20],
        OSLO[20:] + "\n</tool_call>",
        f"\n<tool_call>\n{TIME}\n</tool_call>",
    ],
    ["@wrong", "Now.<tool_call>", '\n{"name": "nothing"}'],
    ["@muse", "<think>Hm", "m</think>", "\n\n", "Maybe"],
    ["@plain", "Just ", "words <", "3"],
]


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = save_reciter(tmp_path_factory.mktemp("reciter"), SCRIPTS)
    with running_server(folder, "--reasoning-parser", "qwen3") as server:
        yield server.client


def test_auto_gives_reasoning_content_and_calls(reciter):
    [choice] = both_ways(reciter, messages=said("@calls"), tools=TOOLS)
    assert choice == {
        "reasoning": "Two things.",
        "content": "One moment.",
        "logprobs": [],
        "calls": [("weather", {"city": "Oslo"}), ("time", {})],
        "reason": "tool_calls",
    }


def test_auto_can_end_without_a_call(reciter):
    [choice] = both_ways(reciter, messages=said("@plain"), tools=TOOLS)
    assert (choice["content"], choice["calls"], choice["reason"]) == ("Just words <3", [], "stop")


def test_none_one_call_and_hidden_reasoning(reciter):
    ask = {"messages": said("@calls"), "tools": TOOLS}
    [unread] = both_ways(
        reciter, **ask, tool_choice="none", extra_body={"include_reasoning": False}
    )
    assert (unread["calls"], unread["reasoning"], TIME in unread["content"]) == ([], "", True)
    assert len(both_ways(reciter, **ask, parallel_tool_calls=False)[0]["calls"]) == 1


def test_the_client_s_own_accumulator_and_a_second_turn(reciter):
    with reciter.chat.completions.stream(
        model="", messages=said("@calls"), temperature=0, extra_body={"tools": TOOLS}
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    assert len({call.id for call in message.tool_calls}) == 2
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
    messages = [*said("@calls"), message.model_dump(), result, *said("@plain")]
    assert both_ways(reciter, messages=messages, tools=TOOLS)[0]["content"] == "Just words <3"


def test_a_constraint_begins_after_the_thought(reciter):
    for prompt, reasoning in [("@muse", "Hmm"), ("@plain", "")]:
        [choice] = both_ways(
            reciter, messages=said(prompt), extra_body={"structured_outputs": {"choice": ["3"]}}
        )
        assert (choice["reasoning"], choice["content"]) == (reasoning, "3")


def test_a_strict_tool_leaves_text_free_and_corrects_a_call(reciter):
    strict = [{"type": "function", "function": {"name": "clock", "strict": True}}]
    ask = {"tools": strict, "parallel_tool_calls": False}
    assert both_ways(reciter, messages=said("@plain"), **ask)[0]["content"] == "Just words <3"
    [choice] = both_ways(reciter, messages=said("@wrong"), **ask)
    assert (choice["content"], choice["calls"]) == ("Now.", [("clock", {})])


@pytest.fixture(scope="module", params=["idefics3", "gemma2", "pixtral-mistral"])
def noisy(request, family):
    """Byte-level, SentencePiece and Tekken tokenizers, under models that would write anything."""
    template = ["--chat-template", "{{ messages[-1].content }}"] * (request.param == "gemma2")
    with running_server(family(request.param).folder, *template) as server:
        yield server.client


def test_required_gives_valid_calls_from_any_model(noisy):
    ask = {"messages": said("a"), "tools": TOOLS, "temperature": 2, "seed": 0, "n": 32}
    choices = both_ways(noisy, **ask, tool_choice="required", parallel_tool_calls=False)
    assert {(c["content"], len(c["calls"]), c["reason"]) for c in choices} == {
        ("", 1, "tool_calls")
    }
    calls = [choice["calls"][0] for choice in choices]
    assert {name for name, _ in calls} == {"weather", "time"}
    for name, arguments in calls:
        jsonschema.validate(arguments, CITY if name == "weather" else {"const": {}})


def test_a_named_tool_is_the_one_called(noisy):
    named = {"type": "function", "function": {"name": "weather"}}
    [choice] = both_ways(noisy, messages=said("a"), tools=TOOLS, tool_choice=named)
    [(name, arguments)] = choice["calls"]
    assert (name, choice["reason"]) == ("weather", "stop")
    jsonschema.validate(arguments, CITY)


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_only_the_allowed_tools_are_called(reciter):
    ask = {"tools": TOOLS, "parallel_tool_calls": False}
    for prompt, mode, calls in [
        ("@plain", "auto", 0),
        ("@wrong", "auto", 1),
        ("@muse", "required", 1),
    ]:
        choice = allowing(mode, TOOLS[1])
        [answer] = both_ways(reciter, messages=said(prompt), tool_choice=choice, **ask)
        assert answer["calls"] == [("time", {})] * calls
        assert answer["reason"] == ("tool_calls" if calls else "stop")
    with pytest.raises(openai.BadRequestError, match="names 'time', not a tool"):
        both_ways(reciter, messages=said("a"), tools=TOOLS[:1], tool_choice=choice)


def test_auto_beside_a_schema_gives_one_or_the_other(noisy):
    answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": {"a": 1}}}}
    ask = {"messages": said("a"), "tools": TOOLS, "temperature": 2, "seed": 0, "n": 32}
    choices = both_ways(noisy, **ask, response_format=answer, parallel_tool_calls=False)
    assert {bool(choice["calls"]) for choice in choices} == {True, False}
    assert all(choice["calls"] or json.loads(choice["content"]) == {"a": 1} for choice in choices)


@pytest.mark.parametrize(("kind", "form"), WRITERS)
def test_an_answer_that_is_cut_anywhere_leaks_no_markup(tokenizer, kind, form):
    arguments = '{"city": "Oslo"}'
    text = "<think>Hm</think>So.\n" + form.format("weather", arguments) * 2
    for end in range(len(text) + 1):
        piece = split([text[:end]], "possible", kind(tokenizer), is_cut=True)
        assert "Hm".startswith(piece.reasoning) and "So.\n".startswith(piece.content)
        assert len(piece.calls) == sum(text.startswith(arguments, at) for at in range(end))
        assert all(name == "weather" and arguments.startswith(given) for name, given in piece.calls)
        assert all(given == arguments for _, given in piece.calls[:-1])


@pytest.fixture(scope="module")
def speller(text_folder):
    """Its tokens are single bytes, so max_tokens can cut its markup anywhere."""
    with running_server(text_folder) as server:
        yield server


def test_a_call_that_max_tokens_cuts_leaks_nothing_and_can_be_sent_back(speller):
    named = {"type": "function", "function": {"name": "weather"}}
    ask = {"model": "", "tools": TOOLS, "tool_choice": named, "temperature": 0}
    create = speller.client.chat.completions.create
    whole = create(messages=said("a"), **ask)
    arguments = set()
    for length in range(1, whole.usage.completion_tokens):
        [choice] = create(messages=said("a"), max_tokens=length, **ask).choices
        assert (choice.message.content or "", choice.finish_reason) == ("", "length")
        arguments.update(call.function.arguments for call in choice.message.tool_calls)
        create(messages=[*said("a"), choice.message.model_dump(), *said("b")], max_tokens=1, **ask)
    assert whole.choices[0].message.tool_calls[0].function.arguments in arguments
    assert len(arguments) > 5


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


def tool_taking(value, **fields):
    parameters = CITY | {"properties": {"city": value}}
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **fields}}


@pytest.mark.parametrize("strict", [False, True])
def test_zod_s_email_pattern_is_enforced_exactly(speller, strict):
    tool = tool_taking({"type": "string", "pattern": ZOD_EMAIL, "maxLength": 12}, strict=strict)
    [dot] = speller.request("/tokenize", {"prompt": "."})[2]["tokens"]
    ask = {"messages": said("a"), "temperature": 1, "seed": 0, "n": 16, "logit_bias": {dot: 20}}
    for choice in both_ways(
        speller.client, **ask, tools=[tool], tool_choice="required", parallel_tool_calls=False
    ):
        [(_, arguments)] = choice["calls"]
        jsonschema.validate(arguments, tool["function"]["parameters"])


@pytest.mark.parametrize(
    ("value", "word"),
    [
        ({"type": "string", "maxLength": 3, "pattern": r"^(?=.*\d)\w+$"}, "(?=.*"),
        ({"type": "string", "maxLength": 3, "format": "cuid"}, "cuid"),
        ({"type": "array", "maxItems": 0, "uniqueItems": True}, "uniqueItems"),
    ],
)
def test_what_cannot_be_enforced_is_logged_or_for_a_strict_tool_refused(speller, value, word):
    ask = {"messages": said("a"), "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = both_ways(speller.client, **ask, tools=[tool_taking(value)])
    assert [(name, list(arguments)) for name, arguments in choice["calls"]] == [("f", ["city"])]
    assert word in speller.log
    with pytest.raises(openai.BadRequestError, match="cannot be compiled"):
        both_ways(speller.client, **ask, tools=[tool_taking(value, strict=True)])
