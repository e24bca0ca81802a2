"""Merges the steps of a lowered partition, so that fewer results travel through memory.

Every operator is first lowered by itself. A buffer that one step writes and one step reads can then disappear, if the
one can be expressed in the index space of the other. The merged step takes the place of the reader.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.formulas import Apply, Formula, Result
from ort_host_numba_jit.ir.steps import FusingStep, Map, Origin, ReadingStep, Reduce, Step
from ort_host_numba_jit.ir.types import BYTES
from ort_host_numba_jit.ir.views import Buffer, View, constant_view, translate
from ort_host_numba_jit.passes.attention_fusion import merge_attention, merge_operand

_MOST_TERMS = 96
_MOST_VIEWS = 12

Merge = Callable[[FusingStep, Step, View], Step | None]
"""Takes the writer of a buffer, its reader, and the view through which that reads."""


def fuse(steps: Sequence[Step]) -> list[Step]:
    schedule = _Schedule(steps)
    schedule.apply(_merge_widening)
    schedule.apply(_merge_wide_maps)
    schedule.join_halves()
    schedule.narrow_parts()
    for merge in (_merge_wide_maps, _merge_epilogue, _merge_maps, _merge_epilogue, _merge_prologue):
        schedule.apply(merge)
    schedule.apply(partial(merge_attention, schedule.sole_writer))
    schedule.apply(merge_operand)
    return schedule.steps()


class _Schedule:
    """The steps that lead to an output, by position, and who writes and reads each buffer."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps: dict[int, Step] = {}
        self._reads: dict[int, list[View]] = {}
        self._writers: dict[Buffer, set[int]] = {}
        self._readers: dict[Buffer, set[int]] = {}
        for position, step in reversed(list(enumerate(steps))):
            if any(not view.buffer.is_scratch or view.buffer in self._readers for view in step.writes):
                self._add(position, step)

    def steps(self) -> list[Step]:
        return [self._steps[position] for position in sorted(self._steps)]

    def apply(self, merge: Merge) -> None:
        for position in sorted(self._steps, reverse=True):
            while position in self._steps and self._merge_into(position, merge):
                pass

    def join_halves(self) -> None:
        """Where one step can do the work of the two that fill a buffer, it takes the place of the later."""
        for buffer, writers in self._writers.items():
            if not buffer.is_scratch or len(writers) != 2 or min(self._readers[buffer], default=0) <= max(writers):
                continue
            first, second = sorted(writers)
            if joined := _joined(self._steps[first], self._steps[second]):
                self._remove(first)
                self._remove(second)
                self._add(second, joined)

    def narrow_parts(self) -> None:
        """Where a map only narrows a buffer that was written in parts, each part is narrowed as it is written."""
        for buffer, writers in list(self._writers.items()):
            readers = self._readers.get(buffer, ())
            if not buffer.is_scratch or len(writers) < 2 or len(readers) != 1 or min(readers) <= max(writers):
                continue
            position, reader = min(readers), self._steps[min(readers)]
            parts = {place: part for place in writers if (part := _narrowed(self._steps[place], reader))}
            if len(parts) == len(writers):
                self._remove(position)
                for place, part in parts.items():
                    self._remove(place)
                    self._add(place, part)

    def sole_writer(self, view: View) -> FusingStep | None:
        """The step that fills the view's buffer, if only one step reads that, and only through this view."""
        writers, readers = self._writers.get(view.buffer, ()), self._readers[view.buffer]
        if not view.buffer.is_scratch or len(writers) != 1 or len(readers) != 1:
            return None
        writer, reads = self._steps[min(writers)], self._reads[min(readers)]
        if not isinstance(writer, FusingStep) or len(writer.writes) != 1:
            return None
        only_view = all(other.key == view.key for other in reads if other.buffer is view.buffer)
        return writer if only_view and view.covers_buffer() and writer.result.out.covers_buffer() else None

    def _merge_into(self, position: int, merge: Merge) -> bool:
        reader = self._steps[position]
        # The latest writer first, since the others have then run before it anyway.
        for view in sorted(self._reads[position], key=lambda read: -max(self._writers.get(read.buffer, [-1]))):
            writer = self.sole_writer(view)
            if writer and (merged := merge(writer, reader, view)):
                absorbed = self._remove(position)
                self._add(position, merged)
                nodes = tuple(dict.fromkeys((*self._remove_unread(absorbed), *reader.nodes)))
                self._steps[position] = replace(merged, nodes=nodes)
                return True
        return False

    def _add(self, position: int, step: Step) -> None:
        self._steps[position], self._reads[position] = step, step.reads
        for table, views in ((self._writers, step.writes), (self._readers, self._reads[position])):
            for view in views:
                table.setdefault(view.buffer, set()).add(position)

    def _remove(self, position: int) -> list[View]:
        step, reads = self._steps.pop(position), self._reads.pop(position)
        for table, views in ((self._writers, step.writes), (self._readers, reads)):
            for view in views:
                table[view.buffer].discard(position)
        return reads

    def _remove_unread(self, views: Sequence[View]) -> list[Origin]:
        """Drops the writers of those buffers that nobody reads any more, and returns their nodes."""
        nodes: list[Origin] = []
        for buffer in (view.buffer for view in views):
            if buffer.is_scratch and not self._readers[buffer] and self._writers[buffer]:
                [position] = self._writers[buffer]
                own = self._steps[position].nodes
                nodes += [*self._remove_unread(self._remove(position)), *own]
        return nodes


