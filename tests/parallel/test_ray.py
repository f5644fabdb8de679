"""Tensor parallelism and replicas on a real cluster of two nodes."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ISOLATED = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
if hasattr(os, "geteuid") and os.geteuid():
    ISOLATED.append("--map-root-user")


def why_no_namespaces():
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"{missing[0]} is not installed"
    trial = [*ISOLATED, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    done = subprocess.run(trial, capture_output=True, text=True)
    return done.returncode and f"network namespaces cannot be made: {done.stderr.strip()}"


@pytest.mark.slow
def test_a_lost_node_fails_its_ranks_and_is_routed_around(vision_folder):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    scenario = [sys.executable, Path(__file__).with_name("ray_scenario.py"), vision_folder]
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths are too long for sockets.
        done = subprocess.run(
            [*ISOLATED, *scenario],
            env=os.environ | {"RAY_TMPDIR": folder, "PYTHONPATH": str(Path(__file__).parents[1])},
            capture_output=True,
            text=True,
            timeout=300,
        )
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-5000:]
    assert re.search(r"failed after .*: rank \d (has not answered|was lost)", done.stdout)
    assert "a replica went on" in done.stdout
