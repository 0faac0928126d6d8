"""Lists the objects that a TFLite SSD finds in pictures, with the resizing compiled into the model.

python examples/detect_objects.py ssd_mobilenet_v1.tflite coco_labels.txt photo.jpg another.png
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import tensorkiln

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="its outputs are boxes, classes, scores and their count")
parser.add_argument("labels", type=Path, help="a name on each line, from class 0")
parser.add_argument("pictures", nargs="+")
arguments = parser.parse_args()

labels = arguments.labels.read_text("utf-8-sig").splitlines()
# A camera's or a decoder's frames would go in as they come, with "bgr", "nv12" or "i420".
model = tensorkiln.load(arguments.model, preprocessing=tensorkiln.Preprocessing("rgb", resize="stretch"))

for path in arguments.pictures:
    picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    outputs = model.run({model.inputs[0].name: np.asarray(picture)[None]})
    boxes, classes, scores, count = (array[0] for array in outputs.values())
    for at in np.flatnonzero(scores[: int(count)] >= 0.5):
        top, left, bottom, right = boxes[at].clip(0, 1) * (picture.size[::-1] * 2)
        print(f"{path}: {labels[int(classes[at])]} {scores[at]:.2f} at {left:.0f},{top:.0f},{right:.0f},{bottom:.0f}")
