"""The blocks that decoders share. A program has the inputs and outputs that exporters give a decoder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT32, INT64
from tensorkiln.tasks.text import ports
from tensorkiln.tasks.text.calibration import Calibration
from tensorkiln.tasks.text.checkpoint import Checkpoint, Stored
from tensorkiln.tasks.text.network import Network
from tensorkiln.tasks.text.rope import Rope

if TYPE_CHECKING:
    from tensorkiln.tasks.text.families import Family

_BATCH, _NEW, _TOTAL = "batch_size", "sequence_length", "total_sequence_length"


def build_program(family: Family, checkpoint: Checkpoint, format: str | None, sample: Sequence[int]) -> Program:
    """With the tokens of a `sample`, weights are rounded so as to suit it."""
    with NativeBuilder(Graph()).active() as build:
        logits = family.logits(net := Blocks(build, checkpoint, format, sample))
        return net.program(
            {Port(ports.LOGITS, FLOAT32, (_BATCH, _NEW, "vocabulary")): logits, **net.presents}, net.metadata
        )


class Blocks(Network):
    """Values are [batch, tokens, width]. Only `attend` and `recall` may look from one token to another."""

    def __init__(self, build: NativeBuilder, checkpoint: Checkpoint, format: str | None, sample: Sequence[int]) -> None:
        super().__init__(build, checkpoint, format)
        self.calibration = Calibration() if sample else None
        self.presents: dict[Port, Value] = {}
        self.metadata: dict[str, str] = {}
        self.tokens = self.input(Port(ports.TOKENS, INT64, (_BATCH, _NEW)), np.array([sample], INT64))
        mask = self.input(Port(ports.MASK, INT64, (_BATCH, _TOTAL)), np.ones((1, len(sample)), INT64))
        build.origin = ports.MASK
        lengths, count = build("reduce", mask, combiner="add", axes=(1,)), build("size", self.tokens, axis=1)
        self._lengths = [lengths - 1, build("size", mask, axis=1)]
        self.positions = build("maximum", lengths - count, 0) + build("unsqueeze", build("iota", count), axes=(0,))
        self.tensors |= {ports.INNER_POSITIONS: self.positions, ports.INNER_LENGTHS: lengths}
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

    def attend(
        self,
        projections: Sequence[Value],
        layer: int,
        heads: tuple[int, int, int],
        window: int | None = None,
        scale: float | None = None,
    ) -> Value:
        """`heads` are the numbers of those of the queries and of the keys, and their size."""
        (query_heads, key_heads, size), names = heads, [f"{layer}.key", f"{layer}.value"]
        shape = (_BATCH, key_heads, "past_sequence_length", size)
        empty = np.zeros((1, key_heads, 0, size), FLOAT32)
        pasts = [self.input(Port(f"past_key_values.{name}", FLOAT32, shape), empty) for name in names]
        attributes = {"heads": query_heads, "key_heads": key_heads, "window": window, "scale": scale}
        mixed, *presents = self.build.add(
            "decoder_attention", *projections, *pasts, *self._lengths, count=3, **attributes
        )
        for name, present in zip(names, presents, strict=True):
            self.presents[Port(f"present.{name}", FLOAT32, (_BATCH, key_heads, _TOTAL, size))] = present
        return mixed

    def recall(self, x: Value, layer: int, width: int, distance: int) -> Sequence[Value]:
        """What stood 1 to `distance` positions before."""
        shape = (_BATCH, distance, width)
        past = self.input(Port(f"past_conv.{layer}", FLOAT32, shape), np.zeros((1, distance, width), FLOAT32))
        *earlier, present = self.build.add("decoder_history", x, past, count=distance + 1, distance=distance)
        self.presents[Port(f"present_conv.{layer}", FLOAT32, shape)] = present
        return earlier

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
