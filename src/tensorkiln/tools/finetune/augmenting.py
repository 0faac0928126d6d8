"""Mild changes to a picture, which leave its class as it is."""

from __future__ import annotations

import math

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

_MOST_DEGREES, _LEAST_SIDE, _MOST_TONE = 8.0, 0.85, 0.2


def augmented(picture: Image.Image, random: np.random.Generator, *, flips: bool) -> Image.Image:
    """A slightly turned part, of other brightness and contrast. What it lacks at a corner is the edge, repeated."""
    (width, height), angle = picture.size, math.radians(random.uniform(-_MOST_DEGREES, _MOST_DEGREES))
    margin, shares = math.ceil(max(width, height) * math.sin(abs(angle)) / 2), random.uniform(_LEAST_SIDE, 1, 2)
    wider = Image.fromarray(np.pad(np.asarray(picture), ((margin, margin), (margin, margin), (0, 0)), "edge"))
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]) * shares
    half = np.array([width, height]) / 2
    shift = half * (1 + random.uniform(-1, 1, 2) * (1 - shares)) + margin - turn @ half
    matrix = np.column_stack([turn, shift]).ravel().tolist()
    result = wider.transform(picture.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    for tone in (ImageEnhance.Brightness, ImageEnhance.Contrast):
        result = tone(result).enhance(1 + random.uniform(-_MOST_TONE, _MOST_TONE))
    return ImageOps.mirror(result) if flips and random.random() < 0.5 else result
