"""The memory of `foveal ocr` by a PDF's length, and how soon it writes the first page. Linux only.

The model is the tests' tiny one that recites a page, so the engine's own memory hides nothing.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import checkpoints  # noqa: F401  It puts `support` on the path.
from benchmarks.common.pages import write_pages
from benchmarks.common.processes import peak_resident_of
from support.checkpoints import save_idefics3
from support.documents import save_reader


def measure(model: Path, pdf: Path) -> str:
    result = pdf.with_suffix("") / f"{pdf.stem}.md"
    command = [
        sys.executable,
        "-m",
        "foveal",
        "ocr",
        model,
        pdf,
        "-o",
        result.parent,
        "--dpi",
        "72",
    ]
    start, first, peak = time.monotonic(), 0.0, 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            peak = max(peak, peak_resident_of(process.pid))
            if not first and result.exists() and "<!-- page 1 -->" in result.read_text():
                first = time.monotonic() - start
            time.sleep(0.1)
    assert process.returncode == 0
    return f"{peak / 1e6:.0f} | {first:.1f} | {time.monotonic() - start:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, nargs="+", default=[20, 2000])
    counts = parser.parse_args().pages
    print("| Pages | Peak RSS (MB) | First page written (s) | All (s) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        (source := Path(name, "source")).mkdir()
        model = save_reader(save_idefics3(source), Path(name, "model"))
        for count in counts:
            write_pages(pdf := Path(name, f"{count}.pdf"), count)
            print(f"| {count} | {measure(model, pdf)} |", flush=True)


if __name__ == "__main__":
    main()
