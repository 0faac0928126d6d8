"""What the products with packed weights share: their operands, their tasks, and how a tile is finished."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cpu.kernel import Kernel
from tensorkiln.backends.cpu.kernels.epilogue import Block, Epilogue
from tensorkiln.backends.cpu.llvm.code import Index, Pointer, larger, smaller
from tensorkiln.backends.cpu.lowering import Lowering, Site
from tensorkiln.codegen.plan.views import View
from tensorkiln.ir import symbols
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import FLOAT32, Array
from tensorkiln.ops.packed import BlockMatMul, GgmlMatMul, GroupedMatMul, PackedMatMul

PREFETCHED_BYTES = 3072  # a core's share of the memory's bandwidth times its latency
TILES_IN_A_TASK = 48


def product_of(site: Site) -> PackedMatMul:
    product: PackedMatMul = site.operator.product if isinstance(site.operator, GroupedMatMul) else site.operator
    return product


def rounds_input(site: Site) -> bool:
    product = product_of(site)
    return isinstance(product, GgmlMatMul) or (isinstance(product, BlockMatMul) and product.rounds_input)


def stored_weights(site: Site) -> list[Array]:
    """Each as a stack of matrices. Empty if the run computes any of them."""
    is_grouped = isinstance(site.operator, GroupedMatMul)
    values = [site.inputs[1], *site.inputs[3:]] if is_grouped else site.inputs[1:]
    arrays = [value.constant for value in values if value.constant is not None]
    return [array if is_grouped else array[None] for array in arrays] if len(arrays) == len(values) else []


@dataclass(frozen=True)
class Task:
    """One panel times some rows."""

    panel: Pointer
    column: Index
    first: Index
    count: Index


@dataclass(frozen=True)
class Product:
    left: View
    """[rows, depth]."""
    bounds: View | None
    epilogue: Epilogue

    @staticmethod
    def of(lowering: Lowering, site: Site) -> Product:
        *leading, depth = site.inputs[0].shape
        rows, columns = symbols.product(leading), site.output.shape[-1]
        left = lowering.rows(lowering.reshaped(lowering.view(site.inputs[0]), (rows, depth)))
        bounds = lowering.view(site.inputs[2]) if isinstance(site.operator, GroupedMatMul) else None
        lowering.result(site.output, dense=True)
        epilogue = Epilogue.of(lowering, site).map(lambda view: lowering.reshaped(view, (rows, columns)))
        return Product(left, bounds, epilogue)

    @property
    def multiply_adds(self) -> Size:
        return self.epilogue.output.count * self.left.shape[1]

    def tasks(self, kernel: Kernel, panels: View, width: int, task_rows: int, cycles: Size) -> Iterator[Task]:
        """The panels are [matrices, panels, bytes]. Each thread takes some columns of every matrix that is in use."""
        rows, (matrices, count, _), weights = self.left.shape[0], panels.shape, kernel.tensor(panels)
        cycles += symbols.minimum(matrices, rows) * (panels.count // matrices // 8)
        if not self.bounds:
            for block, number in kernel.tasks((symbols.ceiling_quotient(rows, task_rows), count), cycles):
                first = block * task_rows
                yield Task(weights.at(0, number), number * width, first, smaller(kernel.index(rows) - first, task_rows))
            return
        for number, matrix in kernel.tasks((count, matrices), cycles):
            given = [kernel.tensor(self.bounds).at(matrix + step).load_integer() for step in (0, 1)]
            start, stop = larger(given[0], 0), smaller(given[1], kernel.index(rows))
            for _ in kernel.code.when(start < stop):
                yield Task(weights.at(matrix, number), number * width, start, stop - start)

    def finish(self, kernel: Kernel, corner: Sequence[Index], sums: Pointer, rows: Index, width: int) -> None:
        """`sums` are a tile's, as [rows, width]."""
        columns = self.epilogue.output.shape[1]
        kept = width if columns % width == 0 else smaller(kernel.index(columns) - corner[1], width)
        self.epilogue.finish_rows(kernel, kernel.vectors_for(FLOAT32), corner, Block(sums, width, rows, kept))
