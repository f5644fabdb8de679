"""Mistral's layout against mistral-common, and other tokenizers against transformers."""

import shutil
import sys

import pytest
import tokenizers
import transformers
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers.integrations.mistral.tokenizer import MistralConverter

from foveal import LLM, InputError, ModelError
from foveal.hub.settings import Settings
from foveal.models.files import ModelFiles
from foveal.models.pixtral.processor import PixtralProcessor
from foveal.models.towers.pixtral import PIXTRAL_DEFAULTS
from foveal.options import EngineOptions
from foveal.prompts.chat import ChatOptions
from foveal.prompts.multimodal.media import PromptMedia
from foveal.prompts.processor import PromptProcessor
from foveal.prompts.tokenizer import load_tokenizer
from support import checkpoints
from support.families.pixtral import TEKKEN, encode_chat
from support.helpers import answer, chat, generate, picture, user
from support.random_checkpoint import save_tokenizer, sentencepiece_tokenizer, write_json

AWKWARD = "It's 'The' iPhoneX's 2024 naïve 東京🙂 [INST] a/b\n\n/c  \r\n\tDone <s>"
TOOL = {"type": "function", "function": {"name": "rain", "description": "[IMG]", "parameters": {}}}
CALL = {
    "id": "abcDEF123",
    "type": "function",
    "function": {"name": "rain", "arguments": '{"a": 1}'},
}
SYSTEM, REPLY = (
    {"role": "system", "content": "Be brief."},
    {"role": "assistant", "content": "A cat "},
)


@pytest.fixture(scope="module")
def theirs():
    return MistralTokenizer.from_file(str(TEKKEN))


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    """Pixtral's real tokenizer, and its processor at the real size."""
    folder = tmp_path_factory.mktemp("tekken")
    shutil.copy(TEKKEN, folder / "tekken.json")
    tokenizer, vision = load_tokenizer(folder), Settings(PIXTRAL_DEFAULTS, "")
    processor = PixtralProcessor(ModelFiles(Settings({}, ""), folder, tokenizer), vision)
    media = PromptMedia(processor, tokenizer, 5120, EngineOptions(""))
    return PromptProcessor(tokenizer, media, len(tokenizer), 128_000)


@pytest.mark.parametrize(
    ("messages", "keywords"),
    [
        (user(AWKWARD), {}),
        (user("First text,", "more", picture(1920, 511)), {}),
        ([SYSTEM, *user(picture(), "a", picture(9, 2000)), REPLY, *user("b", picture(1, 1))], {}),
        ([SYSTEM, *user(picture(), "a"), REPLY], {"continue_final_message": True}),
        (
            [
                *user("a"),
                {"role": "assistant", "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": CALL["id"], "content": "wet"},
            ],
            {"tools": [TOOL]},
        ),
    ],
)
def test_a_chat_gets_mistral_common_s_tokens_and_pixels(ours, theirs, messages, keywords):
    expected = encode_chat(theirs, messages, **keywords)
    options = ChatOptions(
        add_generation_prompt="continue_final_message" not in keywords, **keywords
    )
    prompt = ours.from_chat(messages, options)
    assert prompt.token_ids == expected.tokens
    for span, image in zip(prompt.media, expected.images, strict=True):
        assert abs(span.item.views[0].patches(1) - image.reshape(3, -1).T).max() < 1e-4


def test_a_raw_prompt_parses_tekken_s_control_tokens(ours, theirs):
    expected = encode_chat(theirs, user(picture(), "What?")).tokens
    for start in ("", "<s>"):
        prompt = {
            "prompt": f"{start}[INST][IMG]What?[/INST]",
            "multi_modal_data": {"image": picture()},
        }
        assert ours.from_prompt(prompt).token_ids == expected


def test_tekken_has_the_methods_that_scripts_call(ours, theirs):
    tokenizer = ours.tokenizer
    ids = tokenizer.apply_chat_template(user(AWKWARD), add_generation_prompt=True)
    assert ids == encode_chat(theirs, user(AWKWARD)).tokens
    assert tokenizer.decode([*ids, 200_000], skip_special_tokens=True) == AWKWARD
    assert tokenizer.convert_tokens_to_ids(["[IMG_END]", " cat"]) == [
        13,
        tokenizer.encode(" cat")[1],
    ]
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id) == (1, 2, 11)
    own = ChatOptions(chat_template="[INST]{{ messages[0].content }}[/INST]")
    assert ours.from_chat(user(AWKWARD), own).token_ids == ids


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([*user("a"), REPLY], {}, "mistral-common refuses"),
        ([{"role": "robot", "content": "a"}], {}, "mistral-common refuses"),
        (user("\ud800"), {}, "lone surrogate"),
        (user("a"), {"template_kwargs": {"mood": 1}}, "no chat template"),
    ],
)
def test_a_conversation_that_tekken_cannot_hold_is_refused(ours, messages, options, cause):
    with pytest.raises(InputError, match=cause):
        ours.from_chat(messages, ChatOptions(**options))


