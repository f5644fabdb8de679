"""`foveal list`: the models on this machine."""

import argparse
import json
import sys

from foveal.cli.table import suggestions, table
from foveal.flags import Parser, add_engine_flags, engine_options
from foveal.hub.names import size_text

HEADINGS = ("NAME", "KIND", "TAKES", "SIZE", "MEMORY", "FITS", "FROM")


def parser() -> Parser:
    parser = Parser(
        "list",
        "[--all] [--json] [flags]",
        "Lists the models in the hub's cache, and those that Ollama and LM Studio have downloaded. "
        "MEMORY is what the weights take once they are loaded. The KV cache comes on top.",
    )
    parser.set_defaults(model="")
    parser.add_argument("--all", action="store_true", help="also say why others cannot run")
    parser.add_argument(
        "--json", action="store_true", help="print all of them, a line of JSON each"
    )
    add_engine_flags(parser, only=("download_dir", "device"))
    return parser


def run(arguments: argparse.Namespace) -> None:
    from foveal.hub.stores import stored_models
    from foveal.serving.description import describe
    from foveal.worker.weights_plan import machine_bytes

    options = engine_options(arguments)
    found = {model: describe(model, options) for model in stored_models(options.download_dir)}
    if arguments.json:
        for model, about in found.items():
            print(json.dumps(model._asdict() | about._asdict(), default=str))
        return
    rows = [
        (
            *(model.name, about.kind, ", ".join(_takes(about.modalities, about.kind))),
            *(size_text(model.size), size_text(about.memory), "yes" if about.fits else "no"),
            model.store,
        )
        for model, about in found.items()
        if not about.problem
    ]
    others = [(m.name, size_text(m.size), a.problem) for m, a in found.items() if a.problem]
    if rows:
        print(table([HEADINGS, *rows]))
    else:
        print("There is no model here that Foveal can run. `foveal pull NAME` downloads one:")
        print(suggestions((), machine_bytes(options)))
    if others and arguments.all:
        causes = [(name, size, problem.partition("\n")[0]) for name, size, problem in others]
        print(f"\n{table([('NAME', 'SIZE', 'WHY IT CANNOT RUN'), *causes])}")
    elif others:
        print(f"{len(others)} more cannot run here; --all says why.", file=sys.stderr)


def _takes(modalities: tuple[str, ...], kind: str) -> tuple[str, ...]:
    return modalities if kind == "transcription" else ("text", *modalities)
