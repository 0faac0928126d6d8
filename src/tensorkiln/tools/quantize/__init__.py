"""Quantises a model. Private but for `quantize`; this module imports none of the others until that is called."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln.formats.source import Location
from tensorkiln.model.loading import saved_bytes
from tensorkiln.model.model import Model
from tensorkiln.model.preprocessing.options import Preprocessing
from tensorkiln.model.reading import listed
from tensorkiln.tasks.vision import THRESHOLD

if TYPE_CHECKING:
    from tensorkiln.ops.unresolved import CustomOperator


def quantize(
    source: Location | Model,
    output: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    *,
    mode: str | None = None,
    calibration: str | None = None,
    percentile: float = 99.999,
    bias_correction: bool = True,
    block_size: int = 32,
    max_error: float | None = None,
    normalise: str | None = None,
    mean: float | Sequence[float] | None = None,
    scale: float | Sequence[float] | None = None,
    channel_order: str | None = None,
    resize: str | None = None,
    head: str | None = None,
    threshold: float = THRESHOLD,
    report: str | os.PathLike[str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Sequence[str] | Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    operators: Iterable[CustomOperator] = (),
    threads: int | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> dict[str, Any]:
    """Writes a quantised model as a .kiln file, and returns a report of its error, size and speed.

    Args:
        source: a float model, loaded or as for `load`, and likewise `shapes`, `inputs`, `outputs`, `signature`,
            `operators` and `threads`.
        data: a folder of .npz, .npy or image files, one sample in each.
        mode: "int8" (the default with data) or "int16", which need data; "dynamic" (the default without),
            "weights8", "weights4" or "float16".
        calibration: "mse" (the default for int8), "minmax" (that for int16), "percentile" or "entropy".
        percentile: of the values that each end of a range keeps, for calibration="percentile".
        bias_correction: cancel the shift that rounding the weights gives each channel's mean.
        block_size: how many weights share a scale in the modes "weights8" and "weights4".
        max_error: leave the most sensitive layers in floats, until no output's relative L2 error is above this on
            samples that are held out from calibration. With data it is 0.05 by default, or 0.2 for "weights4";
            `math.inf` quantises every layer.
        normalise, mean, scale, channel_order, resize: how images become inputs, as for `Preprocessing`.
        head, threshold: as for `load_detector`. On pictures, a detector's error is that of its matched boxes.
        report: also write the report here, as an HTML page.
        progress: called with an activity, how much of it is done, and its total, which is 0 if unknown.
    """
    from tensorkiln.tools.quantize.quantizer import Quantizer, Settings

    if isinstance(source, Model):
        operators, source = [*source.operators, *operators], saved_bytes(source)
    mode = mode or ("dynamic" if data is None else "int8")
    calibration = calibration or ("mse" if mode == "int8" else "minmax")
    settings = Settings(
        data, mode, calibration, percentile, bias_correction, block_size, max_error, threads, head, threshold
    )
    preprocessing = Preprocessing(
        normalise=normalise, resize=resize, channel_order=channel_order, mean=mean, scale=scale
    )
    wanted = {"shapes": shapes, "outputs": outputs, "signature": signature, "operators": listed(operators)}
    return Quantizer(settings, preprocessing, progress or (lambda *_: None)).run(
        source, wanted | {"inputs": inputs}, output, report
    )
