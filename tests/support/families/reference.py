"""transformers as an oracle, and the form that the other oracles take after it."""

from typing import NamedTuple

import torch
import transformers

from foveal.verify.reference import load_processor


class Inputs(NamedTuple):
    ids: list[int]
    patches: list  # For each view, [patch, value] in the order of `View.patches`.
    tensors: dict


def as_patches(pixels, size):
    """From [channel, height, width]."""
    return torch.nn.functional.unfold(torch.as_tensor(pixels).float(), size, stride=size).T.numpy()


def their_messages(messages):
    def part(ours):
        return {"type": "image", "image": ours["image_pil"]} if "image_pil" in ours else ours

    return [
        m if isinstance(m["content"], str) else m | {"content": [*map(part, m["content"])]}
        for m in messages
    ]


class TransformersReference:
    def __init__(self, folder):
        self.folder = folder
        self.config = transformers.AutoConfig.from_pretrained(folder)
        self.processor = load_processor(folder)

    def model(self, dtype=torch.float32):
        architecture = getattr(transformers, self.config.architectures[0])
        return architecture.from_pretrained(self.folder, dtype=dtype, attn_implementation="eager")

    def prepare(self, messages, **options):
        tensors = dict(
            self.processor.apply_chat_template(
                their_messages(messages),
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                **({"processor_kwargs": options} if options else {}),
            )
        )
        tensors.pop("attention_mask")
        return Inputs(tensors.pop("input_ids")[0].tolist(), self._patches(tensors), tensors)

    def logprobs(self, inputs, answer, dtype=torch.float32):
        """[position, token], when fed the prompt and all but the last token of the answer."""
        ids, tensors = torch.tensor([inputs.ids + answer[:-1]]), dict(inputs.tensors)
        if (kinds := tensors.get("mm_token_type_ids")) is not None:
            tensors["mm_token_type_ids"] = torch.nn.functional.pad(kinds, (0, len(answer) - 1))
        with torch.no_grad():
            logits = self.model(dtype)(input_ids=ids, **tensors).logits
        return logits[0].float().log_softmax(-1).numpy()

    def embeddings(self, inputs):
        """For each image, [token, width]."""
        tensors = {k: v for k, v in inputs.tensors.items() if k != "mm_token_type_ids"}
        with torch.no_grad():
            return list(self.model().get_image_features(**tensors).pooler_output)

    def _patches(self, tensors):
        if "pixel_values" not in tensors:
            return []
        pixels, size = tensors["pixel_values"], self.config.vision_config.patch_size
        if "image_grid_thw" in tensors:  # These come in squares of 2x2 patches.
            grids = tensors["image_grid_thw"]
            images = zip(pixels.split(grids.prod(1).tolist()), grids.tolist(), strict=True)
            return [
                image.reshape(h // 2, w // 2, 2, 2, -1).transpose(1, 2).flatten(0, 3).numpy()
                for image, (_, h, w) in images
            ]
        views = pixels.flatten(0, -4)
        sizes = tensors.get("image_sizes", [views.shape[2:]] * len(views))
        return [
            as_patches(view[:, :h, :w], size) for view, (h, w) in zip(views, sizes, strict=True)
        ]
