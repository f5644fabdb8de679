"""Whether `foveal ocr` marks the pages that it reads badly, and no others.

Two pages are drawn by lot from each PDF, whose text layer must be good: that is the truth. One page
stays as it is, and the other becomes a scan. A page is bad if its result has under 90% of its
words, or a tenth too many.
"""

import io
import json
import random
import re
import subprocess
import sys
import tempfile
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pypdfium2
from PIL import Image, ImageFilter

from benchmarks.common.flags import new_parser
from benchmarks.common.measuring import heading, row
from benchmarks.common.workloads import DOCLING

LEAST_WORDS = 100
SCAN_DPI = 200

parser = new_parser(__doc__)
parser.add_argument("pdfs", nargs="+", type=Path, metavar="PDF")
parser.add_argument("--model", default=DOCLING, help="default: %(default)s")


class Verdict(NamedTuple):
    found: float  # The share of the page's words that the result has.
    written: float  # The result's words over the page's.
    is_marked: bool

    @property
    def is_bad(self) -> bool:
        return self.found < 0.9 or self.written > 1.1


def words_of(text: str) -> Counter[str]:
    """Numbers, and words of three letters or more. A formula's symbols would make shorter ones."""
    text = re.sub(r"\\[a-zA-Z]+", " ", text.replace("\x02", ""))  # PDFium's line-end hyphen.
    return Counter(re.findall(r"[^\W\d_]{3,}|\d+", unicodedata.normalize("NFKC", text).casefold()))


def write_pages(source: Path, folder: Path) -> dict[Path, Counter[str]]:
    document, rng = pypdfium2.PdfDocument(source), random.Random(source.name)
    words = [words_of(page.get_textpage().get_text_bounded()) for page in document]
    kept, scanned = rng.sample([n for n, own in enumerate(words) if own.total() >= LEAST_WORDS], 2)
    (single := pypdfium2.PdfDocument.new()).import_pages(document, [kept])
    single.save(pdf := folder / f"{source.stem}-{kept + 1}.pdf")
    jpeg = folder / f"{source.stem}-{scanned + 1}.jpg"
    jpeg.write_bytes(scan_of(document[scanned].render(SCAN_DPI / 72).to_pil(), rng))
    return {pdf: words[kept], jpeg: words[scanned]}


def scan_of(page: Image.Image, rng: random.Random) -> bytes:
    """It is grey, askew by up to a degree, a little blurred, and grainy."""
    page = page.convert("L").rotate(rng.uniform(-1, 1), Image.Resampling.BICUBIC, fillcolor=255)
    grey = np.asarray(page.filter(ImageFilter.GaussianBlur(0.6))) * 0.88 + 18
    grey += np.random.default_rng(0).normal(0, 4, grey.shape)
    Image.fromarray(grey.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def judge(result: Path, truth: Counter[str]) -> Verdict:
    from foveal.ocr.elements import Element

    [page] = json.loads(result.read_text())["pages"]
    words = words_of(" ".join(Element.from_json(each).content for each in page["elements"]))
    found, written = (count.total() / truth.total() for count in (words & truth, words))
    return Verdict(found, written, bool(page["problem"]))


def print_table(verdicts: dict[Path, Verdict]) -> None:
    print(heading("Pages", "Bad", "Of them, marked", "Good", "Of them, marked"))
    for name, suffix in (("With their text layer", ".pdf"), ("Scans", ".jpg")):
        own = [verdict for path, verdict in verdicts.items() if path.suffix == suffix]
        marks = ([each.is_marked for each in own if each.is_bad == bad] for bad in (True, False))
        print(row(name, *(count for each in marks for count in (len(each), sum(each)))))
    for path, verdict in verdicts.items():
        if verdict.is_bad or verdict.is_marked:
            print(f"{path.name}: {verdict}")


def main(pdfs: list[Path], model: str) -> None:
    with tempfile.TemporaryDirectory() as pages, tempfile.TemporaryDirectory() as results:
        truths = {k: v for pdf in pdfs for k, v in write_pages(pdf, Path(pages)).items()}
        command = [sys.executable, "-m", "foveal", "ocr", model, pages, "-o", results]
        subprocess.run([*command, "--format", "json"], check=True)
        print_table({p: judge(Path(results, f"{p.stem}.json"), own) for p, own in truths.items()})
