"""Has the parts of a Concat computed where they belong, also those that other steps read and so were not fused."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.formulas import Formula, Result
from ort_host_numba_jit.ir.sizes import Dim, identity, is_multiple
from ort_host_numba_jit.ir.steps import CodeStencil, FusingStep, IntegerWinograd, Map, Product, Stencil, Step, Winograd
from ort_host_numba_jit.ir.views import Buffer, View, merge_axes

_TAKE_ANY_PITCH = (Map, Product, Stencil, CodeStencil, Winograd, IntegerWinograd)
_SHORTEST_ROW_BYTES = 64  # Readers of a shorter one would fetch its neighbours too.

_Move = Callable[[View], View | None]


def place_parts(steps: Sequence[Step]) -> list[Step]:
    """From the last copy to the first, so that a part of a part moves only once."""
    placed, users, tried = dict(enumerate(steps)), defaultdict[Buffer, set[int]](set), set[Buffer]()
    for position, step in placed.items():
        for view in (*step.reads, *step.writes):
            users[view.buffer].add(position)

    @cache
    def is_written_once(buffer: Buffer) -> bool:
        """Whether no element of it changes after it was first written."""
        writers = [(placed[n], view) for n in users[buffer] for view in placed[n].writes if view.buffer is buffer]
        is_plain = buffer.is_scratch and all(isinstance(step, FusingStep) for step, _ in writers)
        return is_plain and identity(sum(view.size for _, view in writers)) == identity(buffer.size)

    for position in reversed(range(len(steps))):
        copy = placed[position]
        if not (isinstance(copy, Map) and copy.result.formula.is_plain and copy.reads):
            continue
        [part], out = copy.reads, copy.result.out
        move = part.buffer not in tried and _move_between(part, out)
        if not (move and is_written_once(part.buffer) and is_written_once(out.buffer)):
            continue
        tried.add(part.buffer)
        moved = {n: _moved_step(placed[n], part.buffer, move) for n in users[part.buffer] - {position}}
        if all(moved.values()):
            del placed[position]
            placed |= {n: step for n, step in moved.items() if step}
            users[out.buffer].remove(position)
            users[out.buffer].update(moved)
    return [*placed.values()]


def _move_between(part: View, out: View) -> _Move | None:
    """If a copy keeps the rows of a whole buffer, and at most sets them further apart."""
    if len({part.dtype, part.buffer.dtype, out.dtype, out.buffer.dtype}) > 1 or not part.covers_buffer():
        return None
    out, part = merge_axes([view.transpose(part.order) for view in (out, part)])
    if not (part.rank in (1, 2) and is_fixed(out.strides[-1], 1)):
        return None
    if part.rank == 1:
        return lambda view: replace(view, buffer=out.buffer, offset=out.offset + view.offset)
    width = part.shape[1]
    return partial(_spread, out) if is_fixed(width) and width * part.dtype.itemsize >= _SHORTEST_ROW_BYTES else None


def _spread(rows: View, view: View) -> View | None:
    """None if one of its axes runs from one row into the next."""
    width, pitch = int(rows.shape[1]), rows.strides[0]
    if not is_fixed(view.offset):
        return None
    row, column = divmod(int(view.offset), width)
    strides: list[Dim] = []
    reaches = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if is_multiple(stride, width):
            strides.append(stride // width * pitch)
        elif is_fixed(reach := (size - 1) * stride):
            strides.append(stride)
            reaches.append(reach)
        else:
            return None
    if (
        column + sum(min(reach, 0) for reach in reaches) < 0
        or column + sum(max(reach, 0) for reach in reaches) >= width
    ):
        return None
    return replace(view, buffer=rows.buffer, strides=tuple(strides), offset=rows.offset + row * pitch + column)


def _moved_step(step: Step, buffer: Buffer, move: _Move) -> Step | None:
    if type(step) not in _TAKE_ANY_PITCH:
        return None
    found = {view: move(view) for view in (*step.reads, *step.writes) if view.buffer is buffer}

    def moved(field: Any) -> Any:
        if isinstance(field, Result | Formula):
            return field.with_views([found.get(view) or view for view in field.views])
        return found.get(field, field) if isinstance(field, View) else field

    return replace(step, **{name: moved(field) for name, field in vars(step).items()}) if all(found.values()) else None
