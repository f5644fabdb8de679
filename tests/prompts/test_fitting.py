"""Every text of a chat reaches the prompt, whatever its template expects."""

import itertools
import json
import os
import random
from contextlib import suppress
from pathlib import Path

import pytest

from foveal import LLM, InputError
from foveal.prompts.chat import ChatOptions, ChatRenderer
from support.helpers import answer, chat, picture, user

EACH = "{{% for m in messages %}}{}{{% endfor %}}<assistant>".format
TURN = "<{{ m.role }}>{{ m.content }}"
CALL = "{{ c.function.name }}{{ c.function.arguments | tojson }}"
CALLS = "{% for c in m.tool_calls %}" + CALL + "{% endfor %}"
REFUSE = "{{ raise_exception('no') }}"
ALTERNATES = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}" + REFUSE + "{% endif %}{% endfor %}"
)
# Each has the habit of some published templates.
TEMPLATES = {
    "first system only": EACH(
        "{% if m.role != 'system' or loop.first %}" + TURN + CALLS + "{% endif %}"
    ),
    "late system refused": EACH(
        "{% if m.role == 'system' and not loop.first %}" + REFUSE + "{% endif %}" + TURN + CALLS
    ),
    "last system on top": "{{ (messages | selectattr('role', 'eq', 'system') | list)[-1:] }}"
    + EACH("{% if m.role != 'system' %}" + TURN + CALLS + "{% endif %}"),
    "one call and no text": EACH(
        "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
        + CALL
        + "{% else %}"
        + TURN
        + "{% endif %}"
    ),
    "alternating": ALTERNATES
    + EACH("{% if m.tool_calls %}" + CALLS + "{% else %}" + TURN + "{% endif %}"),
    "first part only": EACH(
        "{% for p in (m.content if m.role == 'user' else m.content[:1]) %}{{ p.text }}{% endfor %}"
        + CALLS
    ),
}
TEMPLATES = {name: "{{ tools }}" + source for name, source in TEMPLATES.items()} | {
    "alternating, no tools": ALTERNATES.replace(" and not m.tool_calls", "") + EACH(TURN)
}
TOOL = {
    "type": "function",
    "function": {
        "name": "weigh",
        "description": "Weighs a crop.",
        "parameters": {"type": "object", "properties": {"crop": {"type": "string"}}},
    },
}


def published():
    """The distinct templates in the folders of real checkpoints, if any are named."""
    found = {}
    for variable in ("FOVEAL_PUBLISHED_FILES", "FOVEAL_UPLOADS"):
        for path in sorted(Path(os.environ.get(variable, "/nonexistent")).glob("*/*")):
            if path.suffix == ".jinja":
                found.setdefault(path.read_text(), path.parent.name)
            elif path.name.endswith(("template.json", "_config.json")):
                source = json.loads(path.read_text()).get("chat_template")
                found.setdefault(source if isinstance(source, str) else "", path.parent.name)
    return {name: source for source, name in found.items() if source}


@pytest.fixture(scope="module")
def render(text_folder):
    renderer = ChatRenderer(LLM(text_folder).get_tokenizer())

    def rendered(template, messages, tools=None):
        return renderer.render(messages, ChatOptions(template, tools=tools))[0]

    return rendered


def said(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


def random_chat(rng):
    """Returns a chat in which each call has its result, and the texts in it."""
    texts, messages, ids = [], [], map("call{:05}".format, itertools.count())

    def text():
        texts.append(f"word{len(texts)}x")
        return texts[-1]

    def content():
        count = rng.randrange(3)
        return [{"type": "text", "text": text()} for _ in range(count)] if count else text()

    roles = ("system", "developer", "user", "user", "assistant", "call")
    for role in [*rng.choices(roles, k=rng.randrange(7)), rng.choice(("user", "call"))]:
        if role != "call":
            messages.append({"role": role, "content": content()})
            continue
        calls = [
            {"id": next(ids), "function": {"name": "weigh", "arguments": {"crop": text()}}}
            for _ in range(rng.randint(1, 3))
        ]
        messages.append(
            {
                "role": "assistant",
                "content": content() if rng.random() < 0.5 else None,
                "reasoning": rng.choice((None, "Let me see.")),
                "tool_calls": [{"type": "function", **call} for call in calls],
            }
        )
        messages += [
            {"role": "tool", "tool_call_id": call["id"], "content": content()}
            for call in rng.sample(calls, len(calls))
        ]
    return messages, texts


@pytest.mark.parametrize(
    "template", [pytest.param(t, id=name) for name, t in (TEMPLATES | published()).items()]
)
def test_each_text_of_a_random_chat_is_in_the_prompt(render, template):
    rng, refusals = random.Random(0), []
    for _ in range(100):
        messages, texts = random_chat(rng)
        has_tools = rng.random() < 0.5 or any("tool_calls" in message for message in messages)
        try:
            prompt = render(template, messages, [TOOL] if has_tools else None)
        except InputError as error:
            refusals.append(str(error))
            continue
        assert [text for text in texts if text not in prompt] == [], messages
        assert "'text':" not in prompt.replace(str([TOOL]), ""), "a list of parts was printed"
        assert not has_tools or "Weighs a crop." in prompt
    assert all(refusal.startswith("the chat template ") for refusal in refusals)
    # One of these needs a pair of languages in every message, and the other needs tools.
    if "source_lang_code" not in template and "{%- for tool in tools %}" not in template[:3000]:
        assert not refusals


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_malformed_chat_is_carried_or_refused(render, name):
    rng, junk = random.Random(0), [None, "", "x", 3, [], {"a": 1}, ["x"], True]
    template = "{{ tools[0].function.description + '' if tools }}" + TEMPLATES[name]
    for _ in range(200):
        messages, texts = random_chat(rng)
        for message in rng.choices(messages, k=2):
            message[rng.choice(("reasoning", "thinking", "tool_call_id"))] = rng.choice(junk)
        message["role"] = rng.choice((message["role"], "call", "tool"))
        for call in message.get("tool_calls", ()):
            texts.remove(call["function"]["arguments"]["crop"])
            call["function"]["arguments"] = rng.choice(junk)
        with suppress(InputError):
            prompt = render(template, messages, rng.choice((None, ["x"], [TOOL])))
            assert [text for text in texts if text not in prompt] == [], messages


@pytest.mark.parametrize("name", ["first system only", "late system refused"])
def test_later_system_messages_move_no_earlier_text(render, name):
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        *said(("system", "A"), ("developer", "B"), ("user", "C"), ("system", "D")),
        {"role": "assistant", "tool_calls": [call]},
        *said(("tool", "E"), ("system", "F"), ("assistant", "G"), ("developer", "H")),
        *said(("user", "I")),
    ]
    whole = render(TEMPLATES[name], messages)
    assert whole == (
        "None<system>A\n\nB<user>C\n\n[System message]\nD<assistant>f{}<tool>E\n\n"
        "[System message]\nF<assistant>G<user>[System message]\nH<user>I<assistant>"
    )
    for count in range(1, len(messages)):
        assert whole.startswith(render(TEMPLATES[name], messages[:count])[: -len("<assistant>")])


