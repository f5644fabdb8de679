"""The files of a checkpoint that a family's processor reads its settings from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from foveal.errors import ModelError
from foveal.hub.settings import MAX_SIZE, Settings
from foveal.media.views import Normalization
from foveal.weights.gguf.model import read_settings

CLIP_NORMALIZATION = Normalization(
    1 / 255, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
)
CENTRED_NORMALIZATION = Normalization(1 / 255, (0.5,) * 3, (0.5,) * 3)


class Vocabulary(Protocol):
    image_settings: Settings  # Only Tekken's file has these. They are empty for other tokenizers.

    def convert_ids_to_tokens(self, ids: int | Sequence[int]) -> Any: ...

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...


@dataclass(frozen=True)
class ModelFiles:
    config: Settings
    folder: Path
    tokenizer: Vocabulary

    @cached_property
    def processor(self) -> Settings:
        return read_settings(self.folder, "processor_config.json", required=False)

    @cached_property
    def preprocessor(self) -> Settings:
        """The image processor's settings. transformers 5 saves them in the processor's file."""
        nested = self.processor.section("image_processor")
        return nested if nested.values else read_settings(self.folder, "preprocessor_config.json")

    @cached_property
    def video_preprocessor(self) -> Settings:
        """The video processor's settings. They are empty if the checkpoint has none."""
        nested = self.processor.section("video_processor")
        name = "video_preprocessor_config.json"
        return nested if nested.values else read_settings(self.folder, name, required=False)

    def feature_extractor(self, fixed: Mapping[str, object]) -> Settings:
        """The settings for audio. Any that differs from its value in `fixed` is refused."""
        settings = self.processor.section("feature_extractor")
        if not settings.values:
            settings = read_settings(self.folder, "preprocessor_config.json", required=False)
        for key, value in fixed.items():
            settings.require(key, value)
        return settings

    @cached_property
    def generation(self) -> Settings:
        return read_settings(self.folder, "generation_config.json", required=False)

    def token(self, *keys: str, default: str) -> str:
        """The token whose id the config gives under one of these keys."""
        for key in keys:
            if self.config.values.get(key) is not None:
                id_ = self.config.get(key, 0)
                if not (
                    token := 0 <= id_ <= MAX_SIZE and self.tokenizer.convert_ids_to_tokens(id_)
                ):
                    raise ModelError(f"{self.config.origin}: the tokenizer lacks {key}, {id_}")
                return str(token)
        return default

    def normalization(
        self, default: Normalization, settings: Settings | None = None
    ) -> Normalization:
        settings = settings or self.preprocessor
        scale = settings.positive("rescale_factor", default.scale)
        mean = settings.numbers("image_mean", 3, default.mean)
        std = settings.factors("image_std", 3, default.std)
        if not settings.get("do_normalize", True):
            mean, std = (0, 0, 0), (1, 1, 1)
        return Normalization(scale if settings.get("do_rescale", True) else 1, mean, std)

    def resampling(self, default: Image.Resampling) -> Image.Resampling:
        self.preprocessor.require("resample", *map(int, Image.Resampling))
        return Image.Resampling(self.preprocessor.get("resample", int(default)))
