"""The blocks that the families of transformers share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.types import FLOAT32, UnknownType
from tensorkiln.tasks.text import ports
from tensorkiln.tasks.text.checkpoint import Checkpoint, Stored
from tensorkiln.tasks.text.network import Network
from tensorkiln.tasks.text.rope import Rope


class Blocks(Network, ABC):
    """Values are [batch, tokens, width]. Only `attend` and `recall` may look from one token to another."""

    tokens: Value
    positions: Value

    def __init__(self, build: NativeBuilder, checkpoint: Checkpoint, format: str | None) -> None:
        super().__init__(build, checkpoint, format)
        self.metadata: dict[str, str] = {}
        self._waves: dict[Rope, list[Value]] = {}

    def vocabulary(self, embedding: str, rows: int, width: int, *, is_tied: bool) -> tuple[Value, Stored]:
        """The embedded tokens, and the head. A checkpoint that ties the two may hold either, or both."""
        modules = [embedding, "lm_head"]
        if is_tied:
            modules = [module for module in modules if f"{module}.weight" in self.checkpoint] or [embedding]
        tables = [self.table(module, rows, width) for module in modules]
        self.build.origin = embedding
        return self.embedded(self.tokens, tables[0], width), tables[-1]

    def head(self, x: Value, weights: Stored) -> Value:
        self.build.origin = "lm_head"
        return self.product(x, weights)

    def mixed(self, x: Value) -> Value:
        """Marks the stream after a layer's attention. From the last on, only the tokens with logits are computed."""
        self.tensors[ports.INNER_MIXED] = x
        if self.calibration:
            self.calibration.keep_only(x)
        return x

    def rotated(self, heads: Value, rope: Rope) -> Value:
        """Of [batch, tokens, heads, depth]. The angles are in float32, as the models were trained."""
        if rope not in self._waves:
            build, origin = self.build, self.build.origin
            build.origin = "rotary_emb"
            frequencies = Value.of(np.array(rope.frequencies, FLOAT32).reshape(1, 1, 1, -1))
            if rope.long_frequencies:
                is_long = build("unsqueeze", self.tensors[ports.INNER_LENGTHS], axes=(2, 3)) > rope.long_after
                frequencies = build("where", is_long, np.array(rope.long_frequencies, FLOAT32), frequencies)
                self.metadata[ports.LONG_AFTER_KEY] = str(rope.long_after)
            angles = build("unsqueeze", build("cast", self.positions, dtype="float32"), axes=(2, 3)) * frequencies
            self._waves[rope] = [build(wave, angles) * rope.magnitude for wave in ("cos", "sin")]
            build.origin = origin
        return self.build("rotate", heads, *self._waves[rope])

    @abstractmethod
    def attend(
        self,
        projections: Sequence[Value],
        layer: int,
        heads: tuple[int, int, int],
        window: int | None = None,
        scale: float | None = None,
    ) -> Value:
        """`heads` are the numbers of those of the queries and of the keys, and their size."""

    def recall(self, x: Value, layer: int, width: int, distance: int) -> Sequence[Value]:
        """What stood 1 to `distance` positions before."""
        raise NotImplementedError

    def gated(
        self, x: Value, modules: Sequence[str], width: int, inner: int, activation: str, *, bias: bool = False
    ) -> Value:
        """The modules are the gate, the way up and the way down. The first two may be one."""
        if len(modules) == 2:
            gate, up = self.split(self.linear(x, modules[0], width, 2 * inner, bias=bias), inner, inner)
            gate = self.activated(gate, activation)
        else:
            gate = self.activated(self.linear(x, modules[0], width, inner, bias=bias), activation)
            up = self.linear(x, modules[1], width, inner, bias=bias)
        return self.linear(gate * up, modules[-1], inner, width, bias=bias)

    def experts(
        self, x: Value, shares: Value, choices: Value, module: str, sizes: tuple[int, int, int, int], activation: str
    ) -> Value:
        """The sum of the chosen gated experts' results, by their shares.

        `sizes` are the numbers of experts and of a token's choices, the width, and an expert's inner width.
        """
        build, (count, chosen, width, inner) = self.build, sizes
        build.origin = module
        order, inverse, bounds = build.add(
            "sort_into_groups", build("reshape", choices, -1), count=3, group_count=count
        )
        matrices = self._expert_matrices(module, count, width, inner)

        def product(rows: Value, name: str) -> Value:
            stack = self.stack(matrices[name], count, rows)
            return build(
                "grouped_linear", rows, stack.array, bounds, **({"format": stack.format} if stack.format else {})
            )

        rows = build("gather", build("reshape", x, -1, width), order / chosen)
        results = product(
            self.activated(product(rows, "gate_proj"), activation) * product(rows, "up_proj"), "down_proj"
        )
        places = build("reshape", inverse, *(build("size", choices, axis=axis) for axis in range(3)))
        terms: list[Value] = [
            build("gather", results, build("squeeze", place, axes=(2,))) * share
            for place, share in zip(*(self.split(each, *[1] * chosen) for each in (places, shares)), strict=True)
        ]
        return sum(terms[1:], terms[0])

    def _expert_matrices(self, module: str, count: int, width: int, inner: int) -> dict[str, dict[str, Stored]]:
        """A checkpoint has each expert's matrices, or a stack for each projection, or one for both of the first two."""
        take, shapes = self.checkpoint.take, {"gate_proj": (inner, width), "up_proj": (inner, width)}
        shapes["down_proj"] = (width, inner)
        stacks = {}
        for place, (name, shape) in enumerate(shapes.items()):
            if (whole := f"{module}.{name}") in self.checkpoint:
                parts = {whole: take(whole, count, *shape)}
            elif (both := f"{module}.gate_up_proj") in self.checkpoint:
                stored = take(both, count, 2 * inner, width)
                parts = {both: Stored(stored.array[:, place * inner :][:, :inner], stored.format)}
            else:
                names = (f"{module}.{number}.{name}.weight" for number in range(count))
                parts = {each: take(each, *shape) for each in names}
            stacks[name] = parts
        return stacks


def keep_rows(graph: Graph, stream: Value, wanted: Value) -> None:
    """All that follows from the stream is computed only for the wanted tokens."""
    build, stand_in = NativeBuilder(graph, next(node for node in graph if stream in node.inputs)), Value(UnknownType())
    stream.replace_with(stand_in)
    stand_in.replace_with(build("gather", stream, wanted, axis=1))
