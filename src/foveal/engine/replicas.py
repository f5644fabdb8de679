"""TEMPORARY."""

from foveal.engine import startup
from foveal.engine.engine import Engine
from foveal.options import EngineOptions
from foveal.worker.model_spec import ModelSpec


def open_engines(options: EngineOptions) -> list[Engine]:
    return startup.open_engines(ModelSpec.resolve(options))
