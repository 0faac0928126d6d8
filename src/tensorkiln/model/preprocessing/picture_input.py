"""A model's input as a place for pictures: its layout, and the preprocessing with every default filled in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.program import INPUTS_KEY, Port
from tensorkiln.ir.types import FLOAT32, Array, DType, is_float
from tensorkiln.model.preprocessing.declared import Declared, Fitting
from tensorkiln.model.preprocessing.detectors import FAMILIES, Family, Resampling, possible_heads
from tensorkiln.model.preprocessing.geometry import Placement, place, within_edges
from tensorkiln.model.preprocessing.metadata import UNTOLD, Metadata, declared_for
from tensorkiln.model.preprocessing.normalisations import PRESETS, PRESETS_TEXT, Normalisation
from tensorkiln.model.preprocessing.options import Preprocessing

PADDING = 114
"""The grey that YOLO models are trained with."""

_NO_DETECTOR = Family("crop", None)
_FIRST_RELEASE_HEADS = ("ssd", "yolox", "yolov5", "yolov8")
_SLACK_LEVELS = 2


class UnknownNormalisationError(InputError):
    """No picture can be given to this input until the user says how."""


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
    fitting: Fitting
    normalisation: Normalisation
    origin: str | None
    """What declares the normalisation, if that is where it comes from."""
    step: float
    zero_point: int
    resampling: Resampling = field(default_factory=Resampling)

    def placed(self, picture: tuple[int, int]) -> Placement:
        """A height or a width that the model leaves open follows the picture's proportions, or else its size."""
        (height, width), (rows, columns), fitting = self.layout.size, picture, self.fitting
        multiple = self.resampling.multiple
        if fitting.edges and isinstance(height, str) and isinstance(width, str):
            height, width = within_edges(picture, fitting.edges, multiple=multiple)
        if isinstance(height, str):
            height = rows if isinstance(width, str) else max(1, round(rows * width / columns))
        if isinstance(width, str):
            width = max(1, round(columns * height / rows))
        return place(picture, (height, width), fitting.resize, fitting.share, truncates=bool(multiple))

    def encode(self, pixels: Array) -> Array:
        """From RGB or grey pixels of the input's own size, channels last."""
        ordered = pixels[..., ::-1] if self.normalisation.channel_order == "bgr" else pixels
        values = (ordered - np.array(self.normalisation.mean, FLOAT32)) * np.array(self.normalisation.scale, FLOAT32)
        if not is_float(self.dtype):
            values = integers(values, self.step, self.zero_point, self.dtype)
        values = np.moveaxis(values, -1, 0) if self.layout.is_planar else values
        batch = [size if isinstance(size, int) else 1 for size in self.layout.batch]
        return np.ascontiguousarray(np.broadcast_to(values, (*batch, *values.shape)), self.dtype)


