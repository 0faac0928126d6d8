"""Draws what a detector has found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import IO, Any

from PIL import Image, ImageColor, ImageDraw, ImageFont


def write_drawing(picture: Image.Image, found: Sequence[Mapping[str, Any]], file: IO[bytes], suffix: str) -> None:
    """The picture with the boxes, in a colour for each class."""
    drawn = picture.copy()
    drawn.info.clear()  # a colour profile would be that of the file's own colours, such as CMYK
    pen, thickness = ImageDraw.Draw(drawn), max(2, max(picture.size) // 400)
    font = ImageFont.load_default(7 * thickness)
    for item in reversed(found):
        colour = ImageColor.getrgb(f"hsv({item['class'] * 137 % 360}, 75%, 100%)")
        pen.rectangle(item["box"], outline=colour, width=thickness)
        caption = f"{item['label'] or item['class']} {item['score']:.2f}"
        _, _, width, height = pen.textbbox((2 * thickness, thickness), caption, font)
        left, top = max(0, min(item["box"][0], picture.width - width)), max(0, item["box"][1] - height)
        pen.rectangle((left, top, left + width, top + height), colour)
        pen.text((left + thickness, top), caption, "black", font)
    drawn.save(file, Image.registered_extensions()[suffix.lower()])
