"""Einsum, as views, products and sums. Operands are taken from left to right."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ort_host.sdk import InvalidArgument, Record, einsum_labels
from ort_host_numba_jit.frontend.operators.products import matmul
from ort_host_numba_jit.frontend.operators.reductions import total
from ort_host_numba_jit.frontend.rules import FLOATS, NUMBERS, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import product
from ort_host_numba_jit.ir.sizes import Dim, same
from ort_host_numba_jit.ir.views import View


class _Operand(Record, eq=False):
    """A tensor with another letter for each axis."""

    view: View
    labels: str

    def sizes(self, labels: Iterable[str]) -> list[Dim]:
        return [self.view.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: str) -> View:
        """An axis that it lacks has size 1, and one that is not listed is held at 0."""
        view = self.view.insert(self.view.rank)
        return view.transpose([self.labels.find(label) for label in labels])

    def only(self, labels: Collection[str]) -> "_Operand":
        kept = "".join(label for label in self.labels if label in labels)
        return _Operand(self.arranged(kept), kept)


@lowers("Einsum", dtypes=NUMBERS)
def einsum(t: Tracer, *views: View, equation: str) -> View:
    terms, output = einsum_labels(equation, [view.rank for view in views])
    result, *others = _without_broadcast_axes([*map(_diagonal, views, terms)])
    for number, other in enumerate(others, 1):
        result = _contract(t, result, other, output + "".join(later.labels for later in others[number:]))
    return _summed(t, result, output).arranged(output)


def _diagonal(view: View, term: str) -> _Operand:
    """Axes with one label become one."""
    sizes: dict[str, Dim] = {}
    strides: dict[str, Dim] = {}
    for label, size, stride in zip(term, view.shape, view.strides, strict=True):
        if sizes.setdefault(label, size) != size:
            raise InvalidArgument(f"the axes of {list(view.shape)} that '{term}' labels alike differ in size")
        strides[label] = strides.get(label, 0) + stride
    return _Operand(replace(view, shape=tuple(sizes.values()), strides=tuple(strides.values())), "".join(sizes))


def _without_broadcast_axes(operands: Sequence[_Operand]) -> list[_Operand]:
    sizes: dict[str, Dim] = {}
    for operand in operands:
        for label, size in zip(operand.labels, operand.view.shape, strict=True):
            if not same(sizes.setdefault(label, size), size) and size != 1:
                if sizes[label] != 1:
                    raise InvalidArgument(f"the axes labelled '{label}' have the sizes {sizes[label]} and {size}")
                sizes[label] = size
    return [
        operand.only([label for label in operand.labels if same(operand.sizes(label)[0], sizes[label])])
        for operand in operands
    ]


def _summed(t: Tracer, operand: _Operand, kept: str) -> _Operand:
    axes = [axis for axis, label in enumerate(operand.labels) if label not in kept]
    return _Operand(total(t, operand.view, axes), operand.labels).only(kept) if axes else operand


def _contract(t: Tracer, a: _Operand, b: _Operand, kept: str) -> _Operand:
    a, b = _summed(t, a, kept + b.labels), _summed(t, b, kept + a.labels)
    order = "".join(label for label in dict.fromkeys(kept) if label in a.labels + b.labels)
    # Weights are packed if they stand on the right. Otherwise that side gives the result its last axis.
    if a.view.buffer.is_constant or not (b.view.buffer.is_constant or order[-1:] in b.labels):
        a, b = b, a
    batch = "".join(label for label in order if label in a.labels and label in b.labels)
    rows, columns = ("".join(label for label in order if label not in other.labels) for other in (b, a))
    depth = "".join(label for label in a.labels if label not in order)
    if a.view.dtype not in FLOATS or not (depth and rows and columns):
        terms = t.apply("multiply", a.arranged(order + depth), b.arranged(order + depth))
        return _summed(t, _Operand(terms, order + depth), order)
    shared, height, length, width = a.sizes(batch), a.sizes(rows), product(a.sizes(depth)), b.sizes(columns)
    left = t.reshape(a.arranged(batch + rows + depth), [*shared, *([product(height)] if batch else height), length])
    right = t.reshape(b.arranged(batch + depth + columns), [*shared, length, product(width)])
    return _Operand(t.reshape(matmul(t, left, right), [*shared, *height, *width]), batch + rows + columns)
