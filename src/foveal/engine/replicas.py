"""Opens an engine for each replica."""

from foveal.engine.engine import Engine
from foveal.engine.overlapping import OverlappingEngine
from foveal.engine.startup import start
from foveal.options import EngineOptions


def open_engines(options: EngineOptions) -> list[Engine]:
    return [
        OverlappingEngine(parts) if parts.overlaps else Engine(parts) for parts in start(options)
    ]
