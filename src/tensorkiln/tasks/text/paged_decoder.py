"""Runs the tokens of several sequences in one pass, over a paged KV cache in which they share their prefixes."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends import BoundRun
from tensorkiln.ir.program import Port
from tensorkiln.ir.types import INT64, Array
from tensorkiln.model.state import State
from tensorkiln.model.variants import Variants
from tensorkiln.ops.paged import PAGE
from tensorkiln.system.deadlines import Deadline
from tensorkiln.system.pages import commit_pages, reserve_pages
from tensorkiln.tasks.text import ports
from tensorkiln.tasks.text.decoder import MOST_KEPT, MOST_RUNNING, PIECE_TOKENS, Cached, Decoder, Feed, Prompt

_EVICTED = -1
_TABLE_PAGES = 4  # the tables widen by so many, so that a run stays bound to its arrays for that long
_MOST_BOUND_RUNS = 8


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _layers_by_window(model: Variants) -> dict[int, list[Port]]:
    layers: dict[int, list[Port]] = {}
    for port in model.inputs:
        if port.name.startswith(f"{ports.POOL}."):
            layers.setdefault(int(port.name.split(".")[1]), []).append(port)
    return layers


def _page_shape(port: Port) -> tuple[int, ...]:
    return tuple(size for size in port.shape or () if isinstance(size, int))


def _most_pages(window: int, tokens: int) -> int:
    """A sequence holds its window, a page behind that, and two that it has begun. One at a time reads a piece."""
    windows = MOST_RUNNING * (pages_for(window) + 3) + pages_for(PIECE_TOKENS)
    return min(pages_for(tokens), windows) if window else pages_for(tokens)


class _Pool:
    """The pages of the layers that have one window. Memory is taken as they are first used, the lowest first."""

    def __init__(self, window: int, layers: Sequence[Port], tokens: int, *, is_in_place: bool) -> None:
        """Where runs write in place, the layers' pages alternate in one block. It then fills from its start, and so can
        have huge pages. Each layer's array begins at its own first page, and overlaps the others'.
        """
        self.window, self._limit, self._whole = window, _most_pages(window, tokens), dict[str, Array]()
        is_one_block = is_in_place and len({(port.dtype, _page_shape(port)) for port in layers}) == 1
        self.stride = len(layers) if is_one_block else 1
        """How far apart a layer's pages lie in its array."""
        for group in [layers] if is_one_block else [[port] for port in layers]:
            shape, dtype = (self._limit * self.stride, *_page_shape(group[0])), np.dtype(group[0].dtype)
            block = np.ndarray(shape, dtype, reserve_pages(math.prod(shape) * dtype.itemsize, huge=is_one_block))
            self._whole |= {port.name: block[place:] for place, port in enumerate(group)}
        self.arrays: dict[str, Array] = {}
        """As far as they may be used. Windows counts all of that as taken, and a GPU copies all of it."""
        self.users: list[int] = []
        self._free: list[int] = []

    @property
    def available(self) -> int:
        return len(self._free) + self._limit - len(self.users)

    def take(self) -> int:
        if not self._free:
            count = min(max(2 * len(self.users), _TABLE_PAGES), self._limit)
            arrays = {name: array[: (count - 1) * self.stride + 1] for name, array in self._whole.items()}
            for array in arrays.values():
                commit_pages(array.reshape(-1).view(np.uint8))
            self.arrays, self._free = arrays, list(range(len(self.users), count))
            self.users += [0] * len(self._free)
        self.users[page := heapq.heappop(self._free)] = 1
        return page

    def copy(self, page: int) -> int:
        twin = self.take()
        for array in self.arrays.values():
            array[twin * self.stride] = array[page * self.stride]
        self.drop([page])
        return twin

    def share(self, pages: Sequence[int]) -> list[int]:
        for page in pages:
            if page != _EVICTED:
                self.users[page] += 1
        return list(pages)

    def drop(self, pages: Sequence[int]) -> None:
        for page in pages:
            if page != _EVICTED:
                self.users[page] -= 1
                if not self.users[page]:
                    heapq.heappush(self._free, page)

    def shared_among(self, pages: Sequence[int], first: int) -> list[int]:
        """The places, from `first` on, of those that have to be copied before they are written."""
        return [place for place in range(first, len(pages)) if self.users[pages[place]] > 1]

    def first_seen(self, position: int) -> int:
        """The first page that the token at this position reads."""
        return max(position - self.window + 1, 0) // PAGE if self.window else 0


