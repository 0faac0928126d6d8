"""Calls a compiled model: one native call for each run."""

from __future__ import annotations

import copy
import ctypes
import math
import struct
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.backends import bind_inputs
from tensorkiln.backends.cpu import runtime
from tensorkiln.backends.cpu.compiled import DETAIL_WORDS, Compiled
from tensorkiln.backends.cpu.host import PYTHON_FUNCTIONS, Host
from tensorkiln.backends.cpu.linker import Library
from tensorkiln.backends.cpu.pages import allocate_pages, array_at
from tensorkiln.backends.cpu.pool import the_pool
from tensorkiln.backends.cpu.recycling import SMALLEST_RECYCLED_BYTES, Recycler
from tensorkiln.backends.failures import OUT_OF_MEMORY
from tensorkiln.backends.handles import is_opaque, stored_type
from tensorkiln.errors import DeadlineError, Error
from tensorkiln.ir import symbols
from tensorkiln.ir.deadlines import check_deadline
from tensorkiln.ir.limits import RUN_BYTES
from tensorkiln.ir.types import INT64, Array, DType

_MOST_REMEMBERED_SHAPES = 256


class Arena:
    """The memory of one run at a time."""

    def __init__(self, compiled: Compiled, threads: int) -> None:
        frame, pool = compiled.frame, the_pool()
        self._memory = allocate_pages(compiled.arena_size)
        contents = {"arena": self._memory.ctypes.data, "pool": pool.address, "threads": threads}
        places = {frame.word(key): content for key, content in contents.items()}
        places |= {word: block.ctypes.data for word, block in compiled.constants.items()}
        self.words = (ctypes.c_int64 * frame.length)(*(places.get(word, 0) for word in range(frame.length)))
        self.address = ctypes.addressof(self.words)
        record = memoryview(self.words).cast("B").cast("q")[frame.word("host") :]
        self.host = Host(record, pool.library, pool.ticks, compiled.host_calls)
        self.recyclers = [Recycler() for _ in compiled.outputs]
        self.slots = [frame.word("slots") + runtime.SLOT_WORDS * slot for slot in range(compiled.slot_count)]
        self._lendable = compiled.lendable
        self.lent: dict[int, Array] = {}
        self._free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(pool.library.address("tensorkiln_free"))
        weakref.finalize(self, _free_slots, self._free, self.words, self.slots).atexit = False

    def lend(self) -> None:
        """Lets the run write each large output of unknown size into memory that the caller can keep, if it fits."""
        for position, slot in self._lendable.items():
            if (size := self.recyclers[position].latest_size) >= SMALLEST_RECYCLED_BYTES:
                block = self.lent[position] = self.recyclers[position].take(size)
                word = self.slots[slot]
                self._free(self.address + 8 * word)
                self.words[word + runtime.SLOT_DATA] = block.ctypes.data
                self.words[word + runtime.SLOT_CAPACITY] = len(block)

    def free_slots(self) -> None:
        _free_slots(self._free, self.words, self.slots)

    def take_back(self) -> None:
        _free_slots(self._free, self.words, [self.slots[self._lendable[position]] for position in self.lent])
        self.lent.clear()

    def own(self, position: int, address: int, dtype: DType, shape: tuple[int, ...]) -> Array:
        """An output that the run has published, as an array that belongs to the caller."""
        published, recycler, block = array_at(address, dtype, shape), self.recyclers[position], self.lent.get(position)
        recycler.latest_size = published.nbytes
        if published.nbytes < SMALLEST_RECYCLED_BYTES:
            return published.copy()
        if block is not None and address == block.ctypes.data:
            return np.ndarray(shape, dtype, block)
        result: Array = np.ndarray(shape, dtype, recycler.take(published.nbytes))
        result[...] = published
        return result


def _free_slots(free: Callable[[int], None], words: Any, slots: Sequence[int]) -> None:
    for slot in slots:
        free(ctypes.addressof(words) + 8 * slot)


