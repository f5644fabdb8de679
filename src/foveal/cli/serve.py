"""`foveal serve`: an OpenAI-compatible server."""

import argparse

from foveal.cli.config_file import flags_from_file
from foveal.flags import (
    MODEL_HELP,
    Parser,
    add_engine_flags,
    add_flags,
    engine_options,
    options_from,
)
from foveal.server.options import ServerOptions


def parser() -> Parser:
    parser = Parser(
        "serve",
        "MODEL [flags]",
        "Serves a model through OpenAI's and Anthropic's APIs, with a playground at /.",
    )
    parser.set_defaults(public_media_only=True)
    parser.add_argument("name", metavar="MODEL", nargs="?", help=MODEL_HELP)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="flags in YAML; the command line wins")
    add_flags(parser, "server", ServerOptions)
    add_engine_flags(parser)
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    flags = parser()
    arguments = flags.parse(words)
    if arguments.name and arguments.model not in (None, arguments.name):
        flags.error("MODEL and --model disagree; --served-model-name sets its name in requests")
    if arguments.config:
        from_file = argparse.Namespace()
        for line, own in flags_from_file(arguments.config).items():
            flags.origin = f"{arguments.config}, line {line}: "
            flags.parse(own, from_file)
        flags.origin = ""
        arguments = flags.parse(words, from_file)
    arguments.model = arguments.name or arguments.model
    if not arguments.model:
        # A flag that takes several words would have swallowed the name.
        flags.error("MODEL is missing; put it before the flags")
    return arguments


def run(arguments: argparse.Namespace) -> None:
    flags = options_from(arguments, ServerOptions)
    engine = engine_options(arguments)

    from foveal.server.launch import serve

    serve(engine, flags)
