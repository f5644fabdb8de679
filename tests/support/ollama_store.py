"""Ollama's store of models: written by hand, or by the program that FOVEAL_OLLAMA names."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import pytest

PROGRAM = os.environ.get("FOVEAL_OLLAMA", "")
needs_program = pytest.mark.skipif(not PROGRAM, reason="FOVEAL_OLLAMA names no program")
# Its server does the converting. In a network namespace, it can reach nothing.
CREATE = """
ip link set lo up
"$0" serve 2>/dev/null & trap "kill $!" EXIT
for _ in $(seq 200); do "$0" list 2>/dev/null && break; sleep 0.1; done
for file in "$@"; do "$0" create "$(basename "$file")" -f "$file" || exit; done
"""


def create(home, modelfiles):
    """`modelfiles` has each model's Modelfile, by its name. Returns the store."""
    for name, text in modelfiles.items():
        (home / name).write_text(text)
    command = ["unshare", "--map-root-user", "--net", "bash", "-c", CREATE, PROGRAM]
    own = {"HOME": str(home), "OLLAMA_HOST": "127.0.0.1:21434", "OLLAMA_NO_CLOUD": "1"}
    environment = own | {"PATH": os.environ["PATH"]}
    files = [home / name for name in modelfiles]
    done = subprocess.run([*command, *files], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return home / ".ollama" / "models"


def add(store, place, **layers):
    """Each layer is a file, a text or JSON. `place` is HOST/OWNER/MODEL/TAG."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, value in layers.items():
        if not isinstance(value, Path | str):
            value = json.dumps(value)
        data = value.read_bytes() if isinstance(value, Path) else value.encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    (path := store / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return path
