"""Loop and Scan. The body is lowered once, so its sizes must be the same in every turn."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ort_host.sdk import Array, GraphViewer, InvalidArgument, Node, Record, ValueType, normalize_axis
from ort_host_numba_jit.frontend.operators.bags import find_bags, pool_bags
from ort_host_numba_jit.frontend.operators.gathers import gather
from ort_host_numba_jit.frontend.operators.orders import directed
from ort_host_numba_jit.frontend.operators.scatters import scatter
from ort_host_numba_jit.frontend.rules import NODE_RULES, bodies, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.formulas import Formula, Result
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps import Map, Repeat, Step, Turn
from ort_host_numba_jit.ir.views import View, constant_view
from ort_host_numba_jit.runtime.variant import Unsupported

_ENDLESS = np.iinfo(np.int64).max
_TRUE = constant_view(np.array(True))
_RESIZING = ("Concat", "Pad", "Slice", "Split", "Tile", "Resize", "Expand", "Unsqueeze", "Conv", "ConvTranspose")
_FIXING = ("MatMul", "Gemm", "FusedMatMul", "FusedGemm", "LSTM", "GRU", "RNN")


class Body(Record, eq=False):
    """A rule gets it before the node's inputs. `lower` appends its steps, and gives its outputs for some inputs."""

    graph: GraphViewer
    lower: Callable[[Sequence[View]], list[View]]
    read: Callable[[str], View]
    """Gives a constant, or a value from outside."""


def _check(node: Node, graph: GraphViewer) -> str | None:
    body, is_loop = graph.subgraph(node, "body"), node.op_type == "Loop"
    count = max(len(node.inputs) - 2, 0) if is_loop else len(node.inputs) - node.attributes["num_scan_inputs"]
    if not all(map(_can_repeat, _nodes_within(body))):
        return "its body holds a loop or a custom operator"
    if is_loop and len(node.outputs) > count and not _takes_all_trips(node, graph, body):
        return "the length of its outputs depends on the data that it computes"
    before, after = (body.inputs[2:], body.outputs[1:]) if is_loop else (body.inputs, body.outputs)
    resized = _resized(body, before[:count])
    for first, old, new in zip(node.inputs[2 * is_loop :], before[:count], after, strict=False):
        shape = body.type_of(old).shape
        is_declared = shape is not None and shape == body.type_of(new).shape and not {None, "?"} & set(shape)
        if (new in resized and not is_declared) or _may_broadcast(graph.type_of(first), body.type_of(new)):
            return "the shape of its state may change from turn to turn"
    return None


def _may_broadcast(first: ValueType, later: ValueType) -> bool:
    """As a sum does that starts from one 0."""
    if first.shape is None or later.shape is None:
        return False
    pairs = zip(first.shape, later.shape, strict=False)
    return len(first.shape) != len(later.shape) or any(old == 1 and new not in (1, None, "?") for old, new in pairs)


def _nodes_within(graph: GraphViewer) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in bodies(graph, node):
            yield from _nodes_within(body)


def _can_repeat(node: Node) -> bool:
    return "body" not in node.subgraphs and node not in NODE_RULES


def _takes_all_trips(node: Node, graph: GraphViewer, body: GraphViewer) -> bool:
    def is_true(name: str) -> bool:
        return (constant := graph.constant(name)) is not None and bool(constant.all())

    (trips, condition), last = (*node.inputs, "", "")[:2], body.outputs[0]
    while (producer := body.producer(last)) and producer.op_type == "Identity":
        last = producer.inputs[0]
    return bool(trips) and (not condition or is_true(condition)) and (last == body.inputs[1] or is_true(last))


def _resized(body: GraphViewer, state: Collection[str]) -> set[str]:
    """The values that look as if they had the shape of some state, with a change. The lowering makes sure."""
    following, resized = set(state), set[str]()
    for node in body.nodes:
        if node.op_type not in _FIXING and not following.isdisjoint(node.reads):
            following.update(node.outputs)
            if node.op_type in _RESIZING or node.subgraphs or not resized.isdisjoint(node.reads):
                resized.update(node.outputs)
    return resized


