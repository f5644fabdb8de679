"""What a family in another package is made from. docs/adding-a-model.md shows how."""

from foveal.backends.ops import Matrix, Ops, Tensor
from foveal.hub.settings import Settings
from foveal.media.videos import Video
from foveal.media.views import Normalization, View
from foveal.models.base import Family, Model
from foveal.models.decoders.transformer import Transformer
from foveal.models.files import ModelFiles
from foveal.models.processor import Item, Placeholder, Processor
from foveal.models.towers.clip import Clip, Siglip
from foveal.weights.source import Weights

__all__ = [
    "Clip",
    "Family",
    "Item",
    "Matrix",
    "Model",
    "ModelFiles",
    "Normalization",
    "Ops",
    "Placeholder",
    "Processor",
    "Settings",
    "Siglip",
    "Tensor",
    "Transformer",
    "Video",
    "View",
    "Weights",
]
