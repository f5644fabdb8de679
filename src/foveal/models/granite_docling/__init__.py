"""granite-docling v2: SigLIP over tiles, deepstack, and Granite. It writes DocLang."""

from foveal.models.base import Family
from foveal.models.decoders.transformer import NOT_HELD
from foveal.models.granite_docling.model import build
from foveal.models.granite_docling.processor import GraniteDoclingProcessor
from foveal.models.ocr_recipe import DOCLANG

FAMILY = Family(build, GraniteDoclingProcessor, not_held=NOT_HELD, ocr=DOCLANG)
