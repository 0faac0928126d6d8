"""A part of an FX graph that runs as one model."""

from __future__ import annotations

import hashlib
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from tensorkiln.compat.torch._threads import WORTHWHILE_SECONDS, pause_pytorchs_threads
from tensorkiln.compat.torch._tracing import body_of, value_of
from tensorkiln.compat.torch._weights import Snapshots, array_of, tensor_of
from tensorkiln.formats.torch.aliasing import memory_order
from tensorkiln.formats.torch.calls import Call, Declared, Name
from tensorkiln.formats.torch.program import Interface, build_program
from tensorkiln.ir.layout import inverse
from tensorkiln.ir.program import Port, Program
from tensorkiln.ir.types import Array
from tensorkiln.model.loading import choose_backend
from tensorkiln.model.model import Model
from tensorkiln.model.stores import cached
from tensorkiln.model.variants import Variants
from tensorkiln.passes.specialise import specialise_if_possible
from tensorkiln.system.forks import new_lock

_MOST_CHANGES = 2  # of a weight, before it counts as an input: a loop that trains would otherwise compile at each step
_MOST_MODULES = 256


@dataclass(frozen=True)
class Settings:
    threads: int | None = None
    """By default, as many as PyTorch uses."""
    precision: str = "f32"
    target: str | None = None
    cache: bool = True


@dataclass(frozen=True)
class _Digested:
    """The graph and its weights, as the cache knows them."""

    description: str
    weights: Mapping[str, Array]
    folder: None = None
    names_beside: tuple[str, ...] = ()

    def digest(self, relative: str | None = None, cache: object = None) -> str:
        digest = hashlib.sha256(repr((self.description, list(self.weights))).encode())
        for array in self.weights.values():
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


@dataclass
class _Compiled:
    """For the weights of one module. Dynamo shares a graph among all the modules of a class."""

    model: Model
    snapshots: Snapshots
    frozen: list[int]
    """The places of the inputs that are built into the model."""
    fed: list[tuple[str, int, Callable[[Any], Any]]]
    changes: dict[int, int]
    owners: list[weakref.ref[Any]] = field(default_factory=list)
    seconds: float = 0.0
    """Of its latest run."""


def _storage_order(tensor: Declared) -> tuple[int, ...] | None:
    """None where there is nothing to gain from another order than the axes' own."""
    order = memory_order(replace(tensor, offset=0)) or ()
    long = [axis for axis in order if tensor.shape[axis] != 1]
    return None if long == sorted(long) else order


def _port(name: str, value: Any, tensor: Declared, order: Sequence[int] | None) -> Port:
    sizes = [size if isinstance(size, int) else str(size) for size in getattr(value, "shape", ())]
    return Port(name, tensor.dtype, tuple(sizes[axis] for axis in order or range(len(sizes))))


def _taker(value: Any, tensor: Declared, order: Sequence[int] | None) -> Callable[[Any], Any]:
    if not isinstance(value, torch.Tensor):
        return lambda number: np.asarray(number, tensor.dtype)
    return (lambda x: array_of(x).transpose(order)) if order else array_of


def _giver(value: Any, order: Sequence[int] | None) -> Callable[[Any], Any]:
    if not isinstance(value, torch.Tensor):
        return lambda array: array.item()
    dtype, axes = value.dtype, order and inverse(tuple(order))
    return (lambda array: tensor_of(array.transpose(axes), dtype)) if axes else lambda array: tensor_of(array, dtype)