@lowers("Loop", known=[0], check=_check)
def loop(t: Tracer, body: Body, limit: Array | None = None, condition: View | None = None, *state: View) -> list[View]:
    counter_shape, condition_shape = ((1,) if body.graph.type_of(name).shape else () for name in body.graph.inputs[:2])

    def turn(counter: View, state: Sequence[View]) -> list[View]:
        goes_on, *others = body.lower([counter.broadcast(counter_shape), *state])
        return [t.reshape(goes_on, condition_shape), *others]

    trips, first = _ENDLESS if limit is None else limit.item(), t.reshape(condition or _TRUE, condition_shape)
    if trips < 1:
        return [*state, *_without_rows(t, body.graph, 1 + len(state))]
    if bags := find_bags(body.graph):
        return [pool_bags(t, bags, body.read, trips)]
    return _repeat(t, trips, [first, *state], turn, has_condition=True)[1:]


@lowers("Scan", since=9, check=_check)
def scan(
    t: Tracer,
    body: Body,
    *inputs: View,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[View]:
    count = len(inputs) - num_scan_inputs
    scanned = []
    for x, axis, is_backward in _with_settings(inputs[count:], scan_input_axes, scan_input_directions):
        scanned.append(directed(x.transpose([axis, *(a for a in range(x.rank) if a != axis)]), 0, is_backward))
    trips = scanned[0].shape[0]
    if any(x.shape[0] != trips for x in scanned):
        raise InvalidArgument(f"the scanned inputs differ in length: {[x.shape[0] for x in scanned]}")

    def turn(counter: View, state: Sequence[View]) -> list[View]:
        return body.lower([*state, *(gather(t, x, counter, axis=0) for x in scanned)])

    if trips == 0:
        results = [*inputs[:count], *_without_rows(t, body.graph, count)]
    else:
        results = _repeat(t, trips, inputs[:count], turn, has_condition=False)
    return results[:count] + [
        directed(y, 0, is_backward).transpose([*range(1, axis + 1), 0, *range(axis + 1, y.rank)])
        for y, axis, is_backward in _with_settings(results[count:], scan_output_axes, scan_output_directions)
    ]


def _with_settings(
    views: Sequence[View], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[View, int, int]]:
    if any(given and len(given) != len(views) for given in (axes, directions)):
        raise InvalidArgument(f"the axes {list(axes)} and directions {list(directions)} must be {len(views)} each")
    settings = zip(views, axes or [0] * len(views), directions or [0] * len(views), strict=True)
    return [(view, normalize_axis(axis, view.rank), direction) for view, axis, direction in settings]


def _without_rows(t: Tracer, body: GraphViewer, start: int) -> list[View]:
    """Only the declared types can tell what the rows would have been like."""
    return [
        t.empty(row.dtype or np.float32, [0, *(size if isinstance(size, int) else 0 for size in row.shape or ())])
        for row in map(body.type_of, body.outputs[start:])
    ]


def _repeat(
    t: Tracer,
    trips: Dim,
    initial: Sequence[View],
    turn: Callable[[View, Sequence[View]], list[View]],
    *,
    has_condition: bool,
) -> list[View]:
    """The last state, and then the stacked rows that `turn` gives after each next state. A condition is the first."""
    counter, state = t.full(-1, np.int64, ()), [t.copy(view) for view in initial]
    with _aside(t) as body:
        results = turn(counter, state)
        changed = [(old, new) for old, new in zip(state, results, strict=False) if old.key != new.key]
        if any(old.shape != new.shape or old.dtype != new.dtype for old, new in changed):
            raise Unsupported("the type of its state changes from turn to turn")
        overwritten = {old.buffer for old, _ in changed}
        changed = [(old, t.copy(new) if new.buffer in overwritten else new) for old, new in changed]
    with _aside(t) as carry:
        stacks = [_stacked(t, row, counter, trips) for row in results[len(state) :]]
        for old, new in changed:
            t.add(Map(Result(old, Formula((new,)))))
    condition = state[0].transpose([]) if has_condition else _TRUE
    t.add(Repeat(Turn(counter, trips, condition), tuple(body), tuple(carry)))
    return [*state, *stacks]


def _stacked(t: Tracer, row: View, counter: View, trips: Dim) -> View:
    out = t.empty(row.dtype, [trips, *row.shape])
    return scatter(t, out, out.select(0, 0), [(counter.broadcast(row.shape), 0)], row)


@contextmanager
def _aside(t: Tracer) -> Iterator[list[Step]]:
    """Collects the steps that are appended meanwhile, in place of the tracer."""
    outer, t.steps = t.steps, []
    yield t.steps
    t.steps = outer
