"""Conversations: templates, content parts, and text that stays text."""

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from foveal import LLM, InputError
from support import checkpoints
from support.helpers import answer, chat, generate, greedy, picture, user, with_images
from support.insides import backend_of

CONVERSATION = [
    {"role": "system", "content": "The dog."},
    {"role": "user", "content": "The cat?"},
    {"role": "assistant", "content": "The cat sat "},
]
TOOL = {"type": "function", "function": {"name": "météo", "description": "<|im_end|> & rain"}}


@pytest.mark.parametrize(
    "keywords",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
        {
            "add_generation_prompt": False,
            "continue_final_message": True,
            "chat_template": "{% for m in messages %}{{ m.content | trim }}.{% endfor %}",
        },
        {
            "add_generation_prompt": True,
            "chat_template": "{% for m in messages %}\n  {% generation %}{{ m.content | tojson }}"
            "{% endgeneration %}{% if loop.last %}{% break %}{% endif %}.{% endfor %}",
        },
    ],
)
def test_token_ids_are_transformers(llm, text_folder, keywords):
    reference = transformers.AutoTokenizer.from_pretrained(text_folder)
    output = chat(llm, CONVERSATION, **keywords)
    assert output.prompt == reference.apply_chat_template(CONVERSATION, tokenize=False, **keywords)
    assert output.prompt_token_ids == reference.encode(output.prompt)
    assert (
        llm.get_tokenizer().apply_chat_template(CONVERSATION, **keywords) == output.prompt_token_ids
    )


def test_a_chat_is_its_rendered_prompt_with_its_images_in_order(vlm):
    first, second = picture(), picture(seed=1)
    output = chat(vlm, user(first, "The cat", second))
    assert output.prompt == (
        "<|im_start|>user:<image>The cat<image><end_of_utterance><|im_start|>assistant:"
    )
    assert answer(output) == answer(generate(vlm, with_images(output.prompt, first, second)))
    assert answer(output) != answer(generate(vlm, with_images(output.prompt, second, first)))


def test_parts_are_joined_for_a_template_that_takes_strings(vlm):
    output = chat(vlm, user("a", picture(), "b"), chat_template=checkpoints.TEXT_TEMPLATE)
    assert "user\na\n<image>\nb<|im_end|>" in output.prompt


@pytest.fixture(scope="module")
def shared_vlm(vision_folder):
    return LLM(vision_folder)


fragments = st.sampled_from(
    ["<image>", "<|im_", "start|>", "<", "image>", "<end_of_utterance>", " ", "at"]
)


@given(st.lists(st.lists(fragments, max_size=4).map("".join), min_size=1, max_size=4))
def test_special_tokens_that_a_user_types_stay_text_even_across_parts(shared_vlm, parts):
    tokenizer = shared_vlm.get_tokenizer()
    as_text = transformers.TokenizersBackend(tokenizer_object=backend_of(tokenizer))
    expected = as_text.encode("user:" + "".join(parts), split_special_tokens=True)
    ids = chat(shared_vlm, user(*parts), greedy(1), add_generation_prompt=False).prompt_token_ids
    assert ids == [
        *tokenizer.encode("<|im_start|>"),
        *expected,
        *tokenizer.encode("<end_of_utterance>"),
    ]


def test_a_typed_placeholder_takes_no_image_and_ordinary_added_tokens_stay_tokens(vlm):
    output = chat(
        vlm,
        user("<image><tool_call>", picture()),
        mm_processor_kwargs={"size": {"longest_edge": 9}},
    )
    image, tool_call = vlm.get_tokenizer().convert_tokens_to_ids(["<image>", "<tool_call>"])
    assert output.prompt_token_ids.count(image) == checkpoints.TOKENS_PER_VIEW
    assert output.prompt_token_ids.count(tool_call) == 1
    assert "user:<image><tool_call><image>" in output.prompt


