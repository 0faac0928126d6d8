"""Frigate's requests, and the rows that answer a frame."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.errors import InputError
from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.system.documents import typed

ROWS_SHAPE = 20, 6
"""Class, score, top, left, bottom and right."""
NOTHING = np.zeros(ROWS_SHAPE, FLOAT32).tobytes()
_LONGEST_HEADER = 4096
_DTYPES = ("uint8", "int8", "float16", "float32")


@dataclass(frozen=True)
class Header:
    model_request: bool = False
    model_data: bool = False
    model_name: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    model_type: str = ""


def read_header(parts: Sequence[memoryview]) -> Header:
    if not parts or len(parts[0]) > _LONGEST_HEADER:
        raise InputError(f"a request must start with a header of at most {_LONGEST_HEADER} bytes")
    try:
        return typed(json.loads(bytes(parts[0])), Header)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the header is not Frigate's JSON: {error}") from None


def read_body(parts: Sequence[memoryview]) -> memoryview:
    if len(parts) != 2:
        raise InputError(f"the request must have 2 parts, a header and bytes, but has {len(parts)}")
    return parts[1]


def read_tensor(header: Header, body: memoryview) -> Array:
    if header.dtype not in _DTYPES:
        raise InputError(f"the dtype is {header.dtype!r:.40}, and must be one of {', '.join(_DTYPES)}")
    if len(header.shape) not in (3, 4) or min(header.shape) < 1:
        raise InputError(f"the shape {header.shape!s:.80} is not that of a picture")
    if math.prod(header.shape) * np.dtype(header.dtype).itemsize != len(body):
        raise InputError(f"{len(body)} bytes are not {header.dtype} of the shape {header.shape!s:.80}")
    return np.require(np.frombuffer(body, header.dtype).reshape(header.shape), requirements="A")


def verdict(subject: str, is_loaded: bool) -> bytes:
    """The two fields always agree, since Frigate gives up on a model that is "available" but not loaded."""
    return json.dumps({subject: is_loaded, "model_loaded": is_loaded}).encode()
