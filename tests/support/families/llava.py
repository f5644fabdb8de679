import torch

from support import random_models
from support.checkpoints import SIZES, copy_with
from support.random_checkpoint import byte_level_tokenizer, save_tokenizer, write_json

TOWER = {
    "hidden_size": 54,
    "intermediate_size": 75,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "image_size": 42,
    "patch_size": 7,
}
INTERLEAVE_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else '\n' + part.text }}{% endfor %}<|im_end|>"
    "{% endfor %}<|im_start|>assistant\n"
)


def save_1_5(folder):
    return random_models.save_llava(folder, SIZES, TOWER)


def save_two_layers(folder):
    """The options that neither published model uses."""
    random_models.save_llava(
        folder,
        SIZES,
        TOWER,
        vision_feature_layer=[2, 0],
        vision_feature_select_strategy="full",
        projector_hidden_act="silu",
        multimodal_projector_bias=False,
        tie_word_embeddings=True,
    )
    padding = {
        "image_processor_type": "LlavaImageProcessor",
        "do_pad": True,
        "size": {"shortest_edge": 47},
    }
    return copy_with(folder, folder, preprocessor_config=padding)


def save_interleave(folder):
    tokenizer = byte_level_tokenizer([*random_models.CHATML_TOKENS, "<image>"])
    save_tokenizer(folder, tokenizer, tokenizer_class="Qwen2Tokenizer", eos_token="<|endoftext|>")
    write_json(folder / "chat_template.json", {"chat_template": INTERLEAVE_TEMPLATE})
    # As in the real one, the last pixels of each side go unused.
    size = {"height": 45, "width": 45}
    write_json(
        folder / "preprocessor_config.json",
        {"image_processor_type": "SiglipImageProcessor", "size": size},
    )
    write_json(
        folder / "processor_config.json", {"processor_class": "LlavaProcessor", "patch_size": 7}
    )
    config = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "image_token_index": tokenizer.token_to_id("<image>"),
        "text_config": SIZES
        | {"model_type": "qwen2", "rope_theta": 1e6, "tie_word_embeddings": True},
        "vision_config": TOWER
        | {"model_type": "siglip_vision_model", "image_size": 45, "vision_use_head": False},
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
    }
    return random_models.save_model(folder, config, torch.bfloat16)