class CpuExecutable:
    def __init__(self, compiled: Compiled, threads: int, replaced: Mapping[str, int] | None = None) -> None:
        """`replaced` has the addresses of functions that stand in for the runtime's."""
        self._empty: Callable[[tuple[int, ...], DType], Array] = np.empty
        self._threads = min(threads, compiled.threads)
        self.compiled, self.fallbacks, self._pool = compiled, compiled.fallbacks, the_pool()
        imports = {name: self._pool.library.address(name) for name in runtime.EXPORTS} | PYTHON_FUNCTIONS
        self._library = Library(compiled.objects, ["run_on_arrays"], {**imports, **(replaced or {})})
        self._enter = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(self._library.address("run_on_arrays"))
        self._fill = struct.Struct(f"{len(compiled.inputs) + len(compiled.early) + len(compiled.given) + 1}q").pack_into
        self._has_objects = compiled.needs_python
        self._all_early = len(compiled.early) == len(compiled.outputs)
        self._published = sorted(set(range(len(compiled.outputs))).difference(compiled.early, compiled.donated))
        self._plans: dict[tuple[Any, ...], tuple[list[int], list[tuple[int, tuple[int, ...], DType, int]]]] = {}
        self.arenas: list[Arena] = []
        """Those that no run is using."""

    def run(self, arrays: Sequence[Any], deadline: float | None = None) -> list[Any]:
        shapes = tuple([getattr(array, "shape", None) for array in arrays])
        sizes, wanted = self._plans.get(shapes) or self._plan(shapes, arrays)
        if self._pool.threads < self._threads:
            self._pool.grow(self._threads)
        try:
            arena = self.arenas.pop()
        except IndexError:
            arena = Arena(self.compiled, self._threads)
        try:
            if self._has_objects:
                arrays = self._with_handles(arrays, arena.host.objects)
            held = [array if array.flags.c_contiguous else array.copy() for array in arrays]
            for position in self.compiled.donated.values():
                if not held[position].flags.writeable:
                    held[position] = held[position].copy()
            results = [
                self._empty(shape, dtype)
                if size < SMALLEST_RECYCLED_BYTES
                else np.ndarray(shape, dtype, arena.recyclers[position].take(size))
                for position, shape, dtype, size in wanted
            ]
            self._fill(arena.words, 8 * (1 + DETAIL_WORDS), *map(id, held), *map(id, results), *sizes)
            if not self._all_early:
                arena.lend()
            if deadline is not None:
                check_deadline(deadline)
                arena.host.set_deadline(deadline)
            if status := self._enter(arena.address):
                raise self._error(status, arena, sum(size for *_, size in wanted))
            return results if self._all_early else self._collect(results, held, arena)
        except MemoryError as error:
            raise Error(f"out of memory: {error}") from None
        except (DeadlineError, KeyboardInterrupt):
            arena.free_slots()  # which an endless loop may have grown without end
            raise
        finally:
            arena.host.objects.clear()
            if deadline is not None:
                arena.host.set_deadline(None)
            if arena.lent:
                arena.take_back()
            self.arenas.append(arena)

    def _plan(self, shapes: tuple[Any, ...], arrays: Sequence[Any]) -> Any:
        """The symbols' values and then the slots' allowance, and the outputs to allocate.

        A size is negative only if a check is about to fail.
        """
        bindings = bind_inputs(self.compiled.inputs, arrays)
        wanted = []
        for position in self.compiled.early:
            type = stored_type(self.compiled.outputs[position])
            shape = tuple(max(symbols.evaluate(size, bindings), 0) for size in type.shape)
            if math.prod(filter(None, shape)) * type.dtype.itemsize >= 2**62:  # NumPy refuses it even if empty
                raise Error(f"out of memory: an output would have the shape {shape}")
            wanted.append((position, shape, type.dtype, math.prod(shape) * type.dtype.itemsize))
        allowance = self._room_left(sum(size for *_, size in wanted)) + 1
        if len(self._plans) >= _MOST_REMEMBERED_SHAPES:
            self._plans.clear()
        plan = self._plans[shapes] = ([*(bindings[symbol] for symbol in self.compiled.given), allowance], wanted)
        return plan

    def _room_left(self, size: int) -> int:
        """Under the limit, beside the buffers of fixed sizes and `size` more bytes."""
        RUN_BYTES.check("out of memory: the run", needed := self.compiled.arena_size + size)
        return RUN_BYTES.most - needed

    def _with_handles(self, arrays: Sequence[Any], objects: list[Any]) -> list[Array]:
        objects += [*self.compiled.opaque_constants, *arrays]
        first = len(self.compiled.opaque_constants)
        return [
            np.array(first + place, INT64) if is_opaque(type) else arrays[place]
            for place, type in enumerate(self.compiled.inputs)
        ]

    def _collect(self, early: list[Array], inputs: list[Array], arena: Arena) -> list[Any]:
        results: dict[int, Any] = {output: inputs[position] for output, position in self.compiled.donated.items()}
        results.update(zip(self.compiled.early, early, strict=True))
        for position in self._published:
            type = self.compiled.outputs[position]
            stored, word = stored_type(type), self.compiled.frame.word(("output", position))
            address, *shape = arena.words[word : word + 1 + stored.rank]
            array = arena.own(position, address, stored.dtype, tuple(shape))
            results[position] = copy.deepcopy(arena.host.objects[int(array)]) if is_opaque(type) else array
        return [results[position] for position in range(len(results))]

    def _error(self, status: int, arena: Arena, output_bytes: int) -> Exception:
        failure = self.compiled.failures[status - 1]
        numbers = arena.words[1 : 1 + DETAIL_WORDS]
        if failure != OUT_OF_MEMORY:
            return failure.error(numbers)
        arena.free_slots()
        self._plans.clear()  # they hold the limit, which the caller may now raise
        self._room_left(output_bytes + arena.words[2])
        return Error(f"out of memory: {failure.message.format(*numbers)}")
