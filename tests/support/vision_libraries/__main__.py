import importlib
import os
import sys
from pathlib import Path

import numpy as np

from support.vision_libraries import PHOTOS, QUIET, package_of, photo

root, names = Path(sys.argv[1]).resolve(), sys.argv[2:]
settings = root / ".settings"
settings.mkdir(parents=True, exist_ok=True)
os.environ |= QUIET | dict.fromkeys(("YOLO_CONFIG_DIR", "YOLOV5_CONFIG_DIR", "SUPER_GRADIENTS_LOG_DIR"), str(settings))

import torch  # noqa: E402

for name in names:
    (root / name).mkdir(exist_ok=True)
    os.chdir(root / name)
    torch.manual_seed(0)
    with torch.no_grad():
        predict = importlib.import_module(f"{__package__}.from_{package_of(name)}").export(name)
        found = {f"{kind}.{key}": np.asarray(array) for kind in PHOTOS for key, array in predict(photo(kind)).items()}
    np.savez_compressed("answers.npz", **found)
    print(name, "finds", [len(found[f"{kind}.scores"]) for kind in PHOTOS])
