"""What a file says about its tensors and signatures, in LiteRT's terms."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkiln.formats.tflite.flatbuffer import numbers, text
from tensorkiln.formats.tflite.tensors import Tensor
from tensorkiln.ir.types import STRING

Details = dict[str, Any]


def tensor_details(index: int, stored: Any, tensor: Tensor, shape: tuple[int, ...]) -> Details:
    """`stored` is the schema's object for `tensor`, and `shape` the one that it has now."""
    parameters = stored.quantization
    scales = numbers(parameters.scale) if parameters else ()
    zero_points = numbers(parameters.zeroPoint) if scales else ()
    dtype = np.bytes_ if tensor.dtype == STRING else np.object_ if tensor.dtype is None else tensor.dtype.type
    return {
        "name": text(stored.name),
        "index": index,
        "shape": np.array(shape, np.int32),
        "shape_signature": np.array(numbers(stored.shapeSignature) or shape, np.int32),
        "dtype": dtype,
        "quantization": (scales[0], zero_points[0] if zero_points else 0) if len(scales) == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": np.array(scales, np.float32),
            "zero_points": np.array(zero_points, np.int32),
            "quantized_dimension": parameters.quantizedDimension if scales else 0,
            "block_size": 0,
        },
        "sparsity_parameters": {},
    }


def signature_indices(entries: Any) -> dict[str, int]:
    """The tensor of each name on one side of a signature, in the order of the names."""
    return dict(sorted((text(entry.name), entry.tensorIndex) for entry in entries or ()))
