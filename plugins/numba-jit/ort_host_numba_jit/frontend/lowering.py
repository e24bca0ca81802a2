"""Walks a partition's nodes for one call, and leaves the steps that compute them for every call like it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ort_host.sdk import Array, GraphViewer, Node, Record
from ort_host_numba_jit.frontend import reals, shape_arithmetic
from ort_host_numba_jit.frontend.claims import Survey
from ort_host_numba_jit.frontend.operators.loops import Body
from ort_host_numba_jit.frontend.rules import ALL, counted_input, find_rule
from ort_host_numba_jit.frontend.shape_arithmetic import Known
from ort_host_numba_jit.frontend.tracer import Labels, Ragged, Tracer, check_size
from ort_host_numba_jit.frontend.wanted_rows import picked_rows, row_by_row, row_operands
from ort_host_numba_jit.ir.sizes import Dim, Size, Symbols, hold
from ort_host_numba_jit.ir.steps import Step, WriteSizes
from ort_host_numba_jit.ir.views import View, constant_view
from ort_host_numba_jit.runtime.executable import Output
from ort_host_numba_jit.runtime.sizes import MOST_KNOWN_ELEMENTS, Signature, count_nonzero, describe, signature_of
from ort_host_numba_jit.runtime.store import UserFunction
from ort_host_numba_jit.runtime.variant import Unsupported

_MADE_UP_SIZE = 37  # It is unlikely to equal another size by chance, or to be too short for a window.


class Lowered(Record, eq=False):
    signature: Signature
    steps: Sequence[Step]
    results: Sequence[View]
    """Each is a whole buffer of its own."""
    outputs: Sequence[Output]
    symbols: Symbols
    threads: Dim
    functions: Mapping[str, UserFunction]


def lower(
    graph: GraphViewer,
    inputs: Sequence[Array],
    threads: int,
    survey: Survey,
    t: Tracer,
    symbols: Symbols,
    *,
    is_general: bool,
) -> Lowered:
    """Broadcasting treats 1 unlike other sizes, so the guards of an example with a free size of 1 would admit no other.

    A lowering that `is_general` makes up a larger size for it, and its guards then admit 1 wherever that is no
    different. Otherwise that size is fixed.
    """
    return _Lowering(t, survey, symbols, is_general).lower(graph, inputs, threads)


def has_free_ones(graph: GraphViewer, inputs: Sequence[Array], survey: Survey) -> bool:
    """Whether `is_general` makes a difference."""
    data = [(name, array) for name, array in zip(graph.inputs, inputs, strict=True) if name not in survey.needed]
    if any(count_nonzero(inputs[position]) == 1 for position in survey.deciding.counted):
        return True
    return any(size == 1 != label for name, array in data for label, size in _labelled_sizes(graph, name, array))


def _labelled_sizes(graph: GraphViewer, name: str, array: Array) -> list[tuple[int | str | None, int]]:
    declared = graph.type_of(name).shape or ()
    labels = declared if len(declared) == array.ndim else [None] * array.ndim
    return [(None if label == "?" else label, size) for label, size in zip(labels, array.shape, strict=True)]


class _Lowering:
    def __init__(self, tracer: Tracer, survey: Survey, symbols: Symbols, is_general: bool) -> None:
        self._is_general = is_general
        self.symbols = symbols
        self._tracer = tracer
        self._needed, self._deciding = survey.needed, survey.deciding
        self._views: dict[str, View] = {}
        self._known: dict[str, Known] = {}
        self._strings: dict[str, Sequence[str]] = {}
        self._counts: dict[str, Dim] = {}
        self._lengths: dict[str, View | None] = {}
        """Of the values that are `Ragged`."""

    def lower(self, graph: GraphViewer, inputs: Sequence[Array], threads: int) -> Lowered:
        deciding = self._deciding.numbers(inputs)
        numbers, signature = enumerate(describe(inputs, threads, deciding)), signature_of(inputs, deciding)
        thread_count = self.symbols.argument(*next(numbers), least=1, name="threads")
        self._bind_shapes(graph, inputs, numbers)
        for position in self._deciding.counted:
            self._counts[graph.inputs[position]] = self._size(*next(numbers))
        for position in self._deciding.known:
            self._bind_elements(graph, graph.inputs[position], inputs[position], numbers)
        self._walk(graph)
        lengths = [*dict.fromkeys(filter(None, map(self._lengths.get, graph.outputs)))]
        views = [*(self._view(graph, name) for name in graph.outputs), *lengths]
        results = [self._output(view, argument, len(inputs)) for argument, view in enumerate(views, len(inputs))]
        outputs = [Output(view.dtype.name) for view in results]
        for position, name in enumerate(graph.outputs):
            length = self._lengths.get(name)
            outputs[position] = outputs[position]._replace(
                strings=self._strings.get(name, ()),
                is_ragged=name in self._lengths,
                length=len(graph.outputs) + lengths.index(length) if length else None,
            )
        return Lowered(
            signature, self._tracer.steps, results, outputs, self.symbols, thread_count, self._tracer.functions
        )

    def _bind_shapes(self, graph: GraphViewer, inputs: Sequence[Array], numbers: Iterator[tuple[int, int]]) -> None:
        named: dict[tuple[object, int], Size] = {}
        for position, (name, array) in enumerate(zip(graph.inputs, inputs, strict=True)):
            if array.dtype not in ALL:
                raise Unsupported(f"it has no code for {array.dtype}")
            shape: list[Dim] = []
            for label, _ in _labelled_sizes(graph, name, array):
                number, value = next(numbers)
                size = self._size(number, value, is_fixed=value == label or name in self._needed)
                twin = named.setdefault((label, value), size) if label and isinstance(size, Size) else size
                shape.append(twin if twin == size else size)
            self._views[name] = View.dense(array.dtype, shape, name=f"input{position}", argument=position)

    def _size(self, number: int, value: int, *, is_fixed: bool = False) -> Dim:
        if is_fixed or value < (1 if self._is_general else 2):
            return int(self.symbols.argument(number, value, name=f"n{number}"))
        example = _MADE_UP_SIZE if value == 1 else value
        return self.symbols.argument(number, example, least=1, name=f"n{number}", typical=value)

    def _bind_elements(self, graph: GraphViewer, name: str, array: Array, numbers: Iterator[tuple[int, int]]) -> None:
        if int(self._views[name].size) > MOST_KNOWN_ELEMENTS:
            raise Unsupported("a shape is computed from a large tensor")
        shape = [int(size) for size in self._views[name].shape]
        sizes = [
            self.symbols.argument(number, int(value)) for _, (number, value) in zip(array.flat, numbers, strict=False)
        ]
        if array.dtype.kind in "iu":
            self._known[name] = Known(np.array(sizes, object).reshape(shape), array.dtype)
        elif array.dtype == np.float32:
            self._known[name] = Known(np.array([*map(reals.Real, sizes)], object).reshape(shape), array.dtype)
        else:
            hold(*sizes)
            self._known[name] = Known.of(array, array.dtype)

    def _walk(self, graph: GraphViewer) -> None:
        for node in graph.nodes:
            if node.op_type == "If" and not node.domain:
                self._branch(graph, node)
                continue
            self._tracer.node = node
            try:
                results = self._lower(graph, node)
            except Exception as error:
                error.add_note(str(node))
                raise
            for name, result in zip(node.outputs, results, strict=False):
                if isinstance(result, Known):
                    self._known[name] = result
                elif isinstance(result, Labels):
                    self._views[name], self._strings[name] = result.positions, result.strings
                elif isinstance(result, Ragged):
                    self._views[name], self._lengths[name] = result.room, result.length
                elif name and result:
                    check_size(result.size)
                    self._views[name] = result

    def _branch(self, graph: GraphViewer, node: Node) -> None:
        condition = self._require_known(graph, node.inputs[0]).item()
        body = graph.subgraph(node, "then_branch" if condition else "else_branch")
        self._walk(body)
        for name, inner in zip(node.outputs, body.outputs, strict=True):
            self._views[name] = self._view(body, inner)

    def _lower_body(self, body: GraphViewer, inputs: Sequence[View]) -> list[View]:
        """Afterwards it forgets the views that it has made, since their steps may never be taken."""
        node, outer, remembered = self._tracer.node, self._views, self._tracer.remembered
        self._tracer.remembered = {}
        self._views = outer | dict(zip(body.inputs, inputs, strict=True))
        self._walk(body)
        outputs = [self._view(body, name) for name in body.outputs]
        self._tracer.node, self._views, self._tracer.remembered = node, outer, remembered
        return outputs

    def _lower(self, graph: GraphViewer, node: Node) -> Sequence[Any]:
        if shape_arithmetic.can_evaluate(node):
            known = [self._find_known(graph, name) for name in node.inputs]
            pairs = zip(node.inputs, known, strict=True)
            at_hand = all(value and shape_arithmetic.takes(node, value.dtype) for name, value in pairs if name)
            if at_hand and (shape_arithmetic.is_free(node, known) or self._is_worth_guards(graph, node)):
                evaluated = shape_arithmetic.evaluate(node, known)
                if all(result.values.size <= MOST_KNOWN_ELEMENTS for result in evaluated):
                    return evaluated
        results = self._apply_rule(graph, node)
        if node.op_type in ("Gather", "Slice") and isinstance(results[0], View):
            return [self._computed_alone(graph, node, results[0])]
        return results

    def _computed_alone(self, graph: GraphViewer, picker: Node, part: View) -> View:
        """Lowers again, for its rows only, what leads to a part of a tensor. The first steps then serve nobody."""
        nodes = row_by_row(graph, picker, self._views)
        if not (nodes and (rows := picked_rows(self._views[picker.inputs[0]], part))):
            return part
        narrow: dict[str, View] = {}
        for node in nodes:
            self._tracer.node = node
            given = [
                narrow.get(name) or rows.of(self._view(graph, name)) if name else None for name in row_operands(node)
            ]
            narrow.update(zip(node.outputs, self._apply_rule(graph, node, given), strict=False))
        return self._tracer.reshape(narrow[picker.inputs[0]], part.shape)

    def _apply_rule(self, graph: GraphViewer, node: Node, given: Sequence[View | None] = ()) -> Sequence[Any]:
        """`given` stand in for its first inputs."""
        rule = find_rule(node)
        assert rule is not None
        inputs: list[Any] = [*given]
        for position, name in enumerate(node.inputs[len(given) :], len(given)):
            inputs.append(
                (self._require_known if position in rule.known else self._view)(graph, name) if name else None
            )
        if reason := rule.refuse_types(value.dtype if isinstance(value, View) else None for value in inputs):
            raise Unsupported(reason)
        if "body" in node.subgraphs:
            body = graph.subgraph(node, "body")
            inputs.insert(0, Body(body, partial(self._lower_body, body), partial(self._view, body)))
        keywords = rule.attributes(node)
        if counted := counted_input(node):
            constant = graph.constant(counted)
            keywords["count"] = self._counts[counted] if constant is None else count_nonzero(constant)
        results = rule.function(self._tracer, *inputs, **keywords)
        if node.op_type == "Range" and not node.domain:
            results = self._tracer.cast(results, self._known[node.inputs[0]].dtype)
        if rule.moves_labels and node.inputs[0] in self._strings:
            results = Labels(results, self._strings[node.inputs[0]])
        return results if isinstance(results, list | tuple) else [results]

    def _is_worth_guards(self, graph: GraphViewer, node: Node) -> bool:
        picks = node.op_type in ("Gather", "Slice", "Reshape") and all(map(graph.is_constant, node.inputs[1:]))
        return picks or any(name in self._needed for name in node.outputs)

    def _find_known(self, graph: GraphViewer, name: str) -> Known | None:
        if name not in self._known and graph.is_constant(name):
            view = self._view(graph, name)
            if view.size <= MOST_KNOWN_ELEMENTS:
                self._known[name] = Known.of(self._tracer.weights.array(view), view.dtype)
        return self._known.get(name)

    def _require_known(self, graph: GraphViewer, name: str) -> Array:
        known = self._find_known(graph, name)
        if known is None:
            raise Unsupported("one of its sizes is computed from data")
        if known.dtype != np.float32:
            return known.values
        settle = partial(reals.settled, is_factor=self._tracer.node.op_type in ("Resize", "Upsample"))
        return np.array([*map(settle, known.values.flat)], object).reshape(known.values.shape)

    def _view(self, graph: GraphViewer, name: str) -> View:
        if name in self._views:
            return self._views[name]
        if graph.is_constant(name):
            found = graph.type_of(name)
            assert found.dtype is not None and found.shape is not None
            view = View.dense(found.dtype, [int(size or 0) for size in found.shape], name=repr(name), constant=name)
            if found.dtype.hasobject:
                strings = np.asarray(graph.constant(name))
                self._strings[name] = strings.ravel().tolist()
                view = constant_view(np.arange(strings.size).reshape(strings.shape))
        else:
            view = self._store(self._known[name])
        self._views[name] = view
        return view

    def _store(self, known: Known) -> View:
        if not any(isinstance(size, Size | reals.Real) for size in known.values.flat):
            return constant_view(known.values.astype(known.dtype))
        out = self._tracer.empty(known.dtype, known.values.shape)
        words = map(reals.bits_of, known.values.flat) if known.dtype == np.float32 else known.values.flat
        self._tracer.add(WriteSizes(out, tuple(words)))
        return out

    def _output(self, view: View, argument: int, first: int) -> View:
        if not (
            view.buffer.is_scratch and view.covers_buffer() and view.is_contiguous() and view.dtype == view.buffer.dtype
        ):
            view = self._tracer.copy(view)
        view.buffer.argument, view.buffer.name = argument, f"output{argument - first}"
        return view
