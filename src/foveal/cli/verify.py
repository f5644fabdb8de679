"""`foveal verify`: the user's own checkpoint, in Foveal and in transformers."""

import argparse

from foveal.cli.media import read_image
from foveal.errors import FovealError
from foveal.flags import QUOTE_THE_QUESTION, Parser, add_engine_flags, engine_options

QUESTION = "Describe what you know of this in 2 or 3 sentences:\n a cat, at a café in 1912."


def parser() -> Parser:
    parser = Parser(
        "verify",
        "MODEL [--image PATH] [flags] [QUESTION]",
        "Runs a model in Foveal and then in transformers, and says where they first differ.",
        surplus=QUOTE_THE_QUESTION,
    )
    parser.add_model()
    parser.add_argument(
        "question", metavar="QUESTION", nargs="?", default=QUESTION, help="default: a short one"
    )
    parser.add_argument("--image", metavar="PATH", help="an image to ask about, or its URL")
    parser.add_argument(
        "--reference", metavar="MODEL", help="another copy of the model, for transformers to load"
    )
    add_engine_flags(parser)
    return parser


def run(arguments: argparse.Namespace) -> None:
    from foveal.verify import verify

    image = read_image(arguments.image) if arguments.image else None
    parted = []
    findings = verify(engine_options(arguments), arguments.question, image, arguments.reference)
    for stage, agrees, detail in findings:
        verdict = {True: "agree", False: "DIFFER", None: ""}[agrees]
        print(f"{stage:<18}{verdict:<8}{detail}", flush=True)
        if agrees is False:
            parted.append(stage)
    if parted:
        raise FovealError(f"Foveal and transformers first part at the {parted[0]}")
