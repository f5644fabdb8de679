"""What a family in another package is made from. docs/adding-a-model.md shows how."""

from foveal.backends.ops import Matrix, Ops, Scoring, Tensor
from foveal.hub.settings import Settings
from foveal.layers.attention import CausalAttention, Patches, TowerAttention
from foveal.layers.block import Block, CacheSpec, Step
from foveal.layers.mlp import MLP, GatedMLP
from foveal.layers.norm import LayerNorm, RMSNorm
from foveal.layers.tower import TowerBlock, TowerConfig
from foveal.media.spectrogram import Spectrogram
from foveal.media.videos import Video
from foveal.media.views import Normalization, View
from foveal.models.base import Family, Model, TokenInput
from foveal.models.decoders.architecture import Architecture
from foveal.models.decoders.transformer import Transformer
from foveal.models.files import ModelFiles
from foveal.models.ocr_recipe import OcrRecipe
from foveal.models.processor import Item, Placeholder, Processor
from foveal.models.speech_recipe import SpeechRecipe
from foveal.models.towers.clip import Clip, Siglip
from foveal.models.towers.pixtral import Pixtral
from foveal.weights.precision import Role
from foveal.weights.source import Heads, Weights

__all__ = [
    "MLP",
    "Architecture",
    "Block",
    "CacheSpec",
    "CausalAttention",
    "Clip",
    "Family",
    "GatedMLP",
    "Heads",
    "Item",
    "LayerNorm",
    "Matrix",
    "Model",
    "ModelFiles",
    "Normalization",
    "OcrRecipe",
    "Ops",
    "Patches",
    "Pixtral",
    "Placeholder",
    "Processor",
    "RMSNorm",
    "Role",
    "Scoring",
    "Settings",
    "Siglip",
    "Spectrogram",
    "SpeechRecipe",
    "Step",
    "Tensor",
    "TokenInput",
    "TowerAttention",
    "TowerBlock",
    "TowerConfig",
    "Transformer",
    "Video",
    "View",
    "Weights",
]
