"""`foveal transcribe`: recordings and videos to a transcript or subtitles each."""

import argparse
import os
from dataclasses import asdict
from pathlib import Path

from foveal.batch.options import BatchOptions, InputOptions
from foveal.errors import InputError
from foveal.flags import Parser, add_engine_flags, add_flags, engine_options, options_from
from foveal.protocols.options import ProtocolOptions
from foveal.speech.formats import FORMATS
from foveal.speech.options import SpeechOptions

FILE_FLAGS = ("include", "exclude", "redo_changed", "retry_errors")


def parser() -> Parser:
    parser = Parser(
        "transcribe",
        "MODEL INPUT... --output DIR [flags]",
        "Writes what is said in each recording. Run it again, and it goes on where it stopped.",
    )
    # No window comes twice, so caches would only grow.
    parser.set_defaults(enable_prefix_caching=False, mm_processor_cache_gb=0)
    parser.add_model()
    parser.add_argument(
        "input", metavar="INPUT", nargs="+", help="an audio or video file, a folder or a glob"
    )
    parser.add_argument(
        "--output", "-o", required=True, metavar="DIR", help="the folder for the results"
    )
    parser.add_argument(
        "--format", choices=tuple(FORMATS), default="txt", help="json has each word's time"
    )
    add_flags(parser, "speech", SpeechOptions)
    add_flags(parser, "files", InputOptions, FILE_FLAGS)
    add_engine_flags(parser)
    return parser


def run(arguments: argparse.Namespace) -> None:
    asked, chosen = options_from(arguments, SpeechOptions), options_from(arguments, InputOptions)
    engine, folder = engine_options(arguments), Path(os.path.expanduser(arguments.output))
    from foveal.batch.inputs import Several
    from foveal.batch.job import Job
    from foveal.batch.recordings import TranscriptWriter, make_plan
    from foveal.batch.results import STATE, Results
    from foveal.cli.results import write_results
    from foveal.speech.transcriber import Transcriber

    form, timed = FORMATS[arguments.format], None if arguments.format == "txt" else arguments.format
    results = Results(folder, form.SUFFIX, lambda *_: TranscriptWriter(form()))
    # Times take a little more work, which plain text is spared.
    journal = folder / STATE / ("timed-minutes.jsonl" if timed else "minutes.jsonl")
    job = Job(Several(arguments.input), journal, BatchOptions(), engine, ProtocolOptions(), chosen)
    if not job.inputs.are_files:
        raise InputError("the inputs must be recordings, videos or folders, and not a list")
    transcriber = Transcriber(
        job.spec.speech, job.spec.tokenizer, asked, timed, {"seed": engine.seed}
    )
    job.plan = make_plan(transcriber, asdict(asked))
    write_results(job, results, arguments.output, "minute", "transcript")
