"""The blocks for texts that lie end to end in one row, and the pooling of each text's tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.formats.native.builder import NativeBuilder
from tensorkiln.ir.graph import Value
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import INT64
from tensorkiln.tasks.embedding import ports
from tensorkiln.tasks.embedding.pipeline import Mode
from tensorkiln.tasks.text.blocks import Blocks, keep_rows
from tensorkiln.tasks.text.checkpoint import Checkpoint
from tensorkiln.tasks.text.ports import INNER_MIXED


class Packed(Blocks):
    """A token's values are [1, tokens, width], and a text's [texts, width]."""

    def __init__(
        self,
        build: NativeBuilder,
        checkpoint: Checkpoint,
        format: str | None,
        shape: tuple[int | str, ...] = (1, "tokens"),
    ) -> None:
        """`shape` is that of the tokens."""
        super().__init__(build, checkpoint, format)
        self.tokens, self.types = (self.input(Port(name, INT64, shape)) for name in (ports.TOKENS, ports.TYPES))
        self._texts = self.input(Port(ports.TEXTS, INT64, ("tokens",)))
        self._bounds = self.input(Port(ports.BOUNDS, INT64, ("bounds",)))
        unpooled = self.input(Port(ports.UNPOOLED, INT64, ("texts",)))
        build.origin, self._count = ports.BOUNDS, build("size", unpooled, axis=0)
        firsts, ends = (build("narrow", self._bounds, start, self._count, axis=0) for start in (0, 1))
        self._ends = {"cls": build("minimum", firsts + unpooled, ends - 1), "lasttoken": ends - 1}
        self._places, self.starts = (
            build("iota", build("size", self._texts, axis=0)),
            build("gather", firsts, self._texts),
        )
        """For each token, the place of its text's first."""
        self.positions = build("unsqueeze", self._places - self.starts, axes=(0,))
        self._is_pooled = self._places >= build("gather", self._ends["cls"], self._texts)

    def attend(
        self,
        projections: Sequence[Value],
        layer: int,
        heads: tuple[int, int, int],
        window: int | None = None,
        scale: float | None = None,
    ) -> Value:
        sight = {"before": window and window - 1, "after": 0, "scale": scale}
        return self.build("ragged_attention", *projections, self._bounds, heads=heads[0], key_heads=heads[1], **sight)

    def attend_around(
        self, projections: Sequence[Value], heads: int, *, reach: int | None = None, bias: Value | None = None
    ) -> Value:
        """A token sees so far to either side."""
        sight = {"before": reach, "after": reach}
        return self.build("ragged_attention", *projections, self._bounds, bias, heads=heads, key_heads=heads, **sight)

    def dense(self, x: Value, module: str, depth: int, width: int, *, bias: bool = True) -> Value:
        """A layer that is run once for a text, so that rounding its weights would gain nothing."""
        self.build.origin = module
        x = self.product(x, self.checkpoint.take(f"{module}.weight", width, depth))
        return x + self.floats(f"{module}.bias", width) if bias else x

    def pooled(self, states: Value, modes: Sequence[Mode]) -> Value:
        """Nothing else may use the states."""
        self.build.origin = "pooling"
        if len(modes) == 1 and modes[0] in self._ends:
            return self.only(states, self._ends[modes[0]])
        rows = self.build("squeeze", states, axes=(0,))
        return self.build("concat", *(self._pool(rows, mode) for mode in modes), axis=1)

    def only(self, states: Value, places: Value) -> Value:
        """What follows the last attention is then computed for these tokens alone. They must be known before it."""
        if stream := self.tensors.pop(INNER_MIXED, None):
            keep_rows(self.build.graph, stream, places)
            return self.build("squeeze", states, axes=(0,))
        return self.build("gather", self.build("squeeze", states, axes=(0,)), places)

    def last_before(self, padding: int | None) -> Value:
        """Each text's last token that is not this one, or else its first."""
        if padding is None:
            return self._ends["lasttoken"]
        build = NativeBuilder(self.build.graph, self.tensors[INNER_MIXED].producer)
        is_padding = build("squeeze", build("equal", self.tokens, padding), axes=(0,))
        places = build("cast", build("where", is_padding, self.starts, self._places), dtype="float32")
        return build(
            "cast", build("reduce_segments", places, self._texts, self._count, combiner="maximum"), dtype="int64"
        )

    def _pool(self, rows: Value, mode: Mode) -> Value:
        build, is_pooled = self.build, self.build("unsqueeze", self._is_pooled, axes=(1,))

        def combined(x: Value, combiner: str = "add") -> Value:
            return build("reduce_segments", x, self._texts, self._count, combiner=combiner)

        if mode in self._ends:
            return build("gather", rows, self._ends[mode])
        if mode == "max":
            return combined(build("where", is_pooled, rows, -np.inf), "maximum")
        weights = build("cast", is_pooled, dtype="float32")
        if mode == "weightedmean":
            weights = weights * build("cast", build("transpose", self.positions, axes=(1, 0)) + 1, dtype="float32")
        total = combined(weights)
        return combined(rows * weights) / (build("sqrt", total) if mode == "mean_sqrt_len_tokens" else total)
