"""vLLM's import paths. Each is another name of one of our modules, and has no file of its own.

Type checkers and editors know only the modules on the right, and `from foveal import LLM`.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

PATHS = {
    "foveal.engine.arg_utils": "foveal.engine_args",
    "foveal.engine.async_llm_engine": "foveal.async_llm",
    "foveal.engine.llm_engine": "foveal.llm_engine",
    "foveal.entrypoints.llm": "foveal.llm",
    "foveal.entrypoints.openai.api_server": "foveal.cli.api_server",
    "foveal.lora.request": "foveal.lora_request",
    "foveal.multimodal.utils": "foveal.image_utils",
    "foveal.utils.argparse_utils": "foveal.flags",
    "foveal.v1.engine.async_llm": "foveal.async_llm",
    "foveal.v1.engine.llm_engine": "foveal.llm_engine",
    "foveal.v1.metrics.reader": "foveal.serving.readings",
}
# The paths lead through these empty packages. `foveal.engine` and `foveal.utils` are real ones.
PACKAGES = {
    *("foveal.entrypoints", "foveal.entrypoints.openai", "foveal.lora", "foveal.multimodal"),
    *("foveal.v1", "foveal.v1.engine", "foveal.v1.metrics"),
}


class Importer:
    """The finder and loader of those paths, for `sys.meta_path`."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in PACKAGES:
            return ModuleSpec(name, None, is_package=True)
        return ModuleSpec(name, self) if name in PATHS else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(PATHS[module.__name__])

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        program = f"import runpy; runpy.run_module({PATHS[name]!r}, run_name='__main__')"
        return compile(program, name, "exec")
