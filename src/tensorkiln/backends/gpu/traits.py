"""What the compiler needs to know of a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    preamble: str
    """Its dialect's definitions."""
    units: int
    """How many groups of threads it runs side by side, at the least."""
    has_float64: bool = True
    tensor_cores: str = ""
    """The definitions of `half_of` and `multiply_halves`, if it has them."""
