"""Pad, and the padded buffers that convolutions read."""

from collections.abc import Sequence
from dataclasses import replace

from ort_host.sdk import Array, InvalidArgument, Window, normalize_axes
from ort_host_numba_jit.frontend.operators.generators import positions
from ort_host_numba_jit.frontend.operators.movement import sizes
from ort_host_numba_jit.frontend.rules import lowers
from ort_host_numba_jit.frontend.tracer import Tracer, layout_of
from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.formulas import Formula, Number, Result
from ort_host_numba_jit.ir.sizes import Dim, maximum, minimum
from ort_host_numba_jit.ir.steps import Border, Gather, Lookup, Stripes
from ort_host_numba_jit.ir.views import View
from ort_host_numba_jit.runtime.variant import Unsupported

Margins = dict[int, tuple[Dim, Dim]]
"""How many elements come before and after some axes. A negative number crops."""


@lowers("Pad", since=2, known=[1, 3])
def pad(
    t: Tracer,
    x: View,
    given: Array | None = None,
    fill: View | None = None,
    axes: Array | None = None,
    *,
    mode: str,
    pads: Sequence[int] = (),
    value: float = 0,
) -> View:
    amounts = pads if given is None else sizes(given)
    chosen = range(x.rank) if axes is None else normalize_axes([*map(int, sizes(axes))], x.rank)
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise InvalidArgument(f"mode must be 'constant', 'reflect', 'edge' or 'wrap', not '{mode}'")
    if len(amounts) != 2 * len(chosen):
        raise InvalidArgument(f"pads must be {2 * len(chosen)} numbers, not {list(amounts)}")
    margins = {axis: (amounts[number], amounts[number + len(chosen)]) for number, axis in enumerate(chosen)}
    for axis, (before, after) in margins.items():
        if x.shape[axis] + before + after < 0:
            raise InvalidArgument(f"the pads {before} and {after} remove more than axis {axis} has ({x.shape[axis]})")
    if mode != "constant":
        return _padded_with_own_elements(t, x, margins, mode)
    if fill is None or fill.size == 0:
        return padded(t, x, margins, layout_of([x]), value)
    if fill.size != 1:
        raise Unsupported("constant_value is not one number")
    return padded(t, x, margins, layout_of([x]), fill.transpose([]))


def padded(t: Tracer, x: View, margins: Margins, order: Sequence[int] | None, value: View | float = 0) -> View:
    """A copy within a border, laid out in `order`. The copy joins the step that computes `x` where it can."""
    shape = list(x.shape)
    added: Margins = {}
    for axis, (before, after) in margins.items():
        shape[axis] += before + after
        x = _cropped(x, axis, before, after)
        if not (is_fixed(maximum(before, 0), 0) and is_fixed(maximum(after, 0), 0)):
            first = minimum(maximum(before, 0), shape[axis])
            added[axis] = (first, shape[axis] - first - x.shape[axis])
    if not added:
        return x
    interior = out = t.empty(x.dtype, shape, order)
    for axis, (before, _) in added.items():
        interior = interior.slice(axis, before, x.shape[axis])
    if out.size != 0:
        _fill_border(t, out, added, value)
        t.assign(interior, x)
    return out


def with_padding(
    t: Tracer, x: View, geometry: Sequence[Window], order: Sequence[int] | None, value: View | float = 0
) -> tuple[View, tuple[Window, ...]]:
    """An image of which the padding of some windows is a part, and those windows without it."""
    margins = {axis: (window.before, window.after) for axis, window in enumerate(geometry, 2)}
    return padded(t, x, margins, order, value), tuple(replace(window, before=0, after=0) for window in geometry)


def _cropped(x: View, axis: int, before: Dim, after: Dim) -> View:
    kept = x.shape[axis] + minimum(before, 0) + minimum(after, 0)
    return x.slice(axis, maximum(-before, 0), kept if kept >= 0 else 0)


def _fill_border(t: Tracer, out: View, margins: Margins, value: View | float) -> None:
    stripes = []
    for axis, (before, after) in margins.items():
        size, step = out.shape[axis], out.strides[axis]
        for start, length in ((0, before), (size - after, after)):
            if not is_fixed(length, 0):
                numbers = start * step, out.size // (size * step), size * step, length * step
                stripes.append(Stripes(*numbers))
    term = value.insert(0) if isinstance(value, View) else Number(value, out.dtype)
    t.add(Border(replace(out, shape=(2,), strides=(1,)), Formula((term,)), tuple(stripes)))


def _padded_with_own_elements(t: Tracer, x: View, margins: Margins, mode: str) -> View:
    """A copy, whose border is then filled from its interior along one axis after another."""
    shape = [size + sum(margins.get(axis, ())) for axis, size in enumerate(x.shape)]
    for axis, (before, after) in margins.items():
        x = _cropped(x, axis, before, after)
    grown = {axis: maximum(before, 0) for axis, (before, _) in margins.items() if shape[axis] != x.shape[axis]}
    if any(x.shape[axis] == 0 for axis in grown):
        raise InvalidArgument(f"mode '{mode}' cannot pad an axis that has no elements left")
    if not grown:
        return x
    filled = t.empty(x.dtype, shape, layout_of([x]))
    for axis, before in grown.items():
        filled = filled.slice(axis, before, x.shape[axis])
    t.assign(filled, x)
    for axis, before in reversed(grown.items()):
        size, inner, filled = x.shape[axis], filled, filled.slice(axis, -before, shape[axis])
        for start, count in ((-before, before), (size, shape[axis] - before - size)):
            if not is_fixed(count, 0):
                places = _sources(t, t.apply("add", positions(t, count), start), size, count, mode)
                take(t, inner, axis, places, inner.slice(axis, start, count))
    return filled


def _sources(t: Tracer, places: View, size: Dim, margin: Dim, mode: str) -> View:
    """The elements that places in a margin outside an axis repeat."""
    if mode == "edge":
        return t.apply("minimum", t.apply("maximum", places, 0), size - 1)
    if mode == "wrap":
        return t.apply("floor_remainder", places, size)
    places = t.apply("abs", places)
    if margin >= size:
        places = t.apply("remainder", places, maximum(2 * size - 2, 1))
    return t.apply("minimum", places, t.apply("subtract", 2 * size - 2, places))


def take(t: Tracer, x: View, axis: int, places: View, out: View | None = None) -> View:
    """The elements at some places along an axis, in the layout of `x`."""
    start = x.select(axis, 0).insert(axis, places.size)
    order = layout_of([x]) or []
    out = out or t.empty(x.dtype, start.shape, order)
    lookup = Lookup(along(places, axis, out).transpose(order), x.shape[axis], x.strides[axis])
    t.add(Gather(Result(out.transpose(order)), start.transpose(order), (lookup,)))
    return out


def along(vector: View, axis: int, like: View) -> View:
    """A vector that runs along one axis of a tensor, and repeats along the others."""
    for _ in range(axis + 1, like.rank):
        vector = vector.insert(1)
    return vector.broadcast(like.shape)