def _merge_maps(writer: FusingStep, reader: Step, view: View) -> Step | None:
    if not (isinstance(writer, Map) and isinstance(reader, Map)):
        return None
    is_turned = view.rank > 1 and view.order[-1] != reader.result.out.order[-1]
    if is_turned and view.dtype in BYTES and not writer.result.formula.is_plain:
        return None  # They are made in whole vectors, and then there are fewer bytes to turn.
    if formula := _inlined(writer, reader.result.formula, view):
        return Map(Result(reader.result.out, formula))
    result = _appended(writer, reader, view)
    return Map(result) if result else None


def _merge_wide_maps(writer: FusingStep, reader: Step, view: View) -> Step | None:
    """Codes wait. If a map reads two products, what one of them leaves in memory should be its codes, not its sums."""
    return None if view.dtype in BYTES else _merge_maps(writer, reader, view)


def _merge_epilogue(writer: FusingStep, reader: Step, view: View) -> Step | None:
    if isinstance(writer, Map) or not isinstance(reader, Map) or not (result := _appended(writer, reader, view)):
        return None
    # An epilogue that runs against the grain of its operands is slower than a loop of its own.
    along_rows = is_fixed(result.out.strides[-1], 1) and all(
        is_fixed(read.strides[-1], 0) or is_fixed(read.strides[-1], 1) for read in result.formula.views
    )
    return replace(writer, result=result) if along_rows or is_fixed(result.out.shape[-1], 1) else None


def _merge_prologue(writer: FusingStep, reader: Step, view: View) -> Step | None:
    if not (isinstance(writer, Map) and isinstance(reader, ReadingStep)):
        return None
    if any(read.buffer is view.buffer for read in reader.result.formula.views):
        return None
    source = _inlined(writer, reader.source, view)
    return replace(reader, source=source) if source and source.views else None


def _merge_widening(writer: FusingStep, reader: Step, view: View) -> Step | None:
    """As an epilogue of the step before, it would leave more bytes in memory."""
    widens = all(read.buffer.dtype.itemsize < view.dtype.itemsize for read in writer.reads)
    return _merge_prologue(writer, reader, view) if widens and isinstance(reader, Reduce) else None


def _joined(first: Step, second: Step) -> Map | None:
    """Two halves that are rearranged from one buffer, as in a rotary embedding. It computes both and chooses."""
    if not (isinstance(first, Map) and isinstance(second, Map)):
        return None
    one, other, formulas = first.result.out, second.result.out, (first.result.formula, second.result.formula)
    sources = {view.buffer for formula in formulas for view in formula.views}
    is_cheap = len(sources) == 1 and all(len(formula.terms) <= 2 for formula in formulas)
    if not is_cheap or replace(other, offset=one.offset).key != one.key or not is_fixed(other.offset - one.offset):
        return None
    out = one.insert(0, 2, other.offset - one.offset)
    if not out.covers_buffer():
        return None
    is_first = constant_view(np.array([True, False]).reshape(2, *[1] * one.rank)).broadcast(out.shape)
    blanks = [View.dense(out.dtype, out.shape) for _ in formulas]
    choice = Formula((is_first, *blanks, Apply("where", (0, 1, 2), out.dtype)))
    for blank, formula in zip(blanks, formulas, strict=True):
        choice = choice.substitute(blank.buffer, formula.with_views([view.insert(0, 2) for view in formula.views]))
    return Map(Result(out, choice), nodes=tuple(dict.fromkeys((*first.nodes, *second.nodes))))


def _narrowed(part: Step, reader: Step) -> Map | None:
    if not (isinstance(part, Map) and isinstance(reader, Map)) or len(reader.result.formula.views) != 1:
        return None
    out, [whole] = reader.result.out, reader.result.formula.views
    is_alike = out.key[2:] == whole.key[2:] and out.covers_buffer() and whole.covers_buffer()
    if not is_alike or out.dtype.itemsize >= whole.buffer.dtype.itemsize:
        return None
    formula = _bounded(reader.result.formula.substitute(whole.buffer, part.result.formula))
    nodes = (*part.nodes, *reader.nodes)
    return (
        Map(Result(replace(part.result.out, buffer=out.buffer, dtype=out.dtype), formula), nodes=nodes)
        if formula
        else None
    )


def _inlined(writer: Map, formula: Formula, view: View) -> Formula | None:
    """`formula`, computing for itself what it read through `view`."""
    moved = _translated(writer.result.formula.views, writer.result.out, view)
    return None if moved is None else _bounded(formula.substitute(view.buffer, writer.result.formula.with_views(moved)))


def _appended(writer: FusingStep, reader: Map, view: View) -> Result | None:
    """The writer's result with the reader's work at its end."""
    moved = _translated(reader.result.views, view, writer.result.out)
    if moved is None:
        return None
    after = reader.result.with_views(moved)
    formula = _bounded(after.formula.substitute(view.buffer, writer.result.formula))
    return Result(after.out, formula) if formula else None


def _translated(views: Sequence[View], source: View, target: View) -> list[View] | None:
    moved = [found for view in views if (found := translate(view, source, target))]
    return moved if len(moved) == len(views) else None


def _bounded(formula: Formula) -> Formula | None:
    return formula if len(formula.terms) <= _MOST_TERMS and len(formula.views) <= _MOST_VIEWS else None
