"""The interface of a family's processor, which turns media into an encoder's inputs and tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from foveal.errors import InputError
from foveal.media.resizing import Size
from foveal.media.videos import Video
from foveal.media.views import EncoderInput
from foveal.models.speech_recipe import SpeechRecipe
from foveal.utils import checks
from foveal.utils.arrays import Floats, Indices


@dataclass(frozen=True)
class Placeholder:
    """The text that stands for an item of media in a prompt."""

    text: str  # A prompt has this once for each item.
    slot: str = ""  # The token that takes an embedding, if it is not `text`.
    wrapped: str = ""  # What a chat message has for an item, if it is more than `text`.

    def __post_init__(self) -> None:
        object.__setattr__(self, "slot", self.slot or self.text)
        object.__setattr__(self, "wrapped", self.wrapped or self.text)


@dataclass(frozen=True)
class Item:
    """One item of media, ready for the model: its prompt tokens, and the views to encode."""

    # The layout, which replaces the placeholder. Each slot token in it takes one embedding.
    text: str
    views: tuple[EncoderInput, ...] = ()
    embeddings: Floats | None = None  # These replace the views, if the caller computed them.
    # M-RoPE positions, [token, axis], from the first slot to the last, and relative to the first.
    # The text after them continues from the largest. None means that they simply count up.
    positions: Indices | None = None
    # This goes before the text, with {} replaced by the item's number in the prompt.
    label: str = ""
    size: Size | None = None  # The resized size, if the first view is only a part of the image.
    original_size: Size | None = None  # The modality sets this, not the family.
    frames: int = 1
    omitted_frames: int = 0  # The modality sets this too.
    omitted_audio: bool = False  # And this, for a video with a soundtrack.
    seconds: float | None = None  # And this, the length of the sound that the model hears.

    @property
    def nbytes(self) -> int:
        held = [self.embeddings, self.positions, *self.views]
        return len(self.text) + sum(each.nbytes for each in held if each is not None)


class Processor:
    """Makes an item's views and its layout together, so the two cannot disagree.

    It needs the methods of each modality that it has a placeholder for. Start-up checks that.
    """

    placeholders: Mapping[str, Placeholder]  # By modality.
    template_variables: Mapping[str, Any] = {}  # Defaults for chat_template_kwargs.
    speech: SpeechRecipe | None = None  # For a model that can transcribe.
    # An encoder-decoder reads its one item by cross-attention, so the item takes no token.
    cross_attends = False

    def options(self, overrides: Mapping[str, Any]) -> Any:
        """Checks `mm_processor_kwargs`. The result's repr is part of every cache key."""
        return checks.mapping("mm_processor_kwargs", overrides, ())

    def process(self, image: Image.Image, options: Any) -> Item:
        """Turns an upright RGB image into its views and its layout."""
        raise NotImplementedError

    def dummy(self, options: Any, size: Size | None) -> Item:
        """Makes a cheap blank item for an image of this size, or with None for the costliest."""
        raise NotImplementedError

    def coarser(self, options: Any, level: int) -> Any:
        """Returns options for less detail. Level 1 is the least, and no higher one gives less."""
        return options

    def slots(self, modality: str, item: Item) -> int:
        return item.text.count(self.placeholders[modality].slot)

    def decoder_prompt(self, ids: list[int]) -> list[int]:
        """Adds what an encoder-decoder's prompt must have, and lacks."""
        return ids

    def from_embeddings(self, embeddings: Floats, extras: Mapping[str, Any], options: Any) -> Item:
        """Lays out precomputed embeddings. If they came in a dict, `extras` is the rest of it."""
        raise InputError("this model takes no embeddings in place of an image")

    def process_video(self, video: Video, options: Any) -> Item:
        raise NotImplementedError

    def dummy_video(self, options: Any, size: Size, frames: int) -> Item:
        """Makes a cheap blank item for a video of this many frames of this size."""
        raise NotImplementedError

    def process_audio(self, samples: Floats, options: Any) -> Item:
        """Takes one channel at 16 kHz."""
        raise NotImplementedError

    def dummy_audio(self, options: Any, length: int | None) -> Item:
        """Makes a cheap blank item for this many samples, or with None for a full window."""
        raise NotImplementedError


def read_extras(extras: Mapping[str, Any], key: str, meaning: str, count: int) -> list[int] | None:
    """Returns the `count` integers under `key` in a dict of embeddings, or None without it."""
    given = checks.mapping("a dict of image embeddings", extras, ("image_embeds", key))
    if key not in given:
        return None
    if len(numbers := checks.items(key, given[key])) != count:
        raise InputError(f"{key} must give {meaning}")
    return [checks.integer(key, n, low=1) for n in numbers]


def require_count(embeddings: Floats, expected: int, taker: str, remedy: str = "") -> None:
    if len(embeddings) != expected:
        problem = f"it has {len(embeddings)} embeddings, but {taker} takes {expected}"
        raise InputError(f"{problem}. {remedy}" if remedy else problem)
