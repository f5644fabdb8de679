"""`foveal serve`: a server of models, with flags from its command line and a YAML file."""

import argparse
from copy import copy

from foveal.cli.serve_config import Lines, read_config
from foveal.errors import InputError
from foveal.flags import (
    MODEL_HELP,
    Parser,
    add_engine_flags,
    add_flags,
    engine_options,
    options_from,
)
from foveal.server.options import ModelOptions, ServerOptions


def parser() -> Parser:
    parser = Parser(
        "serve",
        "[MODEL ...] [flags]",
        "Serves models through OpenAI's, Anthropic's and Ollama's APIs, with a playground at /. "
        "With several, or with none named, each is loaded when a request asks for it.",
    )
    parser.set_defaults(public_media_only=True)
    parser.add_argument(
        "names",
        metavar="MODEL",
        nargs="*",
        default=(),
        help=f"{MODEL_HELP} (default: all on this machine)",
    )
    parser.add_argument("--model", help=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="flags in YAML; the command line wins")
    add_flags(parser, "server", ServerOptions)
    add_engine_flags(parser)
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    """The result's `models` has the same flags again for each model that is named."""
    flags = parser()
    given = flags.parse(words)
    if given.names and given.model and given.names != [given.model]:
        flags.error("MODEL and --model disagree; --served-model-name sets its name in requests")
    shared, listed = argparse.Namespace(model=None), []
    if given.config:
        config = read_config(given.config)
        _parse_lines(flags, given.config, config.flags, shared)
        listed = [_parse_model(given.config, lines, shared) for lines in config.models]
    named = [(own.model, own) for own in [shared] * (shared.model is not None) + listed]
    if names := given.names or [given.model] * (given.model is not None):
        named = [(name, dict(named).get(name, shared)) for name in names]
    # A flag that takes several words would have swallowed the name, perhaps as an API key.
    lists = [value for value in vars(given).values() if isinstance(value, list)]
    may_be_swallowed = any(each[1:] and each[-1] in words for each in lists)
    if not named and may_be_swallowed and not getattr(given, "stored_models", False):
        flags.error("MODEL is missing; put it before the flags, or say --stored-models for all")
    if not all(name for name, _ in named):
        flags.error("MODEL is empty")

    def with_command_line(name: str, from_file: argparse.Namespace) -> argparse.Namespace:
        (arguments := flags.parse(words, copy(from_file))).model = name
        return arguments

    arguments = with_command_line(named[0][0] if named else "", shared)
    arguments.models = [with_command_line(*each) for each in named]
    vars(arguments).setdefault("stored_models", not named)
    return arguments


def run(arguments: argparse.Namespace) -> None:
    flags, shared = options_from(arguments, ServerOptions), engine_options(arguments)
    named = [(engine_options(own), options_from(own, ModelOptions)) for own in arguments.models]
    if not (named or flags.has_unnamed_models):
        raise InputError("MODEL is missing, so there is nothing to serve")

    from foveal.server.launch import serve

    serve(named, shared, flags)


def _parse_model(path: str, lines: Lines, shared: argparse.Namespace) -> argparse.Namespace:
    flags = Parser("serve", "[MODEL ...] [flags]", "")
    flags.add_argument("--model")
    add_flags(flags, "model", ModelOptions)
    add_engine_flags(flags)
    (own := copy(shared)).model = None
    _parse_lines(flags, path, lines, own)
    if not own.model:
        flags.error(f"{path}, line {min(lines)}: each of `models` needs a `model`")
    return own


def _parse_lines(flags: Parser, path: str, lines: Lines, into: argparse.Namespace) -> None:
    for line, words in lines.items():
        flags.origin = f"{path}, line {line}: "
        flags.parse(words, into)
    flags.origin = ""