def integers(values: Array, step: float, zero_point: int, dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    return np.asarray(np.clip(np.rint(values / np.float32(step)) + zero_point, limits.min, limits.max), dtype)


def picture_input(
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    given: Preprocessing,
    metadata: Metadata | None,
    head: str | None = None,
) -> PictureInput:
    """What the user gives comes first, then what the model declares, and then what a detector's family does.

    Without a `head`, that is told from the outputs if they leave no doubt.

    `metadata` is None for the pickles and batch jobs of the first release. To give the answers that they gave,
    they read no declaration, and a model of no family takes pixels from 0 to 1.
    """
    port, layout = picture_port(inputs, given.input)
    assert port.dtype is not None
    declared = Declared()
    if metadata and (is_float(port.dtype) or port.scale or INPUTS_KEY in metadata):  # plain integers take the pixels
        is_needed = port.dtype.itemsize > 1 and not (given.normalise or given.scale)
        declared = declared_for(port.name, metadata, is_needed=is_needed)
    if declared.fitting and declared.fitting.size and all(isinstance(size, str) for size in layout.size):
        layout = replace(layout, size=declared.fitting.size)
    family = FAMILIES[head] if head else _evident_family(outputs, layout, metadata)
    fitting, usual = declared.fitting or Fitting(family.resize), family.normalisation
    fitting = replace(fitting, resize=given.resize, share=(1.0, 1.0)) if given.resize else fitting
    known = PRESETS.get(given.normalise or "") or declared.normalisation or usual
    known = known or (PRESETS["unit"] if metadata is None else None)
    order = given.channel_order or _usual_order(layout, known, declared.channel_order, usual)
    is_given = bool(given.normalise or given.mean or given.scale)
    takes_pixels = port.dtype.itemsize == 1 and not is_given and not _refines_pixels(declared.normalisation, port)
    step, zero_point = _quantisation(port, takes_pixels=takes_pixels)
    if not is_float(port.dtype) and (takes_pixels or not port.scale):
        if given.normalise not in (None, "raw"):
            raise InputError(f"input {port.name!r} is plain {port.dtype}, which takes the pixels with no normalisation")
        known = PRESETS["raw"]
    normalisation = _overridden(port.name, known, given, order)
    origin = declared.origin if known is declared.normalisation and not is_given else None
    if max(len(normalisation.mean), len(normalisation.scale), np.size(given.mean or 0)) > layout.channels:
        raise InputError(f"input {port.name!r} has one channel: the mean and the scale must each be one number")
    return PictureInput(port.name, port.dtype, layout, fitting, normalisation, origin, step, zero_point)


def _evident_family(outputs: Sequence[Port], layout: Layout, metadata: Metadata | None) -> Family:
    heads = possible_heads(outputs, layout.size, metadata or {})
    heads = [head for head in heads[:1] if head in _FIRST_RELEASE_HEADS] if metadata is None else heads
    preparations = {(FAMILIES[head].resize, FAMILIES[head].normalisation) for head in heads}
    return Family(*preparations.pop()) if len(preparations) == 1 else _NO_DETECTOR


def _usual_order(
    layout: Layout, known: Normalisation | None, declared: str | None, family: Normalisation | None
) -> str:
    if takes_frames(layout.size, "bgr") or (known and known.channel_order == "bgr"):
        return "bgr"
    return declared or (family.channel_order if family else "rgb")


def _overridden(name: str, known: Normalisation | None, given: Preprocessing, order: str) -> Normalisation:
    if given.scale:  # one that is given alone applies to the pixels as they are
        return Normalisation.of(given.mean or 0, given.scale, order)
    if known is None:
        advice = "Give --scale with --mean, or" if given.mean else "Give --mean and --scale, or"
        raise UnknownNormalisationError(
            f"how pictures are normalised for input {name!r} is unknown: {UNTOLD}. {advice} a preset such as "
            f"--normalise imagenet (in Python, normalise='imagenet'). The presets are {PRESETS_TEXT}"
        )
    known = known.ordered(order)
    return Normalisation.of(given.mean or known.mean, known.scale, order)


def _quantisation(port: Port, *, takes_pixels: bool) -> tuple[float, int]:
    """(step, zero point). Whatever a model's normalisation, its quantisation spreads the pixels over a byte."""
    if port.dtype is None or is_float(port.dtype):
        return 1.0, 0
    if takes_pixels:
        return 1.0, int(np.iinfo(port.dtype).min)
    if isinstance(port.scale, tuple) or isinstance(port.zero_point, tuple):
        raise InputError(f"input {port.name!r} is quantised for each channel: it takes no mean or scale")
    return port.scale or 1.0, port.zero_point or 0


def _refines_pixels(normalisation: Normalisation | None, port: Port) -> bool:
    """Whether it fills the byte once it is quantised, and yet differs from the pixels, as with a mean for each channel.

    One that leaves most of the byte unused, or overflows it, is not what the model was quantised for.
    """
    if not normalisation or not isinstance(port.scale, float) or isinstance(port.zero_point, tuple):
        return False
    assert port.dtype is not None
    ends = np.array([[0], [255]])
    levels = (ends - normalisation.mean) * normalisation.scale / port.scale + (port.zero_point or 0)
    distance = np.abs(levels - np.iinfo(port.dtype).min - ends).max()
    return bool(_SLACK_LEVELS < distance < 255 / 4)


def picture_port(inputs: Sequence[Port], name: str | None) -> tuple[Port, Layout]:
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
