"""What a user says about how pictures become a model's input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from tensorkiln.errors import UnsupportedError
from tensorkiln.model.preprocessing.geometry import RESIZES
from tensorkiln.model.preprocessing.normalisations import PRESETS, channel_numbers

if TYPE_CHECKING:
    from tensorkiln.model.preprocessing.picture_input import PictureInput

_CHOICES = {
    "frames": ("rgb", "bgr", "nv12", "i420"),
    "normalise": tuple(PRESETS),
    "resize": RESIZES,
    "channel_order": ("rgb", "bgr"),
}


@dataclass(frozen=True)
class Preprocessing:
    """How a picture of any size becomes a model's input. What is left as None is taken from the model.

    That is from its metadata, its preprocessor_config.json or its family. A normalisation is never guessed.

    Args:
        frames: what the caller passes: "rgb" or "bgr", of the shape (height, width, 3), or "nv12" or "i420", of the
            shape (height * 3 / 2, width). All are uint8, behind the model's own batch axis.
        normalise: a preset in place of `mean` and `scale`: "imagenet", "clip", "caffe", "signed" (-1 to 1),
            "unit" (0 to 1) or "raw" (0 to 255).
        resize: "crop" keeps the centre, "stretch" distorts, and "letterbox" pads on both sides. "letterbox-corner"
            pads below or on the right.
        channel_order: "rgb" or "bgr", as the model takes them.
        mean, scale: pixels, from 0 to 255, become `(pixel - mean) * scale`, which a quantised input then quantises.
            Each is one number, or one for each channel in the model's order.
        input: the name of the input, where several could take a picture.
    """

    frames: str = "rgb"
    _: KW_ONLY
    normalise: str | None = None
    resize: str | None = None
    channel_order: str | None = None
    mean: float | Sequence[float] | None = None
    scale: float | Sequence[float] | None = None
    input: str | None = None

    def __post_init__(self) -> None:
        """Numbers become tuples of floats, since the `repr` is part of the cache's key."""
        for name, known in _CHOICES.items():
            if (given := getattr(self, name)) not in known and (given is not None or name == "frames"):
                raise UnsupportedError(f"{name}={given!r}: it must be one of {', '.join(known)}")
        for name in ("mean", "scale"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, channel_numbers(name, given))
                if self.normalise:
                    raise UnsupportedError(f"normalise={self.normalise!r} sets the {name}: give only one of the two")


Preprocessing.__module__ = "tensorkiln"  # the name that pickles hold


@dataclass(frozen=True)
class Configured:
    """A `Preprocessing`, with the model's configuration files as they were when it was loaded.

    The machine code depends on both, so both are in the cache's key and in a pickle.
    """

    preprocessing: Preprocessing
    configs: Mapping[str, str] | None
    """None for a pickle of the first release, which read nothing from a model and guessed the normalisation."""
    settled: PictureInput | None = None
    """What a task has made of both."""
