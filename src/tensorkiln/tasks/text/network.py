"""Writes a checkpoint's layers in the native vocabulary, with its weights as they are or rounded to blocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT32, Array, UnknownType
from tensorkiln.tasks.text.calibration import Calibration
from tensorkiln.tasks.text.checkpoint import Checkpoint, Stored
from tensorkiln.tasks.text.rounding import encode_rows
from tensorkiln.tasks.text.scratch import Scratch

_CHUNK_ELEMENTS = 1 << 16  # with their codes, they stay in the level-2 cache
_TABLE_FORMAT = "q8_0"  # at 4 bits, the embedding and the head lose as much as all the layers together
_ACTIVATIONS: dict[str, tuple[str, dict[str, bool]]] = {
    **dict.fromkeys(("silu", "swish"), ("silu", {})),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), ("gelu", {"approximate": True})),
    "gelu": ("gelu", {}),
    "tanh": ("tanh", {}),
    "sigmoid": ("sigmoid", {}),
}


class Network:
    """Modules are named as in transformers. The builder must be active."""

    def __init__(self, build: NativeBuilder, checkpoint: Checkpoint, format: str | None) -> None:
        """With a GGML `format`, matrices of floats are rounded to it. Others stay views of the checkpoint."""
        self.build, self.checkpoint, self._format = build, checkpoint, format
        self.tensors: dict[str, Value] = {}
        """The inner ones that get a name."""
        self.calibration: Calibration | None = None
        self._inputs: list[Port] = []
        self._scratch = Scratch(4 * checkpoint.size + (1 << 24))

    def input(self, port: Port, sample: Array | None = None) -> Value:
        """The sample is for the calibration."""
        self._inputs.append(port)
        value = self.build.graph.add_input(UnknownType(), port.name)
        if self.calibration and sample is not None:
            self.calibration.inputs[value] = sample
        return value

    def program(self, outputs: Mapping[Port, Value], metadata: Mapping[str, str] | None = None) -> Program:
        self.checkpoint.check_all_taken()
        (graph := self.build.graph).set_outputs(list(outputs.values()))
        tensors = {value.name: value for value in graph.inputs} | {port.name: outputs[port] for port in outputs}
        sources, tensors = self.checkpoint.shards, self.tensors | tensors
        return Program(graph, self._inputs, list(outputs), tensors, metadata or {}, sources, self._release_pages)

    def _release_pages(self) -> None:
        self.checkpoint.release_pages()
        self._scratch.release_pages()

    # Weights

    def floats(self, name: str, *shape: int) -> Array:
        return self.checkpoint.take(name, *shape).floats()

    def table(self, module: str, rows: int, width: int) -> Stored:
        """An embedding, or a head."""
        stored = self.checkpoint.take(f"{module}.weight", rows, width)
        return self.joined({f"{module}.weight": stored}, self._format and _TABLE_FORMAT)

    def joined(self, matrices: Mapping[str, Stored], format: str | None, x: Value | None = None) -> Stored:
        """The rows of matrices of one type, of which floats are rounded to `format`. Any axes may count the rows.

        `x` is what they will multiply.
        """
        first = next(iter(matrices.values()))
        rounds = format is not None and first.format is None
        if len(matrices) == 1 and first.array.ndim == 2 and not rounds:
            return first

        importance = self.calibration.importance(x) if x and rounds and self.calibration else None

        def parts() -> Iterator[Array]:
            for name, matrix in matrices.items():
                for part in np.array_split(
                    matrix.array, min(1 + matrix.array.size // _CHUNK_ELEMENTS, len(matrix.array))
                ):
                    rows = part.reshape(-1, part.shape[-1])
                    try:
                        yield encode_rows(rows.astype(FLOAT32), format, importance) if rounds and format else rows
                    except OverflowError:
                        raise ModelError(f"the tensor {name} holds values that are not finite, or too large") from None
                self.checkpoint.release_pages()

        return Stored(self._scratch.keep(parts()), format if rounds else first.format)

    def stack(self, matrices: Mapping[str, Stored], count: int, x: Value) -> Stored:
        """As so many matrices of one shape."""
        [first, *others] = matrices.values()
        if not others and (first.format or not self._format):
            return first
        if len({(each.format, each.array.dtype) for each in matrices.values()}) > 1:
            raise UnsupportedError(f"the tensors from {next(iter(matrices))} on are of several types")
        rows = self.joined(matrices, self._format, x)
        return Stored(rows.array.reshape(count, -1, rows.array.shape[-1]), rows.format)

    # Layers

    def embedded(self, indices: Value, table: Stored, width: int) -> Value:
        if table.format:
            return self.build("ggml_gather", table.array, indices, format=table.format, extent=width)
        return self.build("cast", self.build("gather", table.array, indices), dtype="float32")

    def looked_up(self, indices: Value, module: str, rows: int, width: int) -> Value:
        """In a small table, which is not rounded."""
        return self.embedded(indices, self.checkpoint.take(f"{module}.weight", rows, width), width)

    def product(self, x: Value, weights: Stored) -> Value:
        if weights.format:
            return self.build("ggml_linear", x, weights.array, format=weights.format)
        return self.build("linear", x, weights.array)

    def projections(self, x: Value, matrices: Mapping[str, Stored], biases: Sequence[Array] = ()) -> list[Value]:
        """By each module's matrix. Neighbours in one block format make one product, and are then taken apart."""
        results: list[Value] = []
        for _, group in itertools.groupby(matrices, lambda name: matrices[name].format or self._format or name):
            widths = {name: matrices[name].array[..., 0].size for name in group}
            self.build.origin = "+".join(widths)
            whole = self.product(x, self.joined({f"{name}.weight": matrices[name] for name in widths}, self._format, x))
            if biases:
                whole = whole + np.concatenate(biases[len(results) : len(results) + len(widths)])
            results += self.split(whole, *widths.values())
        return results

    def linears(self, x: Value, depth: int, widths: Mapping[str, int], *, bias: bool = False) -> list[Value]:
        matrices = {name: self.checkpoint.take(f"{name}.weight", width, depth) for name, width in widths.items()}
        return self.projections(x, matrices, [self.floats(f"{name}.bias", widths[name]) for name in widths if bias])

    def linear(self, x: Value, module: str, depth: int, width: int, *, bias: bool = False) -> Value:
        return self.linears(x, depth, {module: width}, bias=bias)[0]

    def split(self, x: Value, *widths: int) -> list[Value]:
        starts = itertools.accumulate(widths[:-1], initial=0)
        parts = zip(starts, widths, strict=True)
        return [self.build("narrow", x, *part, axis=-1) for part in parts] if widths[1:] else [x]

    def reshaped(self, x: Value, kept: int, *sizes: int) -> Value:
        """So many first axes stay."""
        return self.build("reshape", x, *(self.build("size", x, axis=axis) for axis in range(kept)), *sizes)

    def rms_norm(self, x: Value, module: str, width: int, epsilon: float, offset: float = 0) -> Value:
        self.build.origin = module
        return self.build("rms_norm", x, self.floats(f"{module}.weight", width) + offset, epsilon=epsilon)

    def layer_norm(self, x: Value, module: str, width: int, epsilon: float, *, bias: bool = True) -> Value:
        self.build.origin = module
        shift = self.floats(f"{module}.bias", width) if bias else None
        return self.build("layer_norm", x, self.floats(f"{module}.weight", width), shift, epsilon=epsilon)

    def activated(self, x: Value, activation: str) -> Value:
        if activation == "relu":
            return self.build("maximum", x, 0.0)
        if activation not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {activation!r} is not one of relu, {', '.join(_ACTIVATIONS)}")
        return self.build(_ACTIVATIONS[activation][0], x, **_ACTIVATIONS[activation][1])
