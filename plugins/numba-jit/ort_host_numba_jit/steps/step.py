"""What every kernel is, and how it is split into compiled code and the arguments of a call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

from ort_host.sdk import InvalidArgument, Node
from ort_host_numba_jit.native import Builder, Target, Value
from ort_host_numba_jit.tensors.formulas import Result
from ort_host_numba_jit.tensors.sizes import Dim, Size, identity
from ort_host_numba_jit.tensors.views import View

DIVISION_BY_ZERO = 2
"""The status of a formula that fails. A step's own statuses are odd."""
NOT_FINITE = 4
"""The status of a step that is only right for finite numbers and has met another. The next provider takes the call."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """One kernel call. A subclass's fields hold views, sizes and plain values, in tuples and dataclasses at any depth.

    What is fixed when lowering is compiled in. `emit` runs on a copy in which each `Size` is a `Value` and each view's
    buffer a `Pointer`.
    """

    nodes: tuple[Node, ...] = field(default=(), repr=False)

    @property
    def writes(self) -> tuple[View, ...]:
        raise NotImplementedError

    @property
    def units(self) -> Dim:
        """Into how many independent pieces the work divides."""
        return 1

    @property
    def cycles(self) -> Dim:
        """About how long all units take. It decides how many threads are worth waking."""
        return 0

    @property
    def local_bytes(self) -> Dim:
        """How much of `k.local` it uses."""
        return 0

    def finish(self, target: Target, threads: int) -> Step:
        """Settles loop order and blocking, once fusion is over."""
        return self

    def emit(self, k: Builder, unit: Value) -> None:
        raise NotImplementedError

    def error(self, status: int) -> Exception:
        return InvalidArgument("integer division by zero")

    @cached_property
    def reads(self) -> list[View]:
        found: list[View] = []
        _transform(self, found.append, lambda size: size)
        for written in self.writes:
            found.remove(written)
        return found


@dataclass(frozen=True, eq=False)
class FusingStep(Step):
    """A step that can take on the element-wise work after it. It fills `result` in rows along the last axis."""

    result: Result

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.result.out,)


@dataclass(frozen=True)
class Argument:
    """Stands for a size or a pointer that a kernel is given when it is called."""

    position: int


@dataclass(frozen=True, eq=False)
class RunTime:
    """Keeps a fixed size out of the compiled code, so that steps which differ only in it share a kernel."""

    size: Dim


@dataclass(frozen=True)
class StepKernel:
    """A step without its buffers and symbolic sizes.

    Its arguments are the number of units, the number of tasks, each size, and then each view's place.
    """

    step: Step
    size_count: int

    @staticmethod
    def of(step: Step) -> tuple[StepKernel, list[Dim], list[View]]:
        """The kernel, and the sizes and views to call it with."""
        sizes: list[Dim] = []
        positions: dict[object, int] = {}
        views: list[View] = []

        def abstract_size(size: Size | RunTime) -> Argument:
            position = positions.setdefault(identity(size), len(sizes))
            if position == len(sizes):
                sizes.append(size.size if isinstance(size, RunTime) else size)
            return Argument(position)

        # If it referred to itself, the cycle would keep the weights in `views` until a garbage collection.
        def abstract_view(view: View) -> View:
            views.append(view)
            shape, strides = _transform((view.shape, view.strides), lambda inner: inner, abstract_size)
            return View(None, view.dtype, shape, strides)

        abstract = _transform(replace(step, nodes=()), abstract_view, abstract_size)
        return StepKernel(abstract, len(sizes)), sizes, views

    def emit(self, k: Builder) -> None:
        units, tasks, *sizes = (k.size() for _ in range(2 + self.size_count))

        def bind_size(argument: Argument) -> Value:
            return sizes[argument.position]

        def bind_view(view: View) -> View:
            return View(
                k.pointer(view.dtype), view.dtype, *_transform((view.shape, view.strides), bind_view, bind_size)
            )

        step = _transform(self.step, bind_view, bind_size)
        with k.loop(units * k.task // tasks, units * (k.task + 1) // tasks) as unit:
            step.emit(k, unit)


def _transform(item: Any, on_view: Callable[[View], Any], on_size: Callable[[Any], Any]) -> Any:
    if isinstance(item, (int, str)):
        return item
    if isinstance(item, View):
        return on_view(item)
    if isinstance(item, (Size, RunTime, Argument)):
        return on_size(item)
    if isinstance(item, tuple):
        return tuple([_transform(part, on_view, on_size) for part in item])
    if is_dataclass(item) and not isinstance(item, type | Node):
        return type(item)(
            **{part.name: _transform(getattr(item, part.name), on_view, on_size) for part in fields(item)}
        )
    return item
