"""The blocked loop nest around the register tile, which serves matrix products and convolutions alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cpu.isa.dots import BYTE_PAIRS, FEWEST_LANES, Dot
from tensorkiln.backends.cpu.kernel import Kernel
from tensorkiln.backends.cpu.kernels.epilogue import Block, Epilogue, Result
from tensorkiln.backends.cpu.kernels.gemm.panels import CACHE_LINE, Prefetcher, pack_panels
from tensorkiln.backends.cpu.kernels.gemm.runs import Runs, multiply_in_runs
from tensorkiln.backends.cpu.kernels.gemm.saturation import ExtraSteps, split_saturating
from tensorkiln.backends.cpu.kernels.gemm.tile import Operands, TileShape, choose_shape, remainder_tiles
from tensorkiln.backends.cpu.llvm.code import Index, Pointer, choose, equal, smaller
from tensorkiln.backends.cpu.lowering import Lowering
from tensorkiln.codegen.plan.views import View, merge_axes
from tensorkiln.codegen.scalar.numbers import Number
from tensorkiln.codegen.scalar.summation import LONGEST_RUN
from tensorkiln.ir import symbols
from tensorkiln.ir.layout import estimate
from tensorkiln.ir.operator import integers
from tensorkiln.ir.types import Array, DType

_COSTLIEST_INLINED_EPILOGUE = 16  # instructions; a longer one runs as a loop over the stored tile
_FEWEST_TASKS = 24
_MOST_LINED_ROWS = 112
_MOST_STREAMING_VECTORS = 16  # with more columns, the arithmetic hides the wait for the rows


def write_product(
    lowering: Lowering,
    title: str,
    left: View,
    matrices: Array | View,
    epilogue: Epilogue,
    dtype: DType,
    dot: Dot | None,
    *,
    has_few_rows: bool = False,
) -> None:
    """`left` is [*rows, *reduction axes], and the epilogue [*rows, columns].

    `matrices` is [*rows but the last, depth, columns], with the size 1 where one matrix serves a whole axis.
    With a `dot`, they are constant, the left's last axis is contiguous, and a word may be read past its end.
    """
    rank, columns = epilogue.output.rank - 1, epilogue.output.shape[-1]
    batch, multiply_adds = tuple(matrices.shape[:-2]), epilogue.output.count * matrices.shape[-2]
    [left] = merge_axes([left], rank)
    if dot:
        assert not isinstance(matrices, View)
        if not left.has_dense_rows:
            left = left.split(-1, left.shape[-1], 1)
        [run] = integers(left.shape[-1:])
        matrices = dot.words(matrices, run)
        left = left.restrided((*left.shape[:-1], -(-run // dot.group)), (*left.strides[:-1], dot.group))

    def merged(right: View) -> list[View]:
        per_row = right.restrided(
            (*right.shape[: rank - 1], 1, *right.shape[rank - 1 :]),
            (*right.strides[: rank - 1], 0, *right.strides[rank - 1 :]),
        )
        views = merge_axes([epilogue.output, left, per_row, *epilogue.views[1:]], 0, rank)
        last = views[0].rank - 2
        if views[2].strides[last] != 0:  # each row has a matrix of its own
            views = [view.split(last, view.shape[last], 1) for view in views]
        return views

    rows = merged(View.dense(None, dtype, (*batch, 1)))[0].shape[-2]
    rows = 2 if has_few_rows and not isinstance(rows, int) else rows
    lanes = lowering.target.lanes(dtype)
    if isinstance(columns, int):
        lanes = min(lanes, max(1 << max(columns - 1, 0).bit_length(), min(lanes, FEWEST_LANES)))
    shape = choose_shape(lowering.target, lanes, rows, columns, dot, pads=isinstance(matrices, View))
    extra = None
    if dot == BYTE_PAIRS and not isinstance(matrices, View):
        matrices, extra = split_saturating(
            lowering, matrices, integers(left.shape[rank:]), lanes, shape.vectors * lanes
        )
    uses = estimate(symbols.product(epilogue.output.shape[:-1])) // max(estimate(symbols.product(batch)), 1)
    right = pack_panels(lowering, matrices, shape.vectors * lanes, reused=max(estimate(rows), uses) > 2 * shape.rows)
    output, left, right, *operands = merged(right)
    epilogue = epilogue.over([output, *operands])
    with lowering.kernel(title, multiply_adds) as kernel:
        kernel.touched.append(left.restrided((*left.shape, dot.group if dot else 1), (*left.strides, 1)))
        _Product(lowering, kernel, left, right, epilogue, dtype, shape, lanes, dot, extra).write()


@dataclass(frozen=True)
class _Line:
    """The rows from `first` to `stop` at one position of the outer axes, times one part of a panel's depth."""

    outer: Sequence[Index]
    first: Index
    stop: Index
    panel: Index
    part: Index
    partial: Pointer
    prefetcher: Prefetcher
    tiles_before: Index


