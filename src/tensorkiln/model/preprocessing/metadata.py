"""Finds what a model says about an input, among the conventions of those who export models."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields
from typing import Any

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.configs import MODEL_CONFIG, PREPROCESSOR_CONFIG, TIMM_KEY
from tensorkiln.ir.program import INPUTS_KEY
from tensorkiln.model.preprocessing.declared import Declared, Fitting
from tensorkiln.model.preprocessing.detectors import RFDETR_KEY
from tensorkiln.model.preprocessing.normalisations import PRESETS, Normalisation
from tensorkiln.model.preprocessing.processors import from_timm, from_transformers

Metadata = Mapping[str, str]

UNTOLD = f"neither the model's metadata nor a {PREPROCESSOR_CONFIG} beside it tells"
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError, UnsupportedError)
_PIXEL_RANGES = {
    "nominalrange_0_255": PRESETS["raw"],
    "normalized_0_1": PRESETS["unit"],
    "normalized_1_1": PRESETS["signed"],
    "nominalrange_16_235": Normalisation.of(-16 * 255 / 219, 219 / 255),
}


def declared_for(name: str, metadata: Metadata, *, is_needed: bool) -> Declared:
    """Of the input of that name. Damage is an error only if the answer `is_needed`, since the user has given none.

    The first source that tells the normalisation or the rate is the last to count: a file that lies beside a model
    which describes itself may be another model's.
    """
    facts: dict[str, Any] = {}
    try:
        for source in _sources(name, metadata):
            said = {field.name: value for field in fields(source) if (value := getattr(source, field.name))}
            facts = said | facts | {"origin": source.origin}
            if source.normalisation or source.sample_rate:
                break
    except ModelError as error:
        if is_needed:
            raise
        warnings.warn(str(error), stacklevel=1)
    return Declared(**facts)


def recorded(name: str, normalisation: Normalisation, fitting: Fitting) -> dict[str, str]:
    """The metadata that says so of an input."""
    return {INPUTS_KEY: json.dumps({name: asdict(normalisation) | {"fitting": asdict(fitting)}})}


def _sources(name: str, metadata: Metadata) -> Iterator[Declared]:
    with _interpreting("the model's metadata"):
        yield _from_record(json.loads(metadata.get(INPUTS_KEY, "{}")).get(name, {}))
        yield _from_properties({str(key).lower(): str(value).strip() for key, value in metadata.items()})
    with _interpreting(PREPROCESSOR_CONFIG):
        if PREPROCESSOR_CONFIG in metadata:
            yield from_transformers(json.loads(metadata[PREPROCESSOR_CONFIG]), PREPROCESSOR_CONFIG)
    with _interpreting(MODEL_CONFIG):
        if TIMM_KEY in metadata.get(MODEL_CONFIG, "") and (config := json.loads(metadata[MODEL_CONFIG]).get(TIMM_KEY)):
            yield from_timm(config, MODEL_CONFIG)


@contextmanager
def _interpreting(origin: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ModelError(f"cannot tell from {origin} how to prepare the input: {problem}") from None


def _from_record(record: Mapping[str, Any]) -> Declared:
    order = record.get("channel_order")
    return Declared(
        normalisation=Normalisation.of(record["mean"], record["scale"], order or "rgb") if "mean" in record else None,
        channel_order=order,
        fitting=Fitting(**record["fitting"]) if "fitting" in record else None,
        sample_rate=record.get("sample_rate"),
    )


def _from_properties(properties: Metadata) -> Declared:
    """ONNX's `metadata_props`, with keys in lower case."""
    if TIMM_KEY in properties:
        return from_timm(json.loads(properties[TIMM_KEY]), Declared.origin)
    if RFDETR_KEY in properties:
        said = json.loads(properties[RFDETR_KEY])
        normalisation = Normalisation.standardising(said["means"], said["stds"], said["pixel_scale"])
        return Declared(normalisation=normalisation, channel_order="rgb", fitting=Fitting("stretch"))
    if properties.get("author") == "Ultralytics":
        is_stretched = any("detr" in properties.get(key, "").lower() for key in ("description", "head"))
        resize = "crop" if properties.get("task") == "classify" else "stretch" if is_stretched else "letterbox"
        size = [int(side) for side in _numbers(properties.get("imgsz", ""))]
        fitting = Fitting(resize, size=(size[0], size[-1]) if size else None)
        return Declared(normalisation=PRESETS["unit"], channel_order="rgb", fitting=fitting)
    order = {"rgb": "rgb", "bgr": "bgr"}.get(properties.get("image.bitmappixelformat", "")[:3].lower())
    rates = _numbers(properties.get("sample_rate", properties.get("sampling_rate", "")))
    rate = int(rates[0]) if len(rates) == 1 else None
    return Declared(normalisation=_normalisation(properties, order or "rgb"), channel_order=order, sample_rate=rate)


def _normalisation(properties: Metadata, order: str) -> Normalisation | None:
    mean, deviation = (_numbers(properties.get(f"image_{key}", properties.get(key, ""))) for key in ("mean", "std"))
    # The mean 0 with the deviation 1 is written of pixels up to 1, and of pixels up to 255.
    if {len(mean), len(deviation)} <= {1, 3} and {*mean} | {1 - number for number in deviation} != {0}:
        found = Normalisation.standardising(mean, deviation, 1 if max(mean + deviation) > 1 else 1 / 255)
        return Normalisation(found.mean, found.scale, order)
    if properties.get("image.colorspacegamma", "").lower() == "linear":  # which no mean and scale can give
        return None
    return _PIXEL_RANGES.get(properties.get("image.nominalpixelrange", "").lower())


def _numbers(text: str) -> list[float]:
    """Of a list in any brackets or none. Empty for any other text."""
    try:
        return [float(item) for item in re.findall(r"[^][()\s,]+", text)]
    except ValueError:
        return []
