"""Tokenizers and templates in the layouts that transformers reads, against transformers."""

import json
import random

import pytest
import transformers
from tokenizers import AddedToken

from foveal import LLM, InputError, ModelError, cli
from foveal.prompts.tokenizer import load_tokenizer
from support import checkpoints
from support.helpers import chat, picture, user
from support.random_checkpoint import (
    byte_level_tokenizer,
    save_tokenizer,
    sentencepiece_tokenizer,
    write_json,
)

SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<a>", "<b>"]
# Among the candidates are a plain word of the vocabulary, and tokens that it lacks.
CANDIDATES = [*SPECIAL, "at", "<new>", "<newer>"]
NAMES = ["bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "image_token"]
CLASSES = {
    byte_level_tokenizer: ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer"],
    sentencepiece_tokenizer: ["LlamaTokenizer", "GemmaTokenizer"],
}
MODEL_TYPES = {
    byte_level_tokenizer: ["llama", "mistral", "qwen2", "qwen3", "llava", "idefics3"],
    sentencepiece_tokenizer: ["llama", "mistral", "gemma2", "llava"],
}
TEXTS = [
    "The cat  sat 2024's\n\n  7 cafe\u0301 東京",
    " the "
    + " cat ".join([*CANDIDATES, "<plain>", "<image>", "<late>", "<mask>", "<bos>"])
    + "the",
    "".join(CANDIDATES),
]
TOOLS = [{"type": "function", "function": {"name": "rain"}}]


def template(label):
    tokens = "".join(f"{{{{ {name} }}}}|" for name in NAMES)
    return f"{label} {tokens}{{{{ messages[0].content }}}}{{{{ tools | tojson }}}}\n"


def write_tokens(folder, draw):
    """Returns the tokenizer's config."""
    make = draw.choice(list(CLASSES))
    backend = make(SPECIAL)
    backend.add_tokens([AddedToken("<plain>", normalized=False)])
    model_type = draw.choice(MODEL_TYPES[make])
    write_json(folder / "config.json", {"model_type": model_type})
    kind = draw.choice([*CLASSES[make], "PreTrainedTokenizer", None])
    config = (
        {"tokenizer_class": kind + "Fast" * (kind[0] == "P" or draw.randrange(2))} if kind else {}
    )
    for name in ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy"):
        config |= {name: draw.random() < 0.5} if draw.random() < 0.4 else {}
    save_tokenizer(folder, backend, draw.random() < 0.5, bos_token="<s>")
    is_byte_level_class = kind in ("GPT2Tokenizer", "Qwen2Tokenizer")
    if is_byte_level_class and model_type not in ("mistral", "llava") and draw.random() < 0.4:
        (folder / "tokenizer.json").unlink()
        backend.model.save(str(folder))

    def flags():
        return {flag: draw.random() < 0.3 for flag in ("lstrip", "rstrip", "normalized")}

    # A token with two names has one set of flags. A plain listing of it would undo `normalized`,
    # and the tokenizers library then decodes it with a stale spelling.
    own_flags = {text: flags() | {"normalized": False} for text in CANDIDATES}

    def names(**marks):
        texts = {name: draw.choice(CANDIDATES) for name in NAMES[:-1] if draw.random() < 0.4}
        dressed = {name: {"content": t, **own_flags[t], **marks} for name, t in texts.items()}
        image = {"image_token": draw.choice(["<plain>", "<image>"])}
        extra = {"additional_special_tokens": draw.sample(CANDIDATES, 2)}
        return (
            (dressed if are_dressed else texts)
            | draw.choice([{}, image])
            | draw.choice([{}, extra])
        )

    are_dressed = draw.random() < 0.5
    added = {id_: token.content for id_, token in backend.get_added_tokens_decoder().items()}
    added[backend.get_vocab_size()] = "<late>"
    if draw.random() < 0.5:
        config["added_tokens_decoder"] = {
            id_: {"content": text, "special": text in SPECIAL[:-1], **flags()}
            for id_, text in added.items()
        }
    if draw.random() < 0.6:
        write_json(folder / "special_tokens_map.json", names())
    if draw.random() < 0.5:
        write_json(folder / "added_tokens.json", {text: id_ for id_, text in added.items()})
    return config | names(__type="AddedToken", special=True)


def write_templates(folder, draw, for_processor=False):
    """Returns the entry for the tokenizer's config."""
    if draw.random() < 0.5:
        (folder / "chat_template.jinja").write_text(template("file"))
    has_json = draw.random() < 0.4
    if has_json:
        write_json(folder / "chat_template.json", {"chat_template": template("json")})
    if not (has_json and for_processor) and draw.random() < 0.4:  # A processor refuses the two.
        (folder / "additional_chat_templates").mkdir()
        for name in draw.sample(["tool_use", "rag"], draw.choice([1, 2])):
            (folder / "additional_chat_templates" / f"{name}.jinja").write_text(template(name))
    listed = [{"name": n, "template": template(f"listed {n}")} for n in ("default", "tool_use")]
    by_name = {entry["name"]: entry["template"] for entry in listed}
    return {"chat_template": draw.choice([template("config"), listed, listed[1:], by_name])}


def outcome(tokenizer, **keywords):
    try:
        return tokenizer.apply_chat_template(
            [{"role": "user", "content": " the cat"}], tokenize=False, **keywords
        )
    except ValueError:
        return "refused"


@pytest.mark.parametrize("seed", range(300))
def test_a_folder_gives_the_ids_and_the_prompts_of_transformers(tmp_path, seed):
    draw = random.Random(seed)
    config = write_tokens(tmp_path, draw) | write_templates(tmp_path, draw)
    write_json(tmp_path / "tokenizer_config.json", config)
    ours, theirs = load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        assert getattr(ours, name) == getattr(theirs, name)
    for text in TEXTS:
        assert (ids := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(ids) == theirs.decode(ids)
    named = theirs.chat_template if isinstance(theirs.chat_template, dict) else ()
    for keywords in ({}, {"tools": TOOLS}, *({"chat_template": name} for name in named)):
        assert outcome(ours, **keywords) == outcome(theirs, **keywords)


@pytest.mark.parametrize("seed", range(24))
def test_a_vision_model_takes_its_processor_s_template(vision_folder, tmp_path, seed):
    draw = random.Random(seed)
    folder = checkpoints.copy_with(vision_folder, tmp_path)
    (folder / "chat_template.json").unlink()
    own = {"chat_template": draw.choice([template("processor"), None, None])}
    config = write_templates(folder, draw, for_processor=True)
    checkpoints.copy_with(folder, folder, tokenizer_config=config, processor_config=own)
    found, _ = transformers.Idefics3Processor.get_processor_dict(folder)
    theirs = (
        found.get("chat_template")
        or transformers.AutoTokenizer.from_pretrained(folder).chat_template
    )
    assert load_tokenizer(folder).templates == (
        theirs if isinstance(theirs, dict) else {"default": theirs}
    )


def test_a_chat_uses_tokens_and_templates_from_the_older_and_the_newer_files(text_folder, tmp_path):
    folder = checkpoints.copy_with(text_folder, tmp_path / "model")
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    names = {"bos_token": "<|im_start|>", "eos_token": {"content": "<|im_end|>"}}
    write_json(folder / "special_tokens_map.json", names)
    (folder / "chat_template.jinja").write_text(template("plain"))
    (folder / "additional_chat_templates").mkdir()
    for name in ("tool_use", "rag"):
        (folder / "additional_chat_templates" / f"{name}.jinja").write_text(template(name))
    assert cli.main(["quantize", str(folder), str(tmp_path / "nf4")]) == 0
    theirs, said = (
        transformers.AutoTokenizer.from_pretrained(folder),
        [{"role": "user", "content": "a"}],
    )
    for llm in (LLM(folder), LLM(tmp_path / "nf4")):
        for keywords in ({}, {"tools": TOOLS}, {"chat_template": "rag"}):
            expected = theirs.apply_chat_template(said, **keywords)["input_ids"]
            assert chat(llm, said, **keywords).prompt_token_ids == expected
    assert chat(LLM(folder, chat_template="rag"), said, tools=TOOLS).prompt.startswith(
        "rag <|im_start|>"
    )
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="name one of rag, tool_use"):
        chat(LLM(folder), said)


def test_a_template_in_the_processor_s_config_places_an_image(vision_folder, tmp_path, vlm):
    own = json.loads((vision_folder / "chat_template.json").read_text())
    folder = checkpoints.copy_with(vision_folder, tmp_path, processor_config=own)
    (folder / "chat_template.json").unlink()
    messages = user(picture(), "What?")
    assert chat(LLM(folder), messages).prompt_token_ids == chat(vlm, messages).prompt_token_ids


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer_config": {"chat_template": [1]}}, "chat_template holds no templates"),
        ({"special_tokens_map": {"bos_token": {"text": "a"}}}, "lists a token that cannot be read"),
    ],
)
def test_a_damaged_list_is_refused(text_folder, tmp_path, files, cause):
    with pytest.raises(ModelError, match=cause):
        load_tokenizer(checkpoints.copy_with(text_folder, tmp_path, **files))