class Segment:
    """Tensors pass in the order in which they lie in memory, so none is copied, and results have PyTorch's strides."""

    def __init__(
        self,
        inputs: Sequence[Any],
        nodes: Sequence[Any],
        outputs: Sequence[Any],
        weights: Collection[Any],
        settings: Settings,
    ) -> None:
        """Raises if an importer refuses one of the nodes."""
        self.inputs, self.outputs, self._settings = inputs, outputs, settings
        self._body = body = body_of(inputs, nodes, outputs)
        self._weights = [at for at, x in enumerate(inputs) if x in weights and None not in body.declared[x.name].shape]
        self._ports: dict[int, tuple[Port, Callable[[Any], Any], Call | None]] = {}
        self._sizes: list[Call] = []
        self._describe_inputs()
        self._givers = []
        for place, node in enumerate(outputs):
            if order := _storage_order(tensor := body.declared[node.name]):
                body.outputs[place] = stored = Name(f"{node.name} as stored")
                body.declared[stored.name] = Declared(tensor.dtype, tuple(tensor.shape[axis] for axis in order))
                body.calls.append(Call("permute_copy", {"self": Name(node.name), "dims": order}, [stored.name]))
            self._givers.append(_giver(value_of(node), order))
        self._by_module: dict[tuple[int, ...], _Compiled] = {}
        self._lock = new_lock()
        specialise_if_possible(self._program({}))

    def _describe_inputs(self) -> None:
        """A number that is the size of an input is read from that, so that the two are known to be equal."""
        values = list(map(value_of, self.inputs))
        tensors = [(x.name, value) for x, value in zip(self.inputs, values, strict=True) if hasattr(value, "shape")]
        sizes = {str(size): (Name(name), axis) for name, value in tensors for axis, size in enumerate(value.shape)}
        for place, (node, value) in enumerate(zip(self.inputs, values, strict=True)):
            if isinstance(value, torch.SymInt) and str(value) in sizes:
                self._sizes.append(Call.positional("sym_size.int", sizes[str(value)], [node.name]))
                continue
            order = _storage_order(tensor := self._body.declared[node.name])
            port = _port(f"{node.name} as stored" if order else node.name, value, tensor, order)
            turn = (
                Call("permute_copy", {"self": Name(port.name), "dims": inverse(tuple(order))}, [node.name])
                if order
                else None
            )
            self._ports[place] = port, _taker(value, tensor, order), turn

    def _program(self, weights: Mapping[str, Array]) -> Program:
        fed = [each for place, each in self._ports.items() if self.inputs[place].name not in weights]
        body = replace(self._body, calls=[*(turn for _, _, turn in fed if turn), *self._sizes, *self._body.calls])
        outputs = [(str(place), x) for place, x in enumerate(body.outputs)]
        program = build_program(body, Interface([port for port, _, _ in fed], outputs, weights))
        program.graph.remove_dead_nodes()
        return program

    def _compile(self, arguments: Sequence[Any], changes: dict[int, int]) -> _Compiled:
        settings, frozen = self._settings, [at for at in self._weights if changes.get(at, 0) < _MOST_CHANGES]
        snapshots, names = Snapshots([arguments[at] for at in frozen]), [self.inputs[at].name for at in frozen]

        def weights() -> dict[str, Array]:
            return dict(zip(names, snapshots.arrays(), strict=True))

        backend = choose_backend(
            "cpu", settings.threads or torch.get_num_threads(), settings.precision, settings.target
        )
        description = repr((self._body, self._sizes, [(port, turn) for port, _, turn in self._ports.values()]))
        store = cached(_Digested(description, weights()), "torch.compile", backend) if settings.cache else None
        variants = Variants(lambda: self._program(weights()), backend, store)
        variants.forget_program()
        fed = [(port.name, at, take) for at, (port, take, _) in self._ports.items() if at not in frozen]
        return _Compiled(Model(variants), snapshots, frozen, fed, changes)

    def _compiled_for(self, arguments: Sequence[Any]) -> _Compiled:
        weights = [arguments[at] for at in self._weights]
        key = tuple(map(id, weights))
        with self._lock:
            changes = {}
            if compiled := self._by_module.get(key):
                tensors = weights if len(weights) == len(compiled.frozen) else [arguments[at] for at in compiled.frozen]
                if not (changed := [compiled.frozen[place] for place in compiled.snapshots.changed(tensors)]):
                    return compiled
                changes = compiled.changes | {at: compiled.changes.get(at, 0) + 1 for at in changed}
            elif len(self._by_module) >= _MOST_MODULES:
                del self._by_module[next(iter(self._by_module))]
            self._by_module[key] = compiled = self._compile(arguments, changes)
            compiled.owners = [weakref.ref(x, lambda _: self._by_module.pop(key, None)) for x in weights]
            return compiled

    def function(self) -> Callable[..., list[Any]]:
        def segment(*arguments: Any) -> list[Any]:
            compiled = self._compiled_for(arguments)
            if compiled.seconds > WORTHWHILE_SECONDS:
                pause_pytorchs_threads()
            start = time.perf_counter()
            results = compiled.model.run({name: take(arguments[at]) for name, at, take in compiled.fed})
            compiled.seconds = time.perf_counter() - start
            return [give(array) for give, array in zip(self._givers, results.values(), strict=True)]

        return segment