@dataclass
class _Product:
    """A task is a block of rows times one panel. The depth is cut into blocks that stay in the level-2 cache."""

    lowering: Lowering
    kernel: Kernel
    left: View
    right: View
    epilogue: Epilogue
    dtype: DType
    shape: TileShape
    lanes: int
    dot: Dot | None
    extra: ExtraSteps | None

    def __post_init__(self) -> None:
        self.code, self.vectors = self.kernel.code, self.kernel.vectors(self.lanes)
        self.width = self.shape.vectors * self.lanes
        *self.outer, self.rows, self.columns = self.epilogue.output.shape
        self.panels, self.depth = self.right.shape[-3:-1]
        self.row_axis = len(self.outer)
        self.runs = Runs.of(self.left.shape[self.row_axis + 1 :], self.dtype)
        self.depth_blocks = self._count_depth_blocks()
        self.lines = self._count_lines()
        self.block_rows = estimate(self.rows) if self.lines > 1 else self._count_block_rows()
        self.stage = self.code.stack(self.dtype, self.shape.rows * self.width)

    @property
    def _weight_bytes(self) -> int:
        return estimate(self.panels * self.depth) * self.width * self.right.dtype.itemsize

    @property
    def _is_large(self) -> bool:
        """Whether the activations are likely to come from beyond the level-2 cache."""
        rows = symbols.product(self.outer) * self.rows
        row_bytes = (
            estimate(self.left.strides[self.row_axis]) * self.left.dtype.itemsize
            + estimate(self.columns) * self.epilogue.output.dtype.itemsize
        )
        return not isinstance(rows, int) or rows * row_bytes > 2 * self.kernel.target.level2_bytes

    @property
    def _streams_left(self) -> bool:
        stride, run = self.left.strides[self.row_axis], self.left.shape[-1]
        if (
            not isinstance(stride, int)
            or not isinstance(run, int)
            or self.panels * self.shape.vectors not in range(_MOST_STREAMING_VECTORS + 1)
        ):
            return False
        return (
            self._is_large
            and self.depth_blocks == 1
            and 0 < self.shape.rows * stride * self.left.dtype.itemsize <= run * CACHE_LINE
        )

    def _count_depth_blocks(self) -> int:
        extent, panel_bytes = (
            self.left.shape[self.row_axis + 1],
            estimate(self.depth) * self.width * self.right.dtype.itemsize,
        )
        if not isinstance(extent, int) or self.rows == 1:
            return 1
        wanted = min(max(-(-panel_bytes // (self.kernel.target.level2_bytes // 4)), 1), LONGEST_RUN // 4)
        counts = (*range(wanted, min(extent, 4 * wanted) + 1), *range(wanted - 1, 0, -1))
        return next((n for n in counts if extent % n == 0 and (not self.runs or self.runs.allow_parts(extent, n))), 1)

    @property
    def _shares_weights(self) -> bool:
        return all(stride == 0 for stride in self.right.strides[: self.row_axis])

    def _count_lines(self) -> int:
        """Where a line of pixels is short and the weights are large, a task takes several lines past them."""
        is_heavy = self._shares_weights and self._weight_bytes > self.kernel.target.level2_bytes // 2
        if (
            not is_heavy
            or not self.outer
            or not isinstance(height := self.outer[-1], int)
            or not isinstance(self.rows, int)
        ):
            return 1
        return max((n for n in range(1, _MOST_LINED_ROWS // max(self.rows, 1) + 1) if height % n == 0), default=1)

    def _count_block_rows(self) -> int:
        """Small weights stay in cache while few rows at a time pass them; large ones should be fetched once."""
        target, height = self.kernel.target, self.shape.rows
        row_bytes = max(estimate(self.depth) * self.right.dtype.itemsize, 1)
        if self._weight_bytes <= target.level2_bytes // 2:
            tiles = min(max(target.level1_bytes // 2 // (row_bytes * height), 4), 32)
        else:
            tiles = max(target.level2_bytes * 3 // 4 * self.depth_blocks // (row_bytes * height), 8)
        if not isinstance(self.rows, int):
            return min(tiles, 48) * height
        all_tiles = max(-(-self.rows // height), 1)
        others = estimate(symbols.product(self.outer) * self.panels)
        blocks = max(-(-all_tiles // tiles), -(-_FEWEST_TASKS // max(others, 1)))
        return -(-all_tiles // blocks) * height

    def write(self) -> None:
        kernel = self.kernel
        blocks = symbols.ceiling_quotient(self.rows, self.block_rows)
        all_rows = symbols.product(self.outer) * self.rows
        vectors = symbols.product(self.outer) * (self.rows + 2) * self.panels * self.shape.vectors
        cycles = vectors * (self.depth + self.epilogue.cost + 2) // 2
        # Threads share out the panels where the weights are larger than the rows, and the rows otherwise.
        is_short = self.lines > 1 or (isinstance(all_rows, int) and all_rows < estimate(self.columns))
        by_panel = self._shares_weights and is_short
        bands = (*self.outer[:-1], *(size // self.lines for size in self.outer[-1:]), blocks)
        for task in kernel.tasks((self.panels, *bands) if by_panel else (*bands, self.panels), cycles):
            *outer, block, panel = (*task[1:], task[0]) if by_panel else task
            first = block * self.block_rows
            self._block(outer, first, smaller(first + self.block_rows, kernel.index(self.rows)), panel)

    def _block(self, band: Sequence[Index], first: Index, stop: Index, panel: Index) -> None:
        partial, height = self.stage, self.shape.rows
        if self.depth_blocks > 1:
            partial = self.lowering.scratch(self.kernel, self.dtype, self.lines * self.block_rows * self.width)
        tiles = (stop - first + height - 1) // height
        for part in self.code.loop(0, self.depth_blocks):
            prefetcher = self._prefetcher(band, panel, part, tiles * self.lines)
            for line in self.code.loop(0, self.lines):
                outer = (*band[:-1], *(index * self.lines + line for index in band[-1:]))
                sums = partial + (line * self.block_rows * self.width if self.depth_blocks > 1 else 0)
                self._line(_Line(outer, first, stop, panel, part, sums, prefetcher, line * tiles))

    def _line(self, line: _Line) -> None:
        code, height, first, stop = self.code, self.shape.rows, line.first, line.stop
        whole = stop if self.rows % height == 0 else stop - (stop - first) % height
        is_last = equal(line.part, self.depth_blocks - 1)

        def partial(row: Index) -> Pointer:
            return line.partial + ((row - first) * self.width if self.depth_blocks > 1 else 0)

        def tile(row: Index, rows: int) -> list[list[Number]]:
            prefetch = line.prefetcher.during(line.tiles_before + (row - first) // height)
            operands = self._operands(line.outer, row, line.panel, line.part)
            initial = self._initial(partial(row), rows, line.part)
            if self.extra:
                vector = line.panel * self.shape.vectors
                initial = self.extra.added(self.kernel, operands, vector, initial, equal(line.part, 0))
            return multiply_in_runs(self.vectors, operands, initial, self.runs, prefetch)

        for row in code.loop(first, whole, height):
            sums = tile(row, height)
            for finishes in code.cases(is_last):
                if finishes:
                    self._finish((*line.outer, row), line.panel, sums)
                else:
                    self._store(partial(row), sums)
        rest = self.rows % height if isinstance(self.rows, int) else stop - whole
        for _ in code.when(False if self.rows % height == 0 else whole < stop):
            for row, rows in remainder_tiles(code, rest, height):
                self._store(partial(whole) + row * self.width, tile(whole + row, rows))
            for _ in code.when(is_last):
                self._finish_stored((*line.outer, whole), line.panel, partial(whole), rest)

    def _operands(self, outer: Sequence[Index], row: Index, panel: Index, part: Index) -> Operands:
        left, right = self.kernel.tensor(self.left), self.kernel.tensor(self.right)
        extents = list(left.shape[self.row_axis + 1 :])
        extents[0] //= self.depth_blocks
        return Operands(
            left.at(*outer, row, part * extents[0]),
            left.strides[self.row_axis],
            extents,
            left.strides[self.row_axis + 1 :],
            right.at(*outer, 0, panel, part * (right.shape[-2] // self.depth_blocks)),
            right.strides[-2],
            self.dot,
            self._streams_left,
        )

    def _prefetcher(self, outer: Sequence[Index], panel: Index, part: Index, tiles: Index) -> Prefetcher:
        height, steps = self.shape.rows, self.kernel.index(self.depth) // self.depth_blocks
        block = self._operands(outer, 0, panel, part).right
        typical_tiles = -(-self.rows // height) * self.lines if isinstance(self.rows, int) else 2
        is_last = equal(panel * self.depth_blocks + part + 1, self.kernel.index(self.panels) * self.depth_blocks)
        return Prefetcher(self.kernel, self.right, block, steps, tiles, typical_tiles, is_last)

    def _initial(self, partial: Pointer, rows: int, part: Index) -> list[list[Number]]:
        zero = self.vectors.constant(0, self.dtype)
        if self.depth_blocks == 1:
            return [[zero] * self.shape.vectors for _ in range(rows)]
        zeros = self.kernel.pointer(self.lowering.filled(self.dtype, 0, self.width))
        source, stride = choose(equal(part, 0), zeros, partial), choose(equal(part, 0), 0, self.width)
        return [
            [self.vectors.load(source + row * stride + place * self.lanes) for place in range(self.shape.vectors)]
            for row in range(rows)
        ]

    def _store(self, place: Pointer, sums: list[list[Number]]) -> None:
        for position, number in enumerate(number for row in sums for number in row):
            self.vectors.store(place + position * self.lanes, number)

    def _panel_widths(self, panel: Index) -> Iterator[Index]:
        """The number of columns in a panel, as a constant in each branch where it can be one."""
        if self.columns % self.width == 0:
            yield self.width
            return
        left = self.kernel.index(self.columns) - panel * self.width
        for is_whole in self.code.cases(left >= self.width):
            yield self.width if is_whole else self.columns % self.width if isinstance(self.columns, int) else left

    def _finish(self, position: Sequence[Index], panel: Index, sums: list[list[Number]]) -> None:
        origin = (*position, panel * self.width)
        for count in self._panel_widths(panel):
            is_main = isinstance(count, int) and (count == self.width or self.panels == 1)
            if isinstance(count, int) and is_main and self.epilogue.cost <= _COSTLIEST_INLINED_EPILOGUE:
                results = [
                    Result((row, column), number, self.vectors.first(count - column))
                    for row, numbers in enumerate(sums)
                    for column, number in zip(range(0, count, self.lanes), numbers, strict=False)
                ]
                self.epilogue.finish_all(self.kernel, origin, results)
            else:
                self._store(self.stage, sums)
                self.epilogue.finish_rows(
                    self.kernel, self.vectors, origin, Block(self.stage, self.width, len(sums), count)
                )

    def _finish_stored(self, position: Sequence[Index], panel: Index, stored: Pointer, rows: Index) -> None:
        for count in self._panel_widths(panel):
            origin = (*position, panel * self.width)
            self.epilogue.finish_rows(self.kernel, self.vectors, origin, Block(stored, self.width, rows, count))
