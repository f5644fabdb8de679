"""`foveal ocr`: PDFs, scans and photos to one Markdown file each."""

import argparse
import os
from contextlib import closing
from pathlib import Path

from foveal.batch.options import BatchOptions, InputOptions
from foveal.cli.report import Report
from foveal.errors import FovealError
from foveal.flags import Parser, add_engine_flags, add_flags, engine_options, options_from
from foveal.utils import checks

PAGE_FLAGS = ("pages", "include", "exclude", "redo_changed", "retry_errors")
REQUEST_FLAGS = ("prompt", "max_tokens", "temperature", "no_repeat_ngram_size")
SHOWN_PROBLEMS = 20


def parser() -> Parser:
    parser = Parser(
        "ocr",
        "MODEL INPUT... --output DIR [flags]",
        "Writes each document as Markdown. Run it again, and it goes on where it stopped.",
    )
    # No page comes twice, so caches would only grow.
    parser.set_defaults(enable_prefix_caching=False, mm_processor_cache_gb=0)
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
        "--dpi", type=int, metavar="N", help="of a PDF's pages (default: the model's)"
    )
    add_flags(parser, "pages", InputOptions, PAGE_FLAGS)
    add_flags(parser, "request", BatchOptions, REQUEST_FLAGS)
    add_engine_flags(parser)
    return parser


def run(arguments: argparse.Namespace) -> None:
    asked, chosen = options_from(arguments, BatchOptions), options_from(arguments, InputOptions)
    engine, folder = engine_options(arguments), Path(os.path.expanduser(arguments.output))
    from foveal.batch.inputs import Several
    from foveal.ocr.documents import FORMATS, Documents
    from foveal.ocr.job import make_job
    from foveal.ocr.page import require_libraries

    dpi = None if arguments.dpi is None else checks.integer("--dpi", arguments.dpi, 10, 1200)
    job, recipe = make_job(Several(arguments.input), folder, dpi, asked, engine, chosen)
    require_libraries(recipe, needs_html=arguments.format == "html")
    documents = Documents(folder, recipe, FORMATS[arguments.format])

    with (
        closing(Report(arguments.output, "page")) as report,
        closing(documents),
        closing(job.rows(report.start, documents.add)) as rows,
    ):
        blank = 0
        try:
            for row in rows:
                report.count(row)
                blank += row.get("finish_reason") == "blank"
                documents.note(row)
        finally:
            report.remarks = [f"{documents.count} document(s) are written."]
            report.remarks += [f"{blank} of the new pages are blank."] * bool(blank)
            for lines, heading in (
                (documents.problems, "page(s) are incomplete, and marked so"),
                (documents.failures, "document(s) cannot be written"),
            ):
                report.remarks += [f"{len(lines)} {heading}:"] * bool(lines)
                report.remarks += [f"  {line}" for line in lines[:SHOWN_PROBLEMS]]
    if documents.failures:
        raise FovealError(
            "not every document is written. The answers are safe, and the same command tries again"
        )
    report.require_an_answer()