def test_a_template_that_carries_a_chat_gets_it_as_it_is(render):
    messages = said(("system", "A"), ("system", "B"), ("assistant", "C"), ("system", "D"))
    expected = "<system>A<system>B<assistant>C<system>D<user>E<user>F<assistant>"
    assert render(EACH(TURN), [*messages, *said(("user", "E"), ("user", "F"))]) == expected


def test_roles_are_made_to_alternate(render):
    template = TEMPLATES["alternating, no tools"]
    greeted = said(("assistant", "A"), ("user", "B"), ("user", "C"))
    assert render(template, greeted) == "<user><assistant>A<user>B\n\nC<assistant>"
    assert render(template, said(("system", "A"), ("user", "B"))) == "<user>A\n\nB<assistant>"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[-1].content }}", "the user message that begins 'A'"),
        (EACH("{% if m.role != 'assistant' %}{{ m.content }}{% endif %}"), "assistant message"),
        (EACH("{{ m.content }}{{ tools }}"), "the call of 'f'"),
    ],
)
def test_what_no_place_carries_is_refused(render, template, cause):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    messages = [*said(("user", "A"), ("assistant", "B"), ("user", "C")), call]
    with pytest.raises(InputError, match=f"has no place for .*{cause}"):
        render(template, [*messages, *said(("tool", "D"))])


@pytest.mark.parametrize(
    ("opening", "tools"),
    [
        ("{% for tool in tools %}{% endfor %}", []),  # Hermes 3's cannot loop over None.
        ("{{ raise_exception('unknown') if tools[0].function.name != 'weigh' }}", [TOOL]),
    ],
)
def test_a_dropped_text_is_refused_though_the_template_needs_the_real_tools(render, opening, tools):
    template = opening + "{{ messages[-1].content }}"
    assert render(template, said(("user", "A")), tools) == "A"
    with pytest.raises(InputError, match="no place for the user message that begins 'A'"):
        render(template, said(("user", "A"), ("assistant", "B"), ("user", "C")), tools)


def test_tools_that_the_template_drops_are_refused(render):
    template = "{% if tools and messages | length > 5 %}{{ tools }}{% endif %}" + EACH(TURN)
    with pytest.raises(InputError, match="no place for the tools"):
        render(template, said(("user", "A")), [TOOL])


def test_a_tool_needs_no_description_and_no_parameters(render):
    template = "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}"
    bare = {"type": "function", "function": {"name": "weigh"}}
    assert render(template + EACH(TURN), said(("user", "A")), [bare]) == "weigh<user>A<assistant>"


def test_a_part_s_own_keys_reach_the_template(render, caplog):
    template = EACH("{% set p = m.content[0] %}{{ p.source_lang_code + ':' + p.text }}")
    part = {"type": "text", "text": "Hej", "source_lang_code": "da", "mood": 1}
    assert render(template, user(part)) == "da:Hej<assistant>"
    assert "'mood'" in caplog.text and "source_lang_code" not in caplog.text


def test_images_keep_their_order_in_a_role_whose_images_the_template_drops(vlm):
    template = "{{ tools }}" + EACH(
        "{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}{% endif %}"
        "{% for p in m.content %}{{ '<image>' if p.type == 'image' and m.role == 'user' }}"
        "{{ p.text }}{% endfor %}"
    )
    first, second = picture(seed=1), picture(seed=2)
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    messages = [
        *user("A"),
        {"role": "assistant", "tool_calls": calls},
        user(first)[0] | {"role": "tool", "tool_call_id": "g"},
        user(second)[0] | {"role": "tool", "tool_call_id": "f"},
    ]
    expected = chat(vlm, user("Ag", first, "f", second), chat_template=template)
    assert answer(chat(vlm, messages, chat_template=template)) == answer(expected)


def test_mistral_s_own_encoder_gets_a_chat_that_it_takes(family):
    llm = LLM(family("pixtral-mistral").folder, max_model_len=512)
    messages = said(("user", "The cat"), ("assistant", "sat"), ("system", "dog"), ("user", "mat"))
    prompt = chat(llm, messages).prompt
    assert prompt.index("sat") < prompt.index("dog") < prompt.index("mat")
