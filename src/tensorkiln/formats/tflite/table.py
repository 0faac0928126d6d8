"""The table of TFLite and Circle importers.

An importer's signature is its operator's: inputs are positional, with None for one left out, and options are
keywords, named as in the schema, with the members of enumerations as strings. An option that is not in the signature
and differs from the schema's default, or whose value is not in its `Literal`, is a gap. The option
`body_subgraph_index` comes as the keyword `body_subgraph`.

Importers are written for real numbers: `calls.Call` dequantises the operands, applies `fused_activation_function`
unless the importer takes that keyword itself, and quantises the results. An integer operand named `bias` has the
scale of `x` times that of `weights`.

These keywords are filled in by the reader: `input_tensors`, `output_tensors` and `intermediates`, with what the file
declares; `output_count`; and `custom_options`, the bytes of a custom operator whose options are not a FlexBuffers map.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tensorkiln.formats.importer import Function, Importer, import_modules


@dataclass(frozen=True)
class TfliteImporter(Importer):
    raw: bool
    updates: tuple[str | int, ...]
    ignores: tuple[str, ...]
    packed: int | None

    @functools.cached_property
    def operand_names(self) -> list[str]:
        """The names of the inputs before any `*rest`."""
        return [name for name, item in self.signature.parameters.items() if item.kind == item.POSITIONAL_OR_KEYWORD]


_importers: dict[tuple[str, bool], TfliteImporter] = {}


def imports(
    *names: str,
    custom: bool = False,
    raw: bool = False,
    updates: tuple[str | int, ...] = (),
    ignores: tuple[str, ...] = (),
    packed: int | None = None,
) -> Callable[[Function], Function]:
    """Registers an importer.

    Args:
        custom: the names are those of custom operators.
        raw: it takes and gives the stored integers of quantised tensors.
        updates: the variable tensors among its inputs, by name or position. Their new values follow its outputs.
        ignores: the options that do not change its result.
        packed: the position of an input that it takes as rows of bytes, if that is quantised in blocks.
    """

    def register(function: Function) -> Function:
        for name in names:
            assert (name, custom) not in _importers, f"{name} has two importers"
            _importers[name, custom] = TfliteImporter(function, raw, updates, ignores, packed)
        return function

    return register


@functools.cache
def importers() -> Mapping[tuple[str, bool], TfliteImporter]:
    """Every importer, by the operator's name and whether it is a custom one."""
    import_modules("tensorkiln.formats.tflite.operators")
    return _importers
