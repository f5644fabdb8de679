"""`foveal batch`: a job over folders or lists, which resumes after any stop."""

import argparse
import json
import os
from contextlib import closing

from foveal.batch.options import BatchOptions, InputOptions, TableOptions
from foveal.cli.report import Report
from foveal.flags import Parser, add_engine_flags, add_flags, engine_options, options_from
from foveal.protocols.options import ProtocolOptions


def parser() -> Parser:
    parser = Parser(
        "batch",
        "MODEL INPUT... --output FILE [flags]",
        "Writes a row with each item's answer. Run it again, and it goes on where it stopped.",
    )
    parser.add_model()
    parser.add_argument(
        "input", metavar="INPUT", nargs="+", help="a folder, a file, a glob, or a JSONL or CSV list"
    )
    parser.add_argument(
        "--output",
        "-o",
        required=True,
        metavar="FILE",
        help="a .csv, .xlsx or .parquet table, else JSONL; - is standard output",
    )
    add_flags(parser, "items", InputOptions)
    add_flags(parser, "request", BatchOptions)
    add_flags(parser, "table", TableOptions)
    add_flags(parser, "as for the server", ProtocolOptions)
    add_engine_flags(parser)
    return parser


def run(arguments: argparse.Namespace) -> None:
    asked, chosen = options_from(arguments, BatchOptions), options_from(arguments, InputOptions)
    protocol, engine = options_from(arguments, ProtocolOptions), engine_options(arguments)
    shown = options_from(arguments, TableOptions)
    from foveal.batch.confidence import lowest
    from foveal.batch.inputs import Several
    from foveal.batch.job import Job
    from foveal.batch.output import OutputChanged

    # A file with a job file beside it holds that job's rows, whatever it is called.
    is_piped = arguments.output == "-" and not os.path.exists("-.job.json")
    output = None if is_piped else arguments.output
    job = Job(Several(arguments.input), output, asked, engine, protocol, chosen, shown=shown)
    with closing(Report(output)) as report, closing(job.rows(report.start)) as rows:
        try:
            for row in rows:
                if output is None:
                    print(json.dumps(row), flush=True)
                report.count(row)
                least = lowest(row.get("confidence"))
                if least is not None and least < shown.min_confidence:
                    report.notes[f"had a field with a confidence under {shown.min_confidence}"] += 1
        except OutputChanged:
            report.has_summary = False
            raise
    report.require_an_answer()
