"""Runs the tests that need an NVIDIA GPU against a stand-in for its driver, in a process of their own."""

import os
import shutil
import subprocess
import sys

import pytest
from support.processes import TESTS

FILES = ["stand_in/driver_cases.py", "test_runs.py", "test_tensor_cores.py", "test_commands.py", "test_kernel_cache.py"]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="the stand-in needs Linux and g++")
@pytest.mark.slow
def test_against_a_stand_in():
    options = ["-q", "-p", "backends.gpu.stand_in.plugin", "-p", "no:cacheprovider", "--capture=sys", "--tb=short"]
    chosen = ["-k", "driver_cases or cuda]", *(TESTS / "backends/gpu" / name for name in FILES)]
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    command = [sys.executable, "-m", "pytest", *options, *chosen]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
