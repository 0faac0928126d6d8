"""Damaged files give an answer or an error. `scripts/fuzz_readers.py` has the long runs."""

import subprocess
import sys

import pytest
from support.paths import ROOT

SCRIPT = ROOT / "scripts/fuzz_readers.py"


@pytest.mark.skipif(sys.platform != "linux", reason="the caps need /proc")
def test_seeded_damage_to_every_format_finds_nothing():
    done = subprocess.run([sys.executable, SCRIPT, "small", "--count", "600"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = {line.split()[0]: line for line in done.stdout.splitlines()}
    for name in ("onnx", "tflite", "circle", "nnpackage", "kiln", "tensorflow"):
        assert "answer" in counts[name] and "ModelError" in counts[name]


@pytest.mark.skipif(sys.platform != "linux", reason="the caps need /proc")
def test_seeded_damage_to_gguf_files_finds_nothing():
    command = [sys.executable, SCRIPT, "gguf", "--count", "120", "--reference", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(outcome in done.stdout for outcome in ("answer", "ModelError", "UnsupportedError"))