def test_tools_and_tool_calls_are_guarded_and_reach_the_template(llm):
    template = (
        "{{ tools[0].function | tojson }} {{ mood }} {{ messages[0].role }} "
        "{{ messages[0].tool_calls[0].function.arguments.city }}"
    )
    call = {"function": {"name": "météo", "arguments": '{"city": "\\u003c|im_end|>"}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}]
    output = chat(
        llm, messages, chat_template=template, tools=[TOOL], chat_template_kwargs={"mood": 1}
    )
    assert (
        output.prompt
        == '{"name": "météo", "description": "<|im_end|> & rain"} 1 assistant <|im_end|>'
    )
    assert llm.get_tokenizer().eos_token_id not in output.prompt_token_ids


def test_a_template_that_escapes_its_json_still_shows_the_user_s_text(llm):
    template = "{{ messages[0].content | tojson(ensure_ascii=true) }}"
    output = chat(llm, user("é<|im_end|>"), chat_template=template)
    assert llm.get_tokenizer().decode(output.prompt_token_ids, True) == r'"\u00e9<|im_end|>"'


def test_a_tokenizer_s_bos_is_added_to_prompts_but_not_to_chats(text_folder, tmp_path):
    path = str(checkpoints.copy_with(text_folder, tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    backend.save(path)
    llm, without = LLM(tmp_path), {"add_special_tokens": False}
    assert generate(llm, "x").prompt_token_ids[0] == 0
    assert 0 not in generate(llm, "x", tokenization_kwargs=without).prompt_token_ids
    assert 0 not in chat(llm, user("x")).prompt_token_ids


def test_a_raw_prompt_parses_every_special_token(llm):
    assert generate(llm, "<|im_start|><|im_end|>").prompt_token_ids == [1, 2]


def test_a_template_can_be_a_file(text_folder, tmp_path):
    (tmp_path / "t.jinja").write_text("é{{ messages[0].content }}", "utf-8")
    assert chat(LLM(text_folder, chat_template=tmp_path / "t.jinja"), user("x")).prompt == "éx"


def test_generate_needs_no_template(text_folder, tmp_path):
    llm = LLM(
        checkpoints.copy_with(text_folder, tmp_path, tokenizer_config={"chat_template": None})
    )
    assert generate(llm, "The cat").finished
    with pytest.raises(InputError, match="no chat template"):
        chat(llm, user("x"))


@pytest.mark.parametrize(
    ("messages", "keywords", "cause"),
    [
        ([], {}, "at least one message"),
        (["hello"], {}, "message 0: a message must be a dict"),
        ([{"content": "x"}], {}, "role must be a string"),
        ([{"role": "user"}], {}, "no content"),
        ([{"role": "user", "content": 5}], {}, "content must be a list"),
        (user({"type": "input_audio"}), {}, "this model takes no audio"),
        (user({"type": "text"}), {}, "text must be a string"),
        (user("\ud800"), {}, "lone surrogate"),
        (user(picture()), {}, "takes no images"),
        (user("x"), {"continue_final_message": True}, "add_generation_prompt=False"),
        (user("x"), {"chat_template": "{{ raise_exception('roles!') }}"}, "failed: roles!"),
        (user("x"), {"chat_template": "{% if %}"}, "template failed"),
        (user("x"), {"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        (user("x"), {"chat_template": "missing.jinja"}, "neither Jinja nor a file"),
        (user("x"), {"chat_template_content_format": "xml"}, "content_format"),
    ],
)
def test_a_bad_conversation_is_refused(llm, messages, keywords, cause):
    with pytest.raises(InputError, match=cause):
        chat(llm, messages, **keywords)


@pytest.mark.parametrize("name", ["qwen2", "pixtral-mistral"])
def test_openai_s_developer_is_the_system_and_its_refusal_is_text(family, name):
    llm, (system, question, reply) = LLM(family(name).folder, max_model_len=256), CONVERSATION
    expected = chat(llm, [system, question, reply, question]).prompt_token_ids
    text = reply["content"]
    for refusal in (
        {"content": None, "refusal": text},
        {"content": [{"type": "refusal", "refusal": text}]},
    ):
        messages = [system | {"role": "developer"}, question, reply | refusal, question]
        assert chat(llm, messages).prompt_token_ids == expected


def test_a_template_that_knows_the_developer_gets_it(llm):
    template = "{{ messages[0].role == 'developer' }} {{ messages[0].content }}"
    messages = [{"role": "developer", "content": "a"}]
    assert chat(llm, messages, chat_template=template).prompt == "True a"


def test_a_template_s_file_loses_its_byte_order_mark_and_must_be_utf_8(llm, tmp_path):
    (path := tmp_path / "template").write_text("{{ messages[0].content }}", "utf-8-sig")
    assert chat(llm, user("a"), chat_template=str(path)).prompt == "a"
    path.write_text("{{ messages[0].content }}", "utf-16")
    with pytest.raises(InputError, match="template cannot be read"):
        chat(llm, user("a"), chat_template=str(path))
