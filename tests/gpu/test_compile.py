"""Every kernel compiles ahead of time, with or without a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from foveal.backends.cuda import kernels
from support.environment import ON_GPU

SMALLEST_SHARED_MEMORY = 99 << 10  # That a block may have at compute capability 8.6 or 8.9.


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles_in_every_precision(capability, tmp_path):
    # This process may have Triton's interpreter in the place of its compiler.
    done = subprocess.run(
        [
            sys.executable,
            Path(__file__).with_name("compile_kernels.py"),
            capability,
            *["all"] * ON_GPU,
        ],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    source = "".join(file.read_text() for file in Path(kernels.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    for precision in ("bfloat16", "float16", "float32"):
        assert {c["kernel"] for c in compiled if c["precision"] == precision} == launched
    assert all(c["cubin"] and c["shared"] <= SMALLEST_SHARED_MEMORY for c in compiled)
