"""A model's input as a place for pictures: its layout, and the preprocessing with every default filled in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln._media.detectors import detector_family
from tensorkiln._media.preprocessing import Preprocessing
from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import FLOAT32, Array, DType, is_float

PADDING = 114
"""The grey that YOLO models are trained with."""

_UNIT = (0.0,), (1 / 255,)
_RAW = (0.0,), (1.0,)
_DEFAULTS = {
    None: ("crop", "rgb", _UNIT),
    "ssd": ("stretch", "rgb", ((127.5,), (1 / 127.5,))),
    "yolox": ("letterbox-corner", "bgr", _RAW),
    "yolov5": ("letterbox", "rgb", _UNIT),
    "yolov8": ("letterbox", "rgb", _UNIT),
}


@dataclass(frozen=True)
class Layout:
    batch: tuple[int | str, ...]
    size: tuple[int | str, int | str]
    channels: int
    is_planar: bool


def frame_dimensions(frames: str) -> tuple[str, str]:
    """The names of the open sizes of an input that takes frames. In a saved model they alone tell the format."""
    return f"{frames}_height" + "*3/2" * (frames in ("nv12", "i420")), f"{frames}_width"


def takes_frames(size: tuple[int | str, int | str], *formats: str) -> bool:
    return any(size == frame_dimensions(frames) for frames in formats)


def layout_of(port: Port) -> Layout | None:
    """None for an input that cannot be a picture. Open channels are 3; a stack of matrices is of grey pictures."""
    shape = port.shape or ()
    if port.kind != "tensor" or len(shape) not in (3, 4) or port.dtype is None or port.dtype.kind in "Obc":
        return None
    first, middle, last = shape[-3:]
    if takes_frames((middle, last), "nv12", "i420"):
        return None
    if first != 3 and last in (1, 3):
        return Layout(shape[:-3], (first, middle), int(last), is_planar=False)
    if first in (1, 3):
        return Layout(shape[:-3], (middle, last), int(first), is_planar=True)
    if isinstance(first, str) and len(shape) == 3:
        return Layout((), (middle, last), 1, is_planar=True)
    if isinstance(first, str) and isinstance(middle, str) == isinstance(last, str):
        return Layout(shape[:-3], (middle, last), 3, is_planar=True)
    return None


@dataclass(frozen=True)
class PictureInput:
    """An element is `(pixel - mean) * scale`. An integer one is that over `step`, rounded, plus `zero_point`."""

    name: str
    dtype: DType
    layout: Layout
    detector: str | None
    resize: str
    channel_order: str
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    step: float
    zero_point: int

    def encode(self, pixels: Array) -> Array:
        """From RGB or grey pixels of the input's own size, channels last."""
        ordered = pixels[..., ::-1] if self.channel_order == "bgr" else pixels
        values = (ordered - np.array(self.mean, FLOAT32)) * np.array(self.scale, FLOAT32)
        if not is_float(self.dtype):
            values = integers(values, self.step, self.zero_point, self.dtype)
        values = np.moveaxis(values, -1, 0) if self.layout.is_planar else values
        batch = [size if isinstance(size, int) else 1 for size in self.layout.batch]
        return np.ascontiguousarray(np.broadcast_to(values, (*batch, *values.shape)), self.dtype)


def integers(values: Array, step: float, zero_point: int, dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    return np.asarray(np.clip(np.rint(values / np.float32(step)) + zero_point, limits.min, limits.max), dtype)


def picture_input(inputs: Sequence[Port], outputs: Sequence[Port], preprocessing: Preprocessing) -> PictureInput:
    """The outputs tell whether the model is a detector, whose family has defaults of its own."""
    port, layout = _chosen(inputs, preprocessing.input)
    assert port.dtype is not None
    detector = detector_family(outputs, *layout.size)
    resize, channel_order, (mean, scale) = _DEFAULTS[detector]
    channel_order = "bgr" if takes_frames(layout.size, "bgr") else channel_order
    step, zero_point = 1.0, 0
    if not is_float(port.dtype):
        if port.dtype.itemsize == 1 and preprocessing.mean is None and preprocessing.scale is None:
            # Whatever the model's normalisation, its quantisation spreads the pixels' range over the byte.
            (mean, scale), zero_point = _RAW, int(np.iinfo(port.dtype).min)
        elif port.scale is None:
            mean, scale = _RAW
        elif isinstance(port.scale, tuple) or isinstance(port.zero_point, tuple):
            raise InputError(f"input {port.name!r} is quantised for each channel: it takes no mean or scale")
        else:
            step, zero_point = port.scale, port.zero_point or 0
    # A scale that is given alone applies to the pixels as they are.
    means = np.ravel(preprocessing.mean or (mean if preprocessing.scale is None else 0.0))
    scales = np.ravel(preprocessing.scale or scale)
    if max(len(means), len(scales)) > layout.channels:
        raise InputError(f"input {port.name!r} has one channel: the mean and the scale must each be one number")
    return PictureInput(
        port.name,
        port.dtype,
        layout,
        detector,
        preprocessing.resize or resize,
        preprocessing.channel_order or channel_order,
        tuple(means.tolist()),
        tuple(scales.tolist()),
        step,
        zero_point,
    )


def _chosen(inputs: Sequence[Port], name: str | None) -> tuple[Port, Layout]:
    named = [port for port in inputs if name in (None, port.name)]
    if not named:
        takes = ", ".join(repr(port.name) for port in inputs) or "no inputs"
        raise InputError(
            f"there is no input {'for a picture' if name is None else repr(name)}: the model takes {takes}"
        )
    fitting = [(port, layout) for port in named if (layout := layout_of(port))]
    if not fitting:
        shapes = ", and ".join(f"input {port.name!r} has the shape {port.shape}" for port in named)
        raise InputError(f"a picture needs an input with a height, a width and 1 or 3 channels, but {shapes}")
    if len(fitting) > 1:
        raise InputError(f"say which input takes the picture: {' or '.join(repr(port.name) for port, _ in fitting)}")
    return fitting[0]
