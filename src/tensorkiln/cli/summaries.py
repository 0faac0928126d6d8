"""Short accounts of ports and arrays: data for JSON, and text made from that data."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.cli.files import stored_dtype
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import Array, dtype_name, is_float, kind_of

Summary = dict[str, Any]

_MOST_VALUES_SHOWN = 10
_LONGEST_STRING_SHOWN = 40


def summarise_port(port: Port) -> Summary:
    summary: Summary = {
        "name": port.name,
        "dtype": None if port.dtype is None else dtype_name(port.dtype),
        "shape": port.shape,
    }
    if port.key_dtype is not None:
        summary["key_dtype"] = dtype_name(port.key_dtype)
    if port.scale is not None:
        summary |= {"scale": port.scale, "zero_point": port.zero_point}
    return summary if port.kind == "tensor" else summary | {"kind": port.kind}


def type_text(summary: Mapping[str, Any]) -> str:
    sizes = "..." if summary["shape"] is None else ", ".join(map(str, summary["shape"]))
    text = f"{summary['dtype'] or 'unknown'}[{sizes}]"
    if "key_dtype" in summary:
        text = f"{summary['key_dtype']}, {summary['dtype']}"
    if "scale" in summary:
        scale, zero_point = summary["scale"], summary["zero_point"]
        text += f" scale {scale:.6g}, zero point {zero_point}" if isinstance(scale, float) else " scaled per channel"
    return f"{summary['kind']}<{text}>" if "kind" in summary else text


def summarise_array(name: str, array: Array) -> Summary:
    """The range and the mean are those of the finite elements; the others are counted."""
    summary = summarise_port(Port(name, array.dtype, array.shape))
    elements = array.astype(stored_dtype(array.dtype), copy=False).ravel()
    if elements.size <= _MOST_VALUES_SHOWN:
        summary["values"] = list(map(_plain, elements.tolist()))
    if kind_of(array.dtype) in ("string", "complex"):
        return summary if "values" in summary else summary | {"first": _plain(elements.item(0))}
    if is_float(array.dtype):
        summary |= {"nan": int(np.isnan(elements).sum()), "infinite": int(np.isinf(elements).sum())}
        elements = elements[np.isfinite(elements)]
    if elements.size:
        with np.errstate(over="ignore"):
            mean = float(elements.mean(dtype=np.float64))
        summary |= {"min": elements.min().item(), "max": elements.max().item(), "mean": _plain(mean)}
    return summary


def _plain(element: Any) -> Any:
    """JSON has no NaN, infinity or complex number: they become strings."""
    unwritable = isinstance(element, complex) or (isinstance(element, float) and not math.isfinite(element))
    return str(element) if unwritable else element


def content_text(summary: Mapping[str, Any]) -> str:
    def text(element: Any) -> str:
        if summary["dtype"] == "string":
            return repr(element[:_LONGEST_STRING_SHOWN]) + "..." * (len(element) > _LONGEST_STRING_SHOWN)
        return f"{element:.6g}" if isinstance(element, float) else str(element)

    if "values" in summary:
        return f"[{', '.join(map(text, summary['values']))}]"
    if "first" in summary:
        return f"[{text(summary['first'])}, ...]"
    parts = [f"{key} {text(summary[key])}" for key in ("min", "max", "mean") if key in summary]
    parts += [f"{summary[key]} {word}" for key, word in (("nan", "NaN"), ("infinite", "infinite")) if summary.get(key)]
    return ", ".join(parts)
