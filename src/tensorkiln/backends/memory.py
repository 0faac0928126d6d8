"""Plans a run's memory by liveness.

Buffers of a fixed size get offsets in one block. Each of the others gets a slot: a block of its own that
grows on demand and keeps its size from run to run. So a size that depends on data needs no special treatment.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

from tensorkiln.backends import ALIGNMENT
from tensorkiln.backends.steps import Publish, Repeat, Step, buffers_of, nested
from tensorkiln.backends.views import Buffer
from tensorkiln.ir.layout import estimate

LARGEST_FIXED_BUFFER = 1 << 30  # larger ones go to slots, where an allocation that fails is reported
_FOREVER = 1 << 62


@dataclass
class MemoryPlan:
    offsets: dict[Buffer, int] = field(default_factory=dict)
    fixed_size: int = 0
    slots: dict[Buffer, int] = field(default_factory=dict)
    slot_count: int = 0


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def lifetimes(steps: Sequence[Step]) -> dict[Buffer, list[int]]:
    """The first and last step that needs each buffer. What a loop finds in place must last until the loop ends."""
    spans: dict[Buffer, list[int]] = {}
    clock = 0

    def visit(steps: Sequence[Step]) -> set[Buffer]:
        nonlocal clock
        touched = set()
        for step in steps:
            clock = start = clock + 1
            own = [buffer for buffer in buffers_of(step) if buffer.kind in ("temporary", "exclusive")]
            for buffer in own:
                span = spans.setdefault(buffer, [clock, clock])
                span[1] = max(span[1], _FOREVER if isinstance(step, Publish) else clock)
            inside = visit(nested(step))
            for buffer in inside if isinstance(step, Repeat) else ():
                if spans[buffer][0] < start:
                    spans[buffer][1] = max(spans[buffer][1], clock)
            touched |= {*own, *inside}
        return touched

    visit(steps)
    return spans


def plan_memory(steps: Sequence[Step], largest_fixed: int = LARGEST_FIXED_BUFFER) -> MemoryPlan:
    """Prefers the memory freed last, which is the likeliest to be in cache."""
    plan = MemoryPlan()
    occupied: list[tuple[int, int, int]] = []  # (offset, end, last step), by offset
    slots: list[tuple[int, int]] = []  # (last step, estimated size)
    for buffer, (first, last) in lifetimes(steps).items():
        if buffer.kind == "temporary" and isinstance(buffer.size, int) and buffer.size <= largest_fixed:
            occupied = [region for region in occupied if region[2] >= first]
            size, offset = aligned(buffer.size), 0
            for start, end, _ in occupied:
                if start - offset >= size:
                    break
                offset = max(offset, end)
            bisect.insort(occupied, (offset, offset + size, last))
            plan.offsets[buffer], plan.fixed_size = offset, max(plan.fixed_size, offset + size)
            continue
        size = estimate(buffer.size)
        free = [
            slot
            for slot, (until, _) in enumerate(slots)
            if until < first and buffer.kind == "temporary" and last < _FOREVER
        ]
        if free:
            slot = max(
                free, key=lambda slot: (-abs(slots[slot][1].bit_length() - size.bit_length()) // 2, slots[slot][0])
            )
            slots[slot] = (last, max(size, slots[slot][1]))
        else:
            slot = len(slots)
            slots.append((last if buffer.kind == "temporary" else _FOREVER, size))
        plan.slots[buffer] = slot
    plan.slot_count = len(slots)
    return plan
