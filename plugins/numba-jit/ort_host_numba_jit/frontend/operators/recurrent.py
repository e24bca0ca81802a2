"""RNN, GRU and LSTM. The inputs of all time steps are projected in one product; only the recurrence is a loop."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from ort_host.sdk import Fail, Node, RecurrentForm
from ort_host_numba_jit.frontend.operators.activations import formula_of
from ort_host_numba_jit.frontend.operators.declines import checking
from ort_host_numba_jit.frontend.operators.products import matmul
from ort_host_numba_jit.frontend.panels import Panels
from ort_host_numba_jit.frontend.rules import FLOAT32, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps import Cell, GruCell, LstmCell, Recurrence
from ort_host_numba_jit.ir.tiles import Tile
from ort_host_numba_jit.ir.views import View, constant_view

_CELLS = {"RNN": Cell, "GRU": GruCell, "LSTM": LstmCell}


def _check(node: Node, form: RecurrentForm) -> str | None:
    return None if form.activations[0] == form.activations[-1] else "its two directions have different activations"


@lowers(*_CELLS, since=7, dtypes=FLOAT32, constant=[2], check=checking(RecurrentForm.of, _check))
def recurrent(t: Tracer, x: View, w: View, r: View, *optional: View | None) -> list[View]:
    biases, lengths, *initial, peepholes = (*optional, None, None, None, None, None)[:5]
    form = RecurrentForm.of(t.node)
    activations = tuple(formula_of(t, activation) for activation in form.activations[0])
    variant = form.linear_before_reset or form.input_forget
    cell = _CELLS[form.cell](activations, form.clip, variant, form.gates, form.states)
    shapes, layout = form.shapes(x.shape, r.shape), form.batch_first
    shaped = partial(_shaped, t, shapes)
    (directions, _, size), (batch,) = shapes["R"], shapes["sequence_lens"]
    w = shaped("W", w, [directions * cell.gates * size, x.shape[2]])
    r = shaped("R", r, [directions, cell.gates, size, size])
    biases = biases or constant_view(np.zeros(shapes["B"], np.float32))
    biases = shaped("B", biases, [directions, 2, cell.gates, size])
    peepholes = peepholes and shaped("P", peepholes, [directions, 3, size])
    lengths = lengths and shaped("sequence_lens", lengths, [batch])

    inputs = t.reshape(matmul(t, x, w.transpose([1, 0])), [*x.shape[:2], directions, cell.gates, size])
    states = t.empty(np.float32, [2, cell.states, directions, batch, size])
    as_given = [1, 0, 2] if layout else [0, 1, 2]
    finals = [states.select(0, 0).select(0, number).transpose(as_given) for number in range(cell.carried)]
    for number, (name, final, given) in enumerate(zip(("initial_h", "initial_c"), finals, initial, strict=False)):
        start = shaped(name, given, final.shape).transpose(as_given) if given else 0
        t.assign(states.select(1, number), start)
    # The directions lie side by side, which is how the next layer wants them.
    y = t.empty(np.float32, [*x.shape[:2], directions, size])
    by_sequence, tile = [2, 0, 1] if layout else [2, 1, 0], Tile.for_columns(size, t.target)
    recurrence = Recurrence(
        out=y.transpose([*by_sequence, 3]),
        states=states,
        inputs=inputs.transpose([*by_sequence, 3, 4]),
        weights=t.weights.packed(r.transpose([0, 1, 3, 2]), Panels(tile)),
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
