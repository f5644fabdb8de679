"""`foveal verify`: the user's own checkpoint, in Foveal and in transformers."""

import argparse
from pathlib import Path

from foveal.cli.media import read_image
from foveal.errors import FovealError
from foveal.flags import QUOTE_THE_QUESTION, Parser, add_engine_flags, engine_options
from foveal.utils import checks

QUESTION = "Describe what you know of this in 2 or 3 sentences:\n a cat, at a café in 1912."


def parser() -> Parser:
    parser = Parser(
        "verify",
        "MODEL [--image PATH | --audio PATH] [flags] [QUESTION]",
        "Runs a model in Foveal and then in transformers, and says where they first differ.",
        surplus=QUOTE_THE_QUESTION,
    )
    parser.add_model()
    parser.add_argument(
        "question", metavar="QUESTION", nargs="?", default=QUESTION, help="default: a short one"
    )
    media = parser.add_mutually_exclusive_group()
    media.add_argument("--image", metavar="PATH", help="an image to ask about, or its URL")
    media.add_argument("--audio", metavar="PATH", help="a short recording, for a model that hears")
    parser.add_argument(
        "--reference", metavar="MODEL", help="another copy of the model, for transformers to load"
    )
    add_engine_flags(parser)
    return parser


def run(arguments: argparse.Namespace) -> None:
    from foveal.media.audio import all_samples, load_audio
    from foveal.verify import Question, verify

    question, parted = Question(arguments.question), []
    if arguments.image:
        question = question._replace(image=read_image(arguments.image))
    if arguments.audio:
        with checks.naming(arguments.audio):
            question = question._replace(audio=all_samples(load_audio(Path(arguments.audio))))
    findings = verify(engine_options(arguments), question, arguments.reference)
    for stage, agrees, detail in findings:
        verdict = {True: "agree", False: "DIFFER", None: ""}[agrees]
        print(f"{stage:<18}{verdict:<8}{detail}", flush=True)
        if agrees is False:
            parted.append(stage)
    if parted:
        raise FovealError(f"Foveal and transformers first part at the {parted[0]}")
