"""The test suite's own rules."""

import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent


def test_tests_that_need_no_checkpoint_import_no_pytorch():
    script = "import sys, pytest; sys.modules['torch'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    paths = [TESTS / "scheduler", TESTS / "requests" / "test_sampler.py", TESTS / "utils"]
    subprocess.run([sys.executable, "-c", script, "--collect-only", "-qq", *paths], check=True)
