"""Reads a PDF of known text with granite-docling: `foveal ocr`, and docling's own pipelines.

Each runs in a process of its own. Foveal is timed as a whole command, and docling from its first
page, with its model loaded.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from rapidfuzz.distance import Levenshtein

from benchmarks.common.pages import Truth, write_pages
from benchmarks.common.processes import in_new_process
from benchmarks.common.servers import llama_server

MODEL = "ibm-granite/granite-docling-258M"
THREADS = len(os.sched_getaffinity(0))
Result = tuple[float, list[str]]  # The seconds, and each page's Markdown.


def foveal(pdf: Path, *flags: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [sys.executable, "-m", "foveal", "ocr", MODEL, pdf, "-o", folder, *flags]
        subprocess.run(command, check=True)
        seconds, text = time.perf_counter() - start, Path(folder, f"{pdf.stem}.md").read_text()
    return seconds, re.split(r"<!-- page \d+ -->", text)[1:]


def docling(pdf: Path, count: int, dtype: str | None, url: str | None = None) -> Result:
    from docling.datamodel import vlm_model_specs as presets
    from docling.datamodel.accelerator_options import AcceleratorOptions
    from docling.datamodel.base_models import InputFormat
    from docling.datamodel.pipeline_options import VlmPipelineOptions
    from docling.document_converter import DocumentConverter, PdfFormatOption
    from docling.pipeline.vlm_pipeline import VlmPipeline

    preset: Any = presets.GRANITEDOCLING_TRANSFORMERS.model_copy(update={"torch_dtype": dtype})
    if url:
        change = {"url": f"{url}/v1/chat/completions", "timeout": 3600}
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
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"])
    convert = [sys.executable, source / "convert_hf_to_gguf.py", model, "--outtype", "f16"]
    text, tower = pdf.with_name("model.gguf"), pdf.with_name("mmproj-model.gguf")
    for own in (["--outfile", text], ["--mmproj", "--outfile", tower]):
        subprocess.run([*convert, *own], check=True, capture_output=True)
    flags = f"-t {THREADS} -np 4 -c 32768 --cache-ram 0 --special --jinja".split()
    with llama_server(source, "-m", text, "--mmproj", tower, *flags) as url:
        return in_new_process(docling, pdf, count, None, url)


def scores(pages: list[str], truths: list[Truth]) -> tuple[float, float]:
    """The edits for each character of the text, and the share of cells right and in place."""
    edits = right = 0
    for page, truth in zip(pages, truths, strict=True):
        lines = [line for line in page.splitlines() if not re.fullmatch(r"[|:\- ]+", line)]
        words = re.sub(r"(?m)^(#+|-) |\|", " ", "\n".join(lines)).split()
        edits += Levenshtein.distance(" ".join(words), " ".join(truth.lines))
        rows = [line.strip("|").split("|") for line in lines if line.startswith("|")]
        for row, known in zip(rows, truth.cells, strict=False):
            right += sum(cell.strip() == text for cell, text in zip(row, known, strict=False))
    characters = sum(len(" ".join(truth.lines)) for truth in truths)
    return edits / characters, right / sum(len(row) for truth in truths for row in truth.cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=30, help="6 or more have every kind")
    parser.add_argument("--llama-cpp", type=Path, help="its source, with build/bin/llama-server")
    parser.add_argument("--skip", nargs="*", default=[], help="engines with these in their names")
    parser.add_argument(
        "--dtype", default="float32", help="bfloat16 crawls without its instructions"
    )
    parser.add_argument("--save", type=Path, help="a JSON file for every page's Markdown")
    flags, results = parser.parse_args(), {}
    skipped = flags.skip + ["llama.cpp"] * (not flags.llama_cpp)
    with tempfile.TemporaryDirectory() as folder:
        truths = write_pages(pdf := Path(folder, "pages.pdf"), count := flags.pages)
        engines = {
            "Foveal, w8a8": lambda: foveal(pdf, "--quantization", "w8a8"),
            "Foveal, default": lambda: foveal(pdf),
            "docling, llama.cpp F16": lambda: docling_over_llama_cpp(pdf, count, flags.llama_cpp),
            f"docling, transformers in {flags.dtype}": lambda: in_new_process(
                docling, pdf, count, flags.dtype
            ),
        }
        print(
            "| Engine | Pages a minute | Edits a character | Without the blank page | Cells right |"
        )
        print("|---|---|---|---|---|")
        for name, read in engines.items():
            if not any(word in name for word in skipped):
                seconds, pages = results[name] = read()
                edits, cells = scores(pages, truths)
                written = [p * (t.kind != "blank") for p, t in zip(pages, truths, strict=True)]
                both = f"{edits:.3f} | {scores(written, truths)[0]:.3f}"
                rate = 60 * count / seconds
                print(f"| {name} | {rate:.2f} | {both} | {cells:.0%} |", flush=True)
                if flags.save:
                    flags.save.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
