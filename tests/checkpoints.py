"""Small seeded checkpoints in the hub's layout, with shapes that no vector width divides."""

import json
import shutil

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
IMAGE_SPECIAL = [
    "<fake_token_around_image>",
    "<image>",
    "<end_of_utterance>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
CORPUS = "The cat sat on the mat.\n\nThen the dog came, and they ran in the rain. user assistant"
VOCABULARY = 397  # More than the tokenizer has, as in some real checkpoints.
TILE = 24
TOKENS_PER_VIEW = 9

TEXT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content + '<|im_end|>' }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VISION_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
TEXT_CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 78,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50_000,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def save_llama(folder, dtype=torch.bfloat16, shards=1, **changes):
    config = {"architectures": ["LlamaForCausalLM"], **TEXT_CONFIG, **changes}
    write_json(folder / "config.json", config)
    _save_tokenizer(folder, SPECIAL, TEXT_TEMPLATE)
    _save_weights(folder, transformers.LlamaForCausalLM, dtype, shards)
    return folder


def save_idefics3(folder):
    tokenizer = _save_tokenizer(folder, SPECIAL + IMAGE_SPECIAL, template=None)
    vision = {
        "hidden_size": 54,
        "intermediate_size": 75,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "image_size": TILE,
        "patch_size": 4,
    }
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "image_token_id": tokenizer.token_to_id("<image>"),
        "pad_token_id": 0,
        "text_config": TEXT_CONFIG,
        "vision_config": vision,
    }
    preprocessor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "size": {"longest_edge": 3 * TILE},
        "max_image_size": {"longest_edge": TILE},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.2, 0.3, 0.4],
    }
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", preprocessor)
    write_json(folder / "processor_config.json", {"image_seq_len": TOKENS_PER_VIEW})
    write_json(folder / "chat_template.json", {"chat_template": VISION_TEMPLATE})
    _save_weights(folder, transformers.Idefics3ForConditionalGeneration, torch.bfloat16, shards=1)
    return folder


def copy_with(source, folder, tensors=None, **files):
    """A copy whose tensors a function has changed, and whose JSON files have new entries."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    if tensors:
        weights = {k: v.clone() for k, v in load_file(source / "model.safetensors").items()}
        tensors(weights)
        save_file(weights, folder / "model.safetensors")
    for name, changes in files.items():
        path = folder / f"{name}.json"
        write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)
    return folder


def write_json(path, value):
    path.write_text(json.dumps(value))


def _save_tokenizer(folder, special, template):
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=340, special_tokens=special, initial_alphabet=byte_level.alphabet()
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_tokens(["<tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "GPT2Tokenizer",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": template,
    }
    write_json(folder / "tokenizer_config.json", config)
    return tokenizer


def _save_weights(folder, architecture, dtype, shards):
    config = transformers.AutoConfig.from_pretrained(folder)
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, parameter in architecture(config).named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            values *= 1.5 * parameter[0].numel() ** -0.5
        else:  # Norms of ones and biases of zeros would hide mistakes.
            values = 0.3 * values + name.endswith("weight")
        tensors[name] = values.to(dtype)
    if shards == 1:
        return save_file(tensors, folder / "model.safetensors")
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({k: v for k, v in tensors.items() if files[k] == file}, folder / file)
    return write_json(
        folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files}
    )
