"""Records a release: `python tests/release/record.py FOLDER CHECKOUT`.

Run it with that release installed. CHECKOUT is the release's source, which has its manual.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import running
from PIL import Image

import foveal

CHECKPOINTS = {"nf4": "bitsandbytes"} | {name: name for name in ("w4a16", "w8a16", "w8a8", "fp8")}


def run(*words):
    subprocess.run([*running.FOVEAL, *words], cwd=out, check=True)


def record_examples(checkout):
    for page in [checkout / "README.md", *checkout.glob("docs/*.md")]:
        blocks = re.findall(r"^ *```(?:py|python|sh)\n.*?^ *```\n", page.read_text(), re.M | re.S)
        if blocks:
            (out / "docs").mkdir(exist_ok=True)
            (out / "docs" / page.name).write_text("\n".join(blocks))
    others = shutil.ignore_patterns("*.jpg", "*.md", "__pycache__")
    shutil.copytree(checkout / "examples", out / "examples", ignore=others)


def record_logprobs():
    for name, method in CHECKPOINTS.items():
        run("quantize", "model", name, "-q", method)
    found = {name: running.logprobs(out / name) for name in CHECKPOINTS}
    sys.path.append(str(out / "examples" / "plugin"))
    foveal.register_model("PatchworkForCausalLM", "patchwork:FAMILY")
    found["patchwork"] = running.logprobs(out / "patchwork", "<picture>")
    (out / "logprobs.json").write_text(json.dumps(found, indent=1) + "\n")


def record_benchmarks():
    for name, arguments in running.OFFLINE_BENCHMARKS.items():
        run("bench", name, *arguments, "--output-json", f"{name}.json")
    with running.server(out) as (url, log):
        run(*running.SERVING_BENCHMARK, "--base-url", url)
    log.unlink()


def write_scans():
    """The BMP and the TIFF are not compressed, so an edit keeps their size."""
    first, *rest = (Image.new("RGB", (64, 64), colour) for colour in ("red", "green", "blue"))
    for page in (first, *rest):
        page.paste("white", (0, 0, 32, 32))
    (scans := out / "scans").mkdir()
    first.save(scans / "a.bmp")
    first.save(scans / "b.tif", save_all=True, append_images=rest[:1])
    first.save(scans / "a.pdf", save_all=True, append_images=rest)
    (scans / "bad.png").write_bytes(b"\0")
    rows = ["Shop,year,question,image", "Lidl,1999,What is it?,scans/a.bmp", "Aldi,2001,Why?,"]
    (out / "shops.csv").write_text("\n".join(rows) + "\n")


def record_jobs():
    """Each job but the tables has work left."""
    run(*running.HALF_JOB, "--max-num-seqs", "1")
    rows = (out / "half.jsonl").rename(out / "finished.jsonl").read_text().splitlines(True)
    (out / "half.jsonl").write_text("".join(rows[:3]) + rows[3][:20])  # As `kill -9` may leave it.
    write_scans()
    run(*running.JOBS["rows"], "--exclude", "b.tif")
    for kind in ("xlsx", "csv", "parquet"):
        run(*running.JOBS[kind])
    command, model, *rest = running.JOBS["pages"]  # a.pdf comes first, and so is a.md.
    run(command, model, "scans/a.pdf", *rest, "--pages", "1-2")


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    out, checkout = (Path(word).resolve() for word in sys.argv[1:])
    shutil.copytree(running.INPUTS, out)
    record_examples(checkout)
    record_logprobs()
    record_benchmarks()
    record_jobs()
    for given in (out / path.name for path in running.INPUTS.iterdir()):
        (shutil.rmtree if given.is_dir() else Path.unlink)(given)
