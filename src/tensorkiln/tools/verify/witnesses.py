"""What a model's answers are compared with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tensorkiln.errors import InputError
from tensorkiln.ir.program import Port, Program
from tensorkiln.tools.verify.measure import Arrays
from tensorkiln.tools.verify.trial import Engine, Trial, interpret


class Witness(Protocol):
    def knows(self, name: str) -> bool:
        """Whether it can give the model's tensor of this name."""

    def give(self, names: Sequence[str]) -> Arrays: ...


def parts_of(name: str, arrays: Arrays) -> dict[str, str]:
    """The keys of a tensor, or of a sequence's elements, each with what follows the name in it."""
    keys = [name] if name in arrays else [key for key in arrays if key.startswith(f"{name}[") and key.endswith("]")]
    return {key: key.removeprefix(name) for key in keys}


@dataclass(frozen=True)
class Reference:
    trial: Trial
    engine: Engine = interpret

    def knows(self, name: str) -> bool:
        return True

    def give(self, names: Sequence[str]) -> Arrays:
        return self.trial.up_to(names).run(self.engine)


@dataclass(frozen=True)
class Saved:
    """Outputs, and any other tensors, by name."""

    arrays: Arrays

    def knows(self, name: str) -> bool:
        return bool(parts_of(name, self.arrays))

    def give(self, names: Sequence[str]) -> Arrays:
        return {key: self.arrays[key] for name in names for key in parts_of(name, self.arrays)}


class OtherModel:
    """Inputs and outputs are matched by name, or else by position. Other tensors are matched by name."""

    def __init__(self, trial: Trial, other: Program, engines: Callable[[tuple[str, ...]], Engine]) -> None:
        """`engines` gives the one for each choice of the other model's tensors."""
        if (inputs := _matched(trial.program.inputs, other.inputs)) is None:
            counts = f"{len(other.inputs)} inputs, and this one {len(trial.program.inputs)}"
            raise InputError(f"the other model takes {counts}")
        self._trial, self._engines = Trial(other, {inputs[name]: fed for name, fed in trial.feeds.items()}), engines
        self._names = {name: name for name in other.tensors}
        if not self._names.keys() >= set(trial.names):
            self._names |= _matched(trial.program.outputs, other.outputs) or {}

    def knows(self, name: str) -> bool:
        return name in self._names

    def give(self, names: Sequence[str]) -> Arrays:
        try:
            own = tuple(self._names[name] for name in names)
            arrays = self._trial.up_to(own).run(self._engines(own))
        except InputError as error:
            raise InputError(f"in the other model: {error}") from None
        return {name + end: arrays[key] for name in names for key, end in parts_of(self._names[name], arrays).items()}


def _matched(own: Sequence[Port], others: Sequence[Port]) -> dict[str, str] | None:
    names, other_names = ([port.name for port in ports] for ports in (own, others))
    if len(names) != len(other_names):
        return None
    return dict(zip(names, names if set(names) == set(other_names) else other_names, strict=True))
