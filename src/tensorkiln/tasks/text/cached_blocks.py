"""A checkpoint's decoder, with the inputs and outputs that exporters give one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Graph, Value
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import FLOAT32, INT64
from tensorkiln.tasks.text import ports
from tensorkiln.tasks.text.blocks import Blocks
from tensorkiln.tasks.text.calibration import Calibration
from tensorkiln.tasks.text.checkpoint import Checkpoint
from tensorkiln.tasks.text.families import Family

_BATCH, _NEW, _TOTAL = "batch_size", "sequence_length", "total_sequence_length"


def build_program(family: Family, checkpoint: Checkpoint, format: str | None, sample: Sequence[int]) -> Program:
    """With the tokens of a `sample`, weights are rounded so as to suit it."""
    with NativeBuilder(Graph()).active() as build:
        logits = family.logits(net := _Cached(build, checkpoint, format, sample))
        return net.program(
            {Port(ports.LOGITS, FLOAT32, (_BATCH, _NEW, "vocabulary")): logits, **net.presents}, net.metadata
        )


class _Cached(Blocks):
    def __init__(self, build: NativeBuilder, checkpoint: Checkpoint, format: str | None, sample: Sequence[int]) -> None:
        super().__init__(build, checkpoint, format)
        self.calibration = Calibration() if sample else None
        self.presents: dict[Port, Value] = {}
        self.tokens = self.input(Port(ports.TOKENS, INT64, (_BATCH, _NEW)), np.array([sample], INT64))
        mask = self.input(Port(ports.MASK, INT64, (_BATCH, _TOTAL)), np.ones((1, len(sample)), INT64))
        build.origin = ports.MASK
        lengths, count = build("reduce", mask, combiner="add", axes=(1,)), build("size", self.tokens, axis=1)
        self._lengths = [lengths - 1, build("size", mask, axis=1)]
        self.positions = build("maximum", lengths - count, 0) + build("unsqueeze", build("iota", count), axes=(0,))
        self.tensors |= {ports.INNER_POSITIONS: self.positions, ports.INNER_LENGTHS: lengths}

    def attend(
        self,
        projections: Sequence[Value],
        layer: int,
        heads: tuple[int, int, int],
        window: int | None = None,
        scale: float | None = None,
    ) -> Value:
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
        shape = (_BATCH, distance, width)
        past = self.input(Port(f"past_conv.{layer}", FLOAT32, shape), np.zeros((1, distance, width), FLOAT32))
        *earlier, present = self.build.add("decoder_history", x, past, count=distance + 1, distance=distance)
        self.presents[Port(f"present_conv.{layer}", FLOAT32, shape)] = present
        return earlier
