"""Lays all intermediate results out in one block of scratch memory."""

from collections.abc import Mapping, Sequence

from ort_host.sdk import Record
from ort_host_numba_jit.ir.arithmetic import round_up
from ort_host_numba_jit.ir.sizes import Dim, hint, maximum
from ort_host_numba_jit.ir.steps import Step
from ort_host_numba_jit.ir.views import Buffer
from ort_host_numba_jit.runtime.abi import ALIGNMENT

_SLOTS_TRIED = 64  # Trying every free slot would take quadratic time in a very wide graph.


class ScratchPlan(Record, eq=False):
    offsets: Mapping[Buffer, Dim]
    total_bytes: Dim

    def __str__(self) -> str:
        lines = [f"{buffer.name} at {offset}" for buffer, offset in self.offsets.items()]
        return "\n".join([*lines, f"{self.total_bytes} bytes in all"])


def plan_scratch(steps: Sequence[Step]) -> ScratchPlan:
    """Buffers that are never alive together share a slot.

    Each lies in the middle of its slot. Threads divide a buffer in order, so its lower half then goes to the threads
    whose caches hold the lower half of the one before.
    """
    touched = [
        dict.fromkeys(view.buffer for view in (*step.writes, *step.reads) if view.buffer.is_scratch) for step in steps
    ]
    last_use = {buffer: position for position, buffers in enumerate(touched) for buffer in buffers}
    slots: dict[Buffer, int] = {}
    sizes: list[Dim] = []
    free: list[int] = []
    for position, buffers in enumerate(touched):
        for buffer in buffers:
            if buffer not in slots:
                slots[buffer] = _take_slot(_bytes(buffer), sizes, free)
        free += {slots[buffer] for buffer in buffers if last_use[buffer] == position}
    offsets: list[Dim] = [0]
    for size in sizes:
        offsets.append(offsets[-1] + round_up(size, ALIGNMENT))
    margins = {buffer: (sizes[slot] - _bytes(buffer)) // (2 * ALIGNMENT) * ALIGNMENT for buffer, slot in slots.items()}
    return ScratchPlan({buffer: offsets[slot] + margins[buffer] for buffer, slot in slots.items()}, offsets[-1])


def _bytes(buffer: Buffer) -> Dim:
    return buffer.size * buffer.dtype.itemsize


def _take_slot(size: Dim, sizes: list[Dim], free: list[int]) -> int:
    """The free slot that has to grow least. Among equals the one freed last, which is likeliest to be cached."""
    if not free:
        sizes.append(size)
        return len(sizes) - 1
    slot = min(reversed(free[-_SLOTS_TRIED:]), key=lambda candidate: max(hint(size) - hint(sizes[candidate]), 0))
    free.remove(slot)
    sizes[slot] = maximum(sizes[slot], size)
    return slot