def test_a_converted_tekken_with_the_wrong_pattern_still_splits_as_tekken(theirs, tmp_path):
    converted = MistralConverter(str(TEKKEN)).converted()
    converted.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    converted.save(str(tmp_path / "tokenizer.json"))
    text = AWKWARD.replace("[INST]", "").replace("<s>", "")
    expected = theirs.instruct_tokenizer.tokenizer.encode(text, bos=False, eos=False)
    assert converted.encode(text, add_special_tokens=False).ids != expected
    assert load_tokenizer(tmp_path).encode(text, add_special_tokens=False) == expected


@pytest.mark.parametrize("model_type", ["llama", "mistral", "llava"])
@pytest.mark.parametrize("config", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_s_tokenizer_marks_spaces_as_transformers_does(tmp_path, model_type, config):
    backend = sentencepiece_tokenizer(["<unk>", "<s>", "</s>"])
    save_tokenizer(
        tmp_path, backend, True, tokenizer_class="LlamaTokenizer", bos_token="<s>", **config
    )
    write_json(tmp_path / "config.json", {"model_type": model_type})
    ours, theirs = load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("the cat</s>the", " the  cat</s> the\n", AWKWARD):
        assert ours.encode(text) == theirs.encode(text)


@pytest.fixture
def both_layouts(family, tmp_path):
    folder = family("pixtral-mistral").folder
    return checkpoints.copy_with(folder / "hf", checkpoints.copy_with(folder, tmp_path))


def test_the_formats_choose_between_the_layouts_in_one_folder(family, both_layouts):
    mistral = dict.fromkeys(("tokenizer_mode", "config_format", "load_format"), "mistral")
    for options, name in [
        ({}, "pixtral-hf"),
        ({"load_format": "mistral"}, "pixtral-hf"),
        (mistral, "pixtral-mistral"),
    ]:
        ours, expected = LLM(both_layouts, **options), LLM(family(name).folder)
        assert answer(chat(ours, user(picture(), "x"))) == answer(
            chat(expected, user(picture(), "x"))
        )


@pytest.mark.parametrize(
    ("option", "file"),
    [
        ("tokenizer_mode", "tekken.json"),
        ("config_format", "params.json"),
        ("load_format", "consolidated"),
    ],
)
def test_a_format_whose_file_is_missing_is_refused(family, option, file):
    with pytest.raises(ModelError, match=f"has no {file}"):
        LLM(family("pixtral-hf").folder, **{option: "mistral"})
    with pytest.raises(InputError, match=f"{option}='ggml' is not supported"):
        LLM(family("pixtral-hf").folder, **{option: "ggml"})


def test_mistral_s_layout_serves_a_text_model_too(family, tmp_path):
    folder = checkpoints.copy_with(
        family("pixtral-mistral").folder, tmp_path, params={"vision_encoder": None}
    )
    tensors = checkpoints.load_file(folder / "consolidated.safetensors")
    text = {name: values.clone() for name, values in tensors.items() if "vision" not in name}
    checkpoints.save_file(text, folder / "consolidated.safetensors")
    assert answer(generate(LLM(folder), "cat")) == answer(
        generate(LLM(family("pixtral-mistral").folder), "cat")
    )


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"moe": {"num_experts": 8}}, "params.json: moe="),
        ({"dim": None}, "dim is missing"),
        ({"vision_encoder": {"mm_projector_id": "patch_merge"}}, "mm_projector_id"),
    ],
)
def test_params_that_we_do_not_implement_are_refused(family, tmp_path, params, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(checkpoints.copy_with(family("pixtral-mistral").folder, tmp_path, params=params))


def test_tekken_without_its_extra_says_so(family, monkeypatch):
    monkeypatch.setitem(sys.modules, "mistral_common.tokens.tokenizers.base", None)
    with pytest.raises(ModelError, match="the extra `mistral`"):
        LLM(family("pixtral-mistral").folder)
