"""Lists the objects that a detector finds in pictures.

python examples/detect_objects.py ssd_mobilenet_v1.tflite photo.jpg another.png
"""

import sys

import tensorkiln

detector = tensorkiln.load_detector(sys.argv[1], threshold=0.5)
for path in sys.argv[2:]:
    for found in detector.detect(path):
        box = ",".join(f"{edge:.0f}" for edge in found.box)
        print(f"{path}: {found.label or found.index} {found.score:.2f} at {box}")
