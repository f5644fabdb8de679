"""Every way in ends cleanly: no thread is left to run into the interpreter's end."""

import signal
import subprocess
import sys

import pytest

# It is registered first, so it runs last.
WITNESS = """
import atexit, sys, threading
atexit.register(lambda: print("left:", [t.name for t in threading.enumerate() if t.daemon]))
import asyncio, foveal
from foveal.cli import main
from foveal.engine.engine import Engine
from foveal.parallel.executor import InProcessExecutor
import time
# A watcher that is slow to look is certain to be still there, unless it is waited for.
InProcessExecutor.progress = lambda self: time.sleep(1) or 0
model, folder = sys.argv[1:]
params = foveal.SamplingParams(max_tokens=2)
"""
LINGER = "time.sleep(0.6)"
WAYS = {
    "command": "Engine.step = lambda *a, step=Engine.step, **k: time.sleep(0.6) or step(*a, **k)\n"
    "open(folder + '/in.jsonl', 'w').write('{\"prompt\": \"a\"}')\n"
    "main(['batch', model, folder + '/in.jsonl', '-o', folder + '/out', '--max-tokens=1'])",
    "unfinished job": "rows = foveal.run_batch(model, [{'prompt': 'a'}] * 3, max_tokens=2)\n"
    f"next(rows); {LINGER}",
    "AsyncLLM": f"llm = foveal.AsyncLLM(model); {LINGER}",
    "AsyncLLM, shut down": f"llm = foveal.AsyncLLM(model); {LINGER}; llm.shutdown()",
    "AsyncLLM, collected on its own thread": f"llm = [foveal.AsyncLLM(model)]; {LINGER}\n"
    "llm[0]._client.replicas.loops[0].call(llm.clear); time.sleep(0.1)",
    "replicas": "llm = foveal.LLM(model, data_parallel_size=2); llm.generate('a', params)",
}


@pytest.mark.parametrize("way", WAYS)
def test_no_daemon_thread_outlives_the_program(text_folder, tmp_path, way):
    command = [sys.executable, "-c", WITNESS + WAYS[way], text_folder, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    # tqdm's monitor runs only Python, and tqdm joins it where it can.
    assert "foveal" not in done.stdout.rpartition("left:")[2]
    assert "left:" in done.stdout


INTERRUPTED = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
module = sys.argv.pop(1)

class Interrupter:
    def find_spec(self, name, *_):
        if name == module:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                if name != "numpy":
                    raise
            raise ImportError("as an extension module reports it")

sys.meta_path.insert(0, Interrupter())
from foveal.cli import main
sys.exit(main())
"""


@pytest.mark.parametrize("module", ["dataclasses", "argparse", "foveal.errors", "numpy"])
def test_ctrl_c_during_any_import_prints_no_traceback(text_folder, module):
    command = [sys.executable, "-c", INTERRUPTED, module, "chat", text_folder, "Hi"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (128 + signal.SIGINT, "")
