"""Reads a PDF of known text with granite-docling: `foveal ocr`, and docling's own pipelines.

Each runs in a process of its own. Foveal is timed as a whole command, and docling from its first
page, with its model loaded. It needs reportlab and rapidfuzz, and docling for its rows.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common.flags import count, new_parser, not_skipped
from benchmarks.common.measuring import heading, in_new_process, row, timed
from benchmarks.common.servers import converted, llama_server
from benchmarks.common.workloads import CHAT, DOCLING
from foveal.hub import download as hub
from foveal.utils import system

THREADS = system.usable_cores()
Result = tuple[float, list[str]]  # The seconds, and each page's Markdown.

parser = new_parser(__doc__, "--llama-cpp", "--skip")
parser.add_argument("--pages", type=count, default=30, help="6 or more have every kind")
parser.add_argument("--dtype", default="float32", help="bfloat16 crawls without its instructions")
parser.add_argument("--save", type=Path, help="a JSON file for every page's Markdown")


def foveal(pdf: Path, *flags: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "foveal", "ocr", DOCLING, pdf, "-o", folder, *flags]
        seconds, _ = timed(subprocess.run, command, check=True)
        return seconds, re.split(r"<!-- page \d+ -->", Path(folder, "pages.md").read_text())[1:]


def docling(pdf: Path, count: int, dtype: str | None, url: str | None = None) -> Result:
    from docling.datamodel import vlm_model_specs as presets
    from docling.datamodel.accelerator_options import AcceleratorOptions
    from docling.datamodel.base_models import InputFormat
    from docling.datamodel.pipeline_options import VlmPipelineOptions
    from docling.document_converter import DocumentConverter, PdfFormatOption
    from docling.pipeline.vlm_pipeline import VlmPipeline

    preset: Any = presets.GRANITEDOCLING_TRANSFORMERS.model_copy(update={"torch_dtype": dtype})
    if url:
        change = {"url": url + CHAT, "timeout": 3600}
        preset = presets.GRANITEDOCLING_VLLM_API.model_copy(update=change)
    options = VlmPipelineOptions(
        vlm_options=preset,
        enable_remote_services=bool(url),
        accelerator_options=AcceleratorOptions(num_threads=THREADS, device="cpu"),
    )
    pipeline = PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)
    converter = DocumentConverter(format_options={InputFormat.PDF: pipeline})
    converter.initialize_pipeline(InputFormat.PDF)
    start = time.perf_counter()
    document = converter.convert(pdf).document
    pages = [document.export_to_markdown(page_no=number + 1) for number in range(count)]
    return time.perf_counter() - start, pages


def docling_over_llama_cpp(pdf: Path, count: int, source: Path) -> Result:
    convert = partial(converted, source, hub.locate(DOCLING))
    text = convert(pdf.with_name("model.gguf"), "--outtype=f16")
    tower = convert(pdf.with_name("mmproj-model.gguf"), "--outtype=f16", "--mmproj")
    flags = f"-t {THREADS} -np 4 -c 32768 --cache-ram 0 --special --jinja".split()
    with llama_server(source, "-m", text, "--mmproj", tower, *flags) as server:
        return in_new_process(docling, pdf, count, None, server.url)


def main(
    pages: int, dtype: str, save: Path | None, llama_cpp: Path | None, skip: list[str]
) -> None:
    from benchmarks.common.pages import scores, write_pages

    engines = {
        "Foveal, w8a8": lambda: foveal(pdf, "--quantization", "w8a8"),
        "Foveal, default": lambda: foveal(pdf),
        "docling, llama.cpp F16": lambda: docling_over_llama_cpp(pdf, pages, llama_cpp),
        f"docling, transformers in {dtype}": lambda: in_new_process(docling, pdf, pages, dtype),
    }
    errors = "Edits a character", "Without the blank page", "Cells right"
    print(heading("Engine", "Pages a minute", *errors))
    with tempfile.TemporaryDirectory() as folder:
        truths, results = write_pages(pdf := Path(folder, "pages.pdf"), pages), {}
        for name in not_skipped(engines, skip, llama_cpp):
            seconds, texts = results[name] = engines[name]()
            edits, cells = scores(texts, truths)
            written = [text * (t.kind != "blank") for text, t in zip(texts, truths, strict=True)]
            errors = f"{edits:.3f}", f"{scores(written, truths)[0]:.3f}", f"{cells:.0%}"
            print(row(name, f"{60 * pages / seconds:.2f}", *errors))
            if save:
                save.write_text(json.dumps(results))
