"""Records jobs under the rules of the installed release: `python record_jobs.py FOLDER`."""

import shutil
import sys
from pathlib import Path

from PIL import Image

QUICK = ["--max-tokens", "4", "--dtype", "float32", "--max-image-tokens", "9"]
PROMPT = "At {shop} in {year}: {question}"
JOBS = {
    "rows": ["batch", "model", "scans", "-o", "rows.jsonl", *QUICK],
    "table": ["batch", "model", "shops.csv", "-o", "table.xlsx", "--prompt", PROMPT, *QUICK],
    "pages": ["ocr", "model", "scans", "-o", "pages", "--prompt", "Read", "--dpi", "72", *QUICK],
}


def write_inputs(folder):
    """The BMP and the TIFF are not compressed, so an edit keeps their size."""
    first, *rest = (Image.new("RGB", (64, 64), colour) for colour in ("red", "green", "blue"))
    for page in (first, *rest):
        page.paste("white", (0, 0, 32, 32))
    (scans := folder / "scans").mkdir(parents=True)
    first.save(scans / "a.bmp")
    first.save(scans / "b.tif", save_all=True, append_images=rest[:1])
    first.save(scans / "a.pdf", save_all=True, append_images=rest)
    (scans / "bad.png").write_bytes(b"\0")
    rows = ["Shop,year,question,image", "Lidl,1999,What is it?,scans/a.bmp", "Aldi,2001,Why?,"]
    (folder / "shops.csv").write_text("\n".join(rows) + "\n")


if __name__ == "__main__":
    import surface

    write_inputs(folder := Path(sys.argv[1]))
    shutil.copytree(surface.INPUTS / "model", folder / "model")
    surface.run(folder, *JOBS["rows"], "--exclude", "b.tif")
    surface.run(folder, *JOBS["table"])
    command, model, *rest = JOBS["pages"]  # a.pdf comes first, and so is a.md.
    surface.run(folder, command, model, "scans/a.pdf", *rest, "--pages", "1-2")
    shutil.rmtree(folder / "model")
