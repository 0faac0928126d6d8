"""Several operators as one, so that their intermediate values need never be stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tensorkiln.ir.interpreter import evaluate
from tensorkiln.ir.operator import Operator, Requirements
from tensorkiln.ir.printer import format_operator
from tensorkiln.ir.symbols import Size
from tensorkiln.ir.types import Array, TensorType
from tensorkiln.ops.elementwise import Elementwise, Pointwise


@dataclass(frozen=True)
class Formula:
    """Pointwise steps. Each names its arguments by number: first the operands, then the earlier steps."""

    steps: tuple[tuple[Pointwise, tuple[int, ...]], ...] = ()

    def __str__(self) -> str:
        def name(operator: Pointwise) -> str:
            return operator.function if isinstance(operator, Elementwise) else format_operator(operator)

        return f"[{'; '.join(name(operator) + str(list(arguments)) for operator, arguments in self.steps)}]"


@dataclass(frozen=True)
class Fused(Operator):
    """`tail(formula(head(first inputs), other inputs))`, where there may be no head or no tail."""

    formula: Formula
    head: Operator | None = None
    head_inputs: int = 0
    tail: Operator | None = None
    widens_floats: ClassVar[bool] = False

    def _stages(self, input_count: int) -> list[tuple[Operator, list[int]]]:
        """Each operator with its arguments, numbered through the inputs and then the stages."""
        stages: list[tuple[Operator, list[int]]] = []
        numbers = list(range(self.head_inputs, input_count))
        if self.head:
            stages.append((self.head, list(range(self.head_inputs))))
            numbers.insert(0, input_count)
        for operator, arguments in self.formula.steps:
            stages.append((operator, [numbers[argument] for argument in arguments]))
            numbers.append(input_count + len(stages) - 1)
        return [*stages, (self.tail, [numbers[-1]])] if self.tail else stages

    def infer(self, inputs: Sequence[TensorType], require: Requirements) -> list[Any]:
        types: list[Any] = list(inputs)
        for operator, arguments in self._stages(len(inputs)):
            types += operator.infer([types[argument] for argument in arguments], require)
        return types[-1:]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        arrays = list(inputs)
        for operator, arguments in self._stages(len(inputs)):
            operands = [arrays[argument] for argument in arguments]
            types = operator.infer([TensorType(array.dtype, array.shape) for array in operands], Requirements())
            arrays += evaluate(operator, operands, types, {})
        return arrays[-1:]

    def multiply_adds(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Size:
        return self.head.multiply_adds(inputs[: self.head_inputs], outputs) if self.head else 0
