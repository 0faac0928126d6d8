import subprocess
import sys

import pytest

SCATTERED = """
import mmap
from importlib.resources import files
import numpy as np
import tensorkiln

kept = []
for attempt in range(12):
    kept += [mmap.mmap(-1, 4096) for _ in range(300)]  # fills the small holes
    wall = mmap.mmap(-1, 3 << 30, prot=0)
    island = [mmap.mmap(-1, 4096) for _ in range(2)]
    kept += [wall, mmap.mmap(-1, 3 << 30, prot=0)]
    del kept[-3 - attempt % 5 : -2]  # frees a few pages, far from the rest
    kept.append(tensorkiln.load(str(files("tensorkiln.cli") / "digits.onnx")))
    [probabilities] = kept[-1].run({"images": np.ones((1, 1, 8, 8), np.float32)}).values()
    assert abs(probabilities.sum() - 1) < 1e-5
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it lays out a Linux process's memory")
def test_code_loads_where_the_free_pages_lie_gigabytes_apart():
    finished = subprocess.run([sys.executable, "-c", SCATTERED], capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
