"""RNN, GRU and LSTM. The inputs of all time steps are projected in one product; only the recurrence is a loop."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ort_host.sdk import Array, Fail, InvalidArgument, Node, RecurrentForm
from ort_host_numba_jit.frontend.integer_panels import IntegerPanels, exact_tile
from ort_host_numba_jit.frontend.operators.activations import formula_of
from ort_host_numba_jit.frontend.operators.declines import checking
from ort_host_numba_jit.frontend.operators.products import matmul
from ort_host_numba_jit.frontend.operators.quantization import dynamic_quantize_linear
from ort_host_numba_jit.frontend.operators.quantized_products import matmul_integer_to_float
from ort_host_numba_jit.frontend.panels import Panels
from ort_host_numba_jit.frontend.rules import FLOAT32, MICROSOFT, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps import Cell, GruCell, IntegerRecurrence, LstmCell, Recurrence
from ort_host_numba_jit.ir.tiles import Tile
from ort_host_numba_jit.ir.views import View, constant_view

_CELLS = {"RNN": Cell, "GRU": GruCell, "LSTM": LstmCell}


def _check(node: Node, form: RecurrentForm) -> str | None:
    return None if form.activations[0] == form.activations[-1] else "its two directions have different activations"


@lowers(*_CELLS, since=7, dtypes=FLOAT32, constant=[2], check=checking(RecurrentForm.of, _check))
def recurrent(t: Tracer, x: View, w: View, r: View, *optional: View | None) -> list[View]:
    form = RecurrentForm.of(t.node)
    shapes = form.shapes(x.shape, r.shape)
    directions, _, size = shapes["R"]
    w = _shaped(t, shapes, "W", w, [directions * form.gates * size, x.shape[2]])
    r = _shaped(t, shapes, "R", r, [directions, form.gates, size, size])
    tile = Tile.for_columns(size, t.target)
    step = partial(Recurrence, weights=t.weights.packed(r.transpose([0, 1, 3, 2]), Panels(tile)))
    return _recur(t, shapes, matmul(t, x, w.transpose([1, 0])), optional, tile, step)


@lowers(
    "DynamicQuantizeLSTM",
    domain=MICROSOFT,
    dtypes=FLOAT32,
    constant=[1, 2, 8, 9, 10, 11],
    check=checking(RecurrentForm.of, _check),
)
def quantized_lstm(t: Tracer, x: View, w: View, r: View, *others: Any) -> list[View]:
    """The weights are transposed. A scale or zero point serves a direction, or one column of it."""
    *optional, w_scale, w_zero, r_scale, r_zero = others
    if not w.rank == r.rank == 3 or not {each.shape for each in others[-4:]} <= {r.shape[:1], r.shape[::2]}:
        raise InvalidArgument(f"the scales and zero points do not fit weights of shape {list(r.shape)}")
    form, w, r = RecurrentForm.of(t.node), w.transpose([0, 2, 1]), r.transpose([0, 2, 1])
    shapes = form.shapes(x.shape, r.shape)
    directions, columns, size = map(int, shapes["R"])
    w, r = _shaped(t, shapes, "W", w, w.shape), _shaped(t, shapes, "R", r, [directions, form.gates, size, size])
    codes, scale, zero = dynamic_quantize_linear(t, x)
    inputs = t.empty(np.float32, [*x.shape[:2], directions, columns])
    for direction in range(directions):
        weights, scales, zeros = (each.select(0, direction) for each in (w.transpose([0, 2, 1]), w_scale, w_zero))
        t.assign(inputs.select(2, direction), matmul_integer_to_float(t, codes, weights, scale, scales, zero, zeros))

    def by_column(parameter: View) -> Array:
        spread = np.broadcast_to(t.weights.array(parameter).reshape(directions, -1), (directions, columns))
        return spread.reshape(directions, form.gates, size)

    tile = exact_tile(t.target, r.dtype, size)
    step = partial(
        IntegerRecurrence,
        scales=constant_view(by_column(r_scale).astype(np.float32)),
        zero_points=constant_view(by_column(r_zero).astype(np.int32) - tile.shift),
        column_sums=t.weights.derived(r, _shifted_sums, tile.shift),
        weights=t.weights.packed(r.transpose([0, 1, 3, 2]), IntegerPanels(tile, 2)),
    )
    return _recur(t, shapes, inputs, optional, tile, step)


def _shifted_sums(weights: Array, shift: int) -> Array:
    return np.ascontiguousarray(weights.sum(-1, np.int32) - shift * weights.shape[-1])


def _recur(
    t: Tracer,
    shapes: Mapping[str, Sequence[Dim]],
    inputs: View,
    optional: Sequence[View | None],
    tile: Tile,
    make_step: Callable[..., Recurrence],
) -> list[View]:
    """`inputs` are projected already."""
    biases, lengths, *initial, peepholes = (*optional, None, None, None, None, None)[:5]
    form, shaped = RecurrentForm.of(t.node), partial(_shaped, t, shapes)
    activations = tuple(formula_of(t, activation) for activation in form.activations[0])
    variant, layout = form.linear_before_reset or form.input_forget, form.batch_first
    cell = _CELLS[form.cell](activations, form.clip, variant, form.gates, form.states)
    (directions, _, size), (batch,) = shapes["R"], shapes["sequence_lens"]
    biases = biases or constant_view(np.zeros(shapes["B"], np.float32))
    biases = shaped("B", biases, [directions, 2, cell.gates, size])
    peepholes = peepholes and shaped("P", peepholes, [directions, 3, size])
    lengths = lengths and shaped("sequence_lens", lengths, [batch])

    inputs = t.reshape(inputs, [*inputs.shape[:2], directions, cell.gates, size])
    states = t.empty(np.float32, [2, cell.states, directions, batch, size])
    as_given = [1, 0, 2] if layout else [0, 1, 2]
    finals = [states.select(0, 0).select(0, number).transpose(as_given) for number in range(cell.carried)]
    for number, (name, final, given) in enumerate(zip(("initial_h", "initial_c"), finals, initial, strict=False)):
        start = shaped(name, given, final.shape).transpose(as_given) if given else 0
        t.assign(states.select(1, number), start)
    # The directions lie side by side, which is how the next layer wants them.
    y = t.empty(np.float32, [*inputs.shape[:2], directions, size])
    by_sequence = [2, 0, 1] if layout else [2, 1, 0]
    recurrence = make_step(
        out=y.transpose([*by_sequence, 3]),
        states=states,
        inputs=inputs.transpose([*by_sequence, 3, 4]),
        biases=biases,
        peepholes=peepholes,
        lengths=lengths,
        counters=t.full(0, np.int64, Recurrence.counters_shape(directions, batch, tile)),
        cell=cell,
        first_backward=form.backwards.count(False),
        tile=tile,
    )
    t.add(recurrence)
    if lengths:
        has_run = t.apply("greater", lengths, 0).insert(1)
        finals = [t.apply("where", has_run.insert(1) if layout else has_run, final, 0) for final in finals]
    return [y if layout else y.transpose([0, 2, 1, 3]), *finals]


def _shaped(t: Tracer, shapes: Mapping[str, Sequence[Dim]], name: str, operand: View, wanted: Sequence[Dim]) -> View:
    if operand.shape != tuple(shapes[name]):
        raise Fail(f"{name} must have the shape {list(shapes[name])}, not {list(operand.shape)}")
    return t.reshape(operand, wanted)
