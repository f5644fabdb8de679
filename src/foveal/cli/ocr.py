"""`foveal ocr`: PDFs, scans and photos to one Markdown file each."""

import argparse
import os
from functools import partial
from pathlib import Path

from foveal.batch.options import BatchOptions, InputOptions
from foveal.flags import Parser, add_engine_flags, add_flags, engine_options, options_from
from foveal.ocr.options import ASKED, ENGINE_DEFAULTS, DocumentOptions, require_libraries

PAGE_FLAGS = ("pages", "include", "exclude", "redo_changed", "retry_errors")


def parser() -> Parser:
    parser = Parser(
        "ocr",
        "MODEL INPUT... --output DIR [flags]",
        "Writes each document as Markdown. Run it again, and it goes on where it stopped.",
    )
    parser.set_defaults(**ENGINE_DEFAULTS)
    parser.add_model()
    parser.add_argument(
        "input", metavar="INPUT", nargs="+", help="a PDF, an image, a folder or a glob"
    )
    parser.add_argument(
        "--output", "-o", required=True, metavar="DIR", help="the folder for the results"
    )
    parser.add_argument(
        "--format",
        choices=("markdown", "html", "json"),
        default="markdown",
        help="json has boxes, if the model gives them",
    )
    parser.add_argument(
        "--redo-marked",
        action="store_true",
        help="read the marked pages again, with this run's model and settings",
    )
    add_flags(parser, "documents", DocumentOptions)
    add_flags(parser, "pages", InputOptions, PAGE_FLAGS)
    add_flags(parser, "request", BatchOptions, ASKED)
    add_engine_flags(parser)
    return parser


def run(arguments: argparse.Namespace) -> None:
    asked, chosen = options_from(arguments, BatchOptions), options_from(arguments, InputOptions)
    engine, folder = engine_options(arguments), Path(os.path.expanduser(arguments.output))
    options = options_from(arguments, DocumentOptions)
    require_libraries()
    from foveal.batch.inputs import Several
    from foveal.batch.results import Results
    from foveal.cli.results import write_results
    from foveal.ocr.documents import FORMATS, DocumentWriter
    from foveal.ocr.job import is_blank, make_job

    format_, inputs = FORMATS[arguments.format], Several(arguments.input)
    results = Results(folder, format_.suffix, partial(DocumentWriter, format_))
    job = make_job(inputs, folder, options, asked, engine, chosen, arguments.redo_marked)
    write_results(job, results, arguments.output, "page", "document", is_blank)
