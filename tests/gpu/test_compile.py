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

# What a block may have. GPUs of capability 8.6 and 8.9 get the same kernels as those of 8.0.
SHARED_MEMORY = {"80": 99 << 10, "90": 227 << 10}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_in_every_precision(capability, tmp_path):
    # This process may have Triton's interpreter in the place of its compiler.
    done = subprocess.run(
        [sys.executable, "-m", "gpu.compile_kernels", capability, *["all"] * ON_GPU],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    source = "".join(file.read_text() for file in Path(kernels.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    for precision in ("bfloat16", "float16", "float32"):
        missing = launched - {c["kernel"] for c in compiled if c["precision"] == precision}
        has_fp8 = capability == "90" and precision != "float32"
        assert missing == (set() if has_fp8 else {"_round_to_fp8"})
    assert all(c["cubin"] and c["shared"] <= SHARED_MEMORY[capability] for c in compiled)
    paged = [c for c in compiled if c["kernel"] == "_paged" and c["precision"] != "float32"]
    assert all(len(c["buffers"]) == 2 and min(c["buffers"]) >= 2 for c in paged)
