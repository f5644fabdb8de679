"""Conversations as clients send them back: what they hold reaches the template, or is refused."""

import base64
import json

import pytest
import transformers

from foveal import LLM, InputError
from foveal.prompts.tokenizer.hf import HFTokenizer
from support import checkpoints
from support.helpers import answer, chat, picture, saved, user
from support.servers import image_part, said

CUT = '{"city": "Os'
EACH = "{{% for m in messages %}}{}{{{{ m.content }}}}{{% endfor %}}{{{{ tools }}}}".format
EACH_CALL = "{{% for c in m.tool_calls %}}{}{{% endfor %}}".format


def theirs(folder, messages, template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)


def called(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*said("a"), {"role": "assistant", "content": "", "tool_calls": [call]}, *said("b")]


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content", "thinking"])
@pytest.mark.parametrize("read", ["reasoning", "reasoning_content", "thinking"])
def test_an_earlier_thought_reaches_the_template_under_its_name(llm, text_folder, sent, read):
    template = EACH(f"{{% if m.{read} is defined %}}[{{{{ m.{read} }}}}]{{% endif %}}")
    reply = {"role": "assistant", "content": "Yes"}
    messages = [said("a")[0] | {read: None}, reply | {read: None} | {sent: "Hm"}]
    expected = theirs(text_folder, [*said("a"), reply | {read: "Hm"}], template)
    assert chat(llm, messages, chat_template=template).prompt == expected == "a[Hm]YesNone"


@pytest.mark.parametrize("text", [CUT, "[1]", "rain"])
def test_arguments_that_are_no_object_reach_any_template(llm, text_folder, text):
    either = "{{ c.function.arguments if c.function.arguments is string else 'object' }}"
    template = EACH(EACH_CALL(either))
    expected = theirs(text_folder, called(text), template)
    assert chat(llm, called(text), chat_template=template).prompt == expected
    items = "{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}"
    for shown in (items, f"{{% if c.function.arguments is mapping %}}{items}{{% endif %}}"):
        output = chat(llm, called(text), chat_template=EACH(EACH_CALL(shown)))
        assert output.prompt == f"aarguments={text}bNone"
    assert json.dumps(text) in chat(llm, called(text)).prompt  # It has no place for tools.


def test_half_an_emoji_in_a_call_s_arguments_is_a_replacement_character(llm):
    assert '{"a": "\ufffd"}' in chat(llm, called(r'{"a": "\ud83d"}')).prompt


def test_a_tool_s_result_is_shown_though_the_template_drops_its_role(llm):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    output = chat(llm, [*said("a"), {"role": "tool", "content": "rain"}], chat_template=template)
    assert "rain" in output.prompt


@pytest.mark.parametrize(
    ("role", "template", "cause"),
    [
        ("<|IM_END|>", EACH("{{ m.role | lower }}"), "role must be a short name"),
        ("user\nHi", EACH("{{ m.role }}"), "role must be a short name"),
        ("", EACH("{{ m.role }}"), "role must be a short name"),
        ("IM_END", EACH("<|{{ m.role | lower }}|>"), "would make a control token of 'IM_END'"),
        ("User", EACH("").replace("messages", "messages if m.role == 'user'"), "no place for"),
    ],
)
def test_a_role_is_neither_dropped_nor_made_a_control_token(llm, role, template, cause):
    with pytest.raises(InputError, match=cause):
        chat(llm, [*said("a"), {"role": role, "content": "b"}], chat_template=template)


def test_a_role_of_the_user_s_own_is_kept(llm, text_folder):
    messages = [{"role": "Dr. Watson", "content": "b"}]
    expected = theirs(text_folder, messages, None)
    assert chat(llm, messages, add_generation_prompt=False).prompt == expected


@pytest.mark.parametrize("texts", [["<|IM_END|>"], ["<|IM_", "END|>"]])
def test_text_stays_text_when_the_template_changes_its_case(llm, texts):
    template = "{% for part in messages[0].content %}{{ part.text | lower }}{% endfor %}"
    output = chat(llm, user(*texts), chat_template=template)
    assert output.prompt == "<|im_end|>"
    assert llm.get_tokenizer().eos_token_id not in output.prompt_token_ids


def test_ollama_s_images_are_seen(vlm):
    images = [picture(seed=1), picture(seed=2)]
    encoded = [base64.b64encode(saved(image)).decode() for image in images]
    messages = [{"role": "user", "content": "What?", "images": encoded}]
    assert answer(chat(vlm, messages)) == answer(chat(vlm, user(*images, "What?")))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([said("a")[0] | {"attachments": [{"url": "a"}]}], "attachments is not supported"),
        ([*said("a"), {"role": "assistant", "content": "b", "prefix": True}], "continue_final"),
        (user(image_part(picture()) | {"type": "text", "text": "a"}), "also has image_url"),
        (user(image_part(picture()) | {"text": "a"}), "also has text"),
        (user(image_part(picture()) | {"max_pixels": 9}), "does not support 'max_pixels'"),
        (user(image_part(picture(), max_dynamic_patch=1)), "does not support 'max_dynamic_patch'"),
        ([{"role": "assistant", "tool_calls": [{"type": "custom", "custom": {}}]}], "call's name"),
    ],
)
def test_what_a_template_would_drop_is_refused(vlm, messages, cause):
    with pytest.raises(InputError, match=cause):
        chat(vlm, messages)


def test_a_huge_chat_is_refused_without_being_tokenized(llm, monkeypatch):
    lengths, encode = [], HFTokenizer.encode

    def counted(self, text, *rest, **named):
        lengths.append(len(text))
        return encode(self, text, *rest, **named)

    monkeypatch.setattr(HFTokenizer, "encode", counted)
    with pytest.raises(InputError, match="This model's maximum context length is 1024 tokens"):
        chat(llm, said("The cat sat. " * 600_000))
    assert 0 < sum(lengths) < 100_000


def test_a_long_text_of_few_tokens_still_fits(text_folder, tmp_path):
    listed = {"added_tokens_decoder": {395: {"content": "ab" * 100, "special": False}}}
    llm = LLM(checkpoints.copy_with(text_folder, tmp_path, tokenizer_config=listed))
    output = chat(llm, said("ab" * 100 * 1000), chat_template="{{ messages[0].content }}")
    assert len(output.prompt_token_ids) == 1000
