"""`foveal run-batch`: vLLM's command for a file in OpenAI's batch format."""

import argparse
import json
import os
import sys
from pathlib import Path

from foveal.batch.options import BatchOptions
from foveal.errors import FovealError, InputError
from foveal.flags import (
    MODEL_HELP,
    Parser,
    add_engine_flags,
    add_flags,
    engine_options,
    options_from,
)
from foveal.protocols.options import ProtocolOptions


def parser() -> Parser:
    parser = Parser(
        "run-batch",
        "-i FILE -o FILE --model MODEL [flags]",
        "Answers every line, and then replaces the output. `foveal batch` can resume instead.",
    )
    parser.add_argument(
        "--input-file", "-i", required=True, metavar="FILE", help="requests in JSONL"
    )
    parser.add_argument(
        "--output-file", "-o", required=True, metavar="FILE", help="their replies, in order"
    )
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    add_flags(parser, "as for the server", ProtocolOptions)
    add_engine_flags(parser)
    return parser


def run(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    from foveal.batch.job import Job

    protocol, engine = options_from(arguments, ProtocolOptions), engine_options(arguments)
    output = Path(os.path.expanduser(arguments.output_file))
    job = Job(arguments.input_file, None, BatchOptions(), engine, protocol)
    if not output.parent.is_dir() or output.is_dir():
        raise InputError(f"{output} is a folder, or is in a folder that does not exist")
    if output.exists() and output.samefile(os.path.expanduser(arguments.input_file)):
        raise InputError("the output would replace the input")
    lines = {item.id: "" for item in job.inputs}
    has_answer = False
    for row in tqdm(job.rows(), total=len(lines), unit="request", disable=not sys.stderr.isatty()):
        lines[row["id"]] = json.dumps({k: v for k, v in row.items() if k != "digest"}) + "\n"
        has_answer |= not row.get("error")
    output.write_text("".join(lines.values()))
    if not has_answer:
        raise FovealError(f"no request could be answered, and {output} says why")