@dataclass(eq=False)
class PagedSequence(Cached):
    pages: list[list[int]]
    """In each pool."""
    is_long: bool


class PagedDecoder(Decoder[PagedSequence]):
    batches = True

    def __init__(self, model: Variants, room: int) -> None:
        self._model, self._state, self.room = model, State(b""), room
        is_in_place = model.bind([]) is not None
        self._pools = [
            _Pool(window, layers, room, is_in_place=is_in_place) for window, layers in _layers_by_window(model).items()
        ]
        self._has_windows = any(pool.window for pool in self._pools)
        [self._lengths] = [port.name for port in model.inputs if port.name.startswith(f"{ports.LENGTHS}.")]
        self.long_after = int(self._lengths.split(".")[1])
        self._open: list[PagedSequence] = []
        self._kept: list[PagedSequence] = []
        """The most recently used last."""
        self._bound: dict[tuple[int, ...], tuple[dict[str, Array], BoundRun | None]] = {}

    @staticmethod
    def bytes_for(model: Variants, tokens: int) -> int:
        return sum(
            _most_pages(window, tokens) * math.prod(_page_shape(port)) * np.dtype(port.dtype).itemsize
            for window, layers in _layers_by_window(model).items()
            for port in layers
        )

    def open(self, prompt: Prompt) -> PagedSequence:
        best = PagedSequence(prompt, [[] for _ in self._pools], 0 < self.long_after < len(prompt.tokens))
        length = 0
        for other in (*reversed(self._kept), *self._open):
            count = prompt.shared_with(other.prompt, other.length) if other.is_long == best.is_long else 0
            held = (pages[pool.first_seen(count) : pages_for(count)] for pool, pages in self._paired(other))
            if count > length and not any(_EVICTED in pages for pages in held):
                best, length = other, count
        if best in self._kept:
            self._kept.append(self._kept.pop(self._kept.index(best)))
        self._open.append(sequence := self._fork(best, prompt, length))
        return sequence

    def _paired(self, sequence: PagedSequence) -> zip[tuple[_Pool, list[int]]]:
        return zip(self._pools, sequence.pages, strict=True)

    def _fork(self, source: PagedSequence, prompt: Prompt, length: int) -> PagedSequence:
        pages = [pool.share(pages[: pages_for(length)]) for pool, pages in self._paired(source)]
        return PagedSequence(prompt, pages, source.is_long, length=length)

    def close(self, sequence: PagedSequence) -> None:
        self._open.remove(sequence)
        for other in [each for each in self._kept if self._replaces(sequence, each)]:
            self._forget(other)
        self._keep(sequence)

    def _replaces(self, sequence: PagedSequence, other: PagedSequence) -> bool:
        """One conversation's earlier turns, or one prompt's many replies, are not to crowd the others out."""
        prompt, theirs = sequence.prompt, other.prompt
        if other.is_long != sequence.is_long:
            return False
        if theirs is not prompt and theirs.is_finished and prompt.is_like(theirs) and sequence.length >= prompt.length:
            return not self._has_windows or other.length > prompt.length
        return not self._has_windows and prompt.shared_with(theirs, other.length) == other.length <= sequence.length

    def note_prompt_end(self, sequence: PagedSequence) -> None:
        """A window moves on with the reply, which the next prompt may not repeat."""
        prompt = sequence.prompt
        if self._has_windows and not any(
            each.length == prompt.length and prompt.is_like(each.prompt) for each in self._kept
        ):
            self._keep(self._fork(sequence, prompt, prompt.length))

    def _keep(self, sequence: PagedSequence) -> None:
        self._kept.append(sequence)
        if len(self._kept) > MOST_KEPT or not sequence.length:
            self._forget(self._kept[0] if sequence.length else sequence)

    def _forget(self, sequence: PagedSequence) -> None:
        self._kept.remove(sequence)
        for pool, pages in self._paired(sequence):
            pool.drop(pages)

    def reserve(self, sequence: PagedSequence, count: int) -> bool:
        length, last = sequence.length, pages_for(sequence.length + count)
        for pool, pages in self._paired(sequence):
            behind, begun = pool.first_seen(length - PAGE), length // PAGE
            if len(pages) == last == begun + 1 and pool.users[pages[-1]] == 1 and not pool.window:
                continue
            pool.drop(pages[:behind] + pages[last:])
            pages[:] = [_EVICTED] * behind + pages[behind:last]
            while last - len(pages) + len(shared := pool.shared_among(pages, begun)) > pool.available:
                if not self._kept:
                    return False
                self._forget(self._kept[0])
            for at in shared:
                pages[at] = pool.copy(pages[at])
            while len(pages) < last:
                pages.append(pool.take())
        return True

    def run(self, feeds: Sequence[Feed[PagedSequence]], deadline: Deadline | None = None) -> Array:
        numbers: dict[str, list[int]] = {
            name: [] for name in (ports.TOKENS, ports.POSITIONS, ports.SEQUENCES, self._lengths, ports.WANTED)
        }
        tokens, positions, rows, lengths, wanted = numbers.values()
        for row, (sequence, new, count) in enumerate(feeds):
            tokens += new
            positions += range(sequence.length, sequence.length + len(new))
            rows += [row] * len(new)
            lengths += [len(sequence.prompt.tokens)] * len(new)
            wanted += range(len(tokens) - count, len(tokens))
        width = -(-(max(positions) // PAGE + 1) // _TABLE_PAGES) * _TABLE_PAGES
        shape = (len(tokens), len(wanted), len(feeds), width, *[len(pool.users) for pool in self._pools])
        arrays, rerun = self._bound.get(shape) or self._allocate(shape, numbers)
        for name, each in numbers.items():
            arrays[name][...] = each
        for place, pool in enumerate(self._pools):
            for row, feed in enumerate(feeds):
                pages = feed.sequence.pages[place]
                arrays[f"{ports.TABLE}.{pool.window}"][row, : len(pages)] = [page * pool.stride for page in pages]
        if not rerun or (logits := rerun()) is None:
            logits, *pools = self._model.run(list(arrays.values()), self._state, deadline)
            for array, extended in zip(list(arrays.values())[-len(pools) :], pools, strict=True):
                if extended is not array:  # the backend does not write in place
                    array[...] = extended
        for sequence, new, _ in feeds:
            sequence.length += len(new)
        return np.asarray(logits[0])

    def _allocate(
        self, shape: tuple[int, ...], numbers: dict[str, list[int]]
    ) -> tuple[dict[str, Array], BoundRun | None]:
        """The inputs in their order. A pass of few tokens is bound to them, as its like will follow."""
        made = {
            name: np.zeros((1, len(each)) if name == ports.TOKENS else len(each), INT64)
            for name, each in numbers.items()
        }
        for pool in self._pools:
            made |= {f"{ports.TABLE}.{pool.window}": np.zeros(shape[2:4], INT64), **pool.arrays}
        arrays = {port.name: made[port.name] for port in self._model.inputs}
        if shape[0] != shape[1] or shape[0] > MOST_RUNNING:
            return arrays, None
        if len(self._bound) == _MOST_BOUND_RUNS:
            del self._bound[next(iter(self._bound))]
        self._bound[shape] = arrays, self._model.bind(list(arrays.values()))
        return self._bound[shape]
