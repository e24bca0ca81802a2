"""RNN, GRU and LSTM. The inputs of all time steps are projected at once; only the recurrence is a loop."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ort_host.sdk import Array, Compute, InvalidArgument, OpKernelInfo, Record, RecurrentForm
from ort_host_cpu.blas import calls_blas
from ort_host_cpu.kernels.activations import logistic
from ort_host_cpu.kernels.matrices import matmul
from ort_host_cpu.pacing import allocate, filled, stoppable
from ort_host_cpu.precision import widen
from ort_host_cpu.products import product
from ort_host_cpu.registry import kernels
from ort_host_cpu.weights import with_prepared_weights

_Activation: TypeAlias = Callable[[Array], Array]
_Step: TypeAlias = Callable[..., Sequence[Array]]

_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "Elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "LeakyRelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "Relu": lambda x: np.maximum(x, 0),
    "ScaledTanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "Sigmoid": logistic,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Tanh": np.tanh,
    "ThresholdedRelu": lambda x, alpha: np.where(x >= alpha, x, 0),
}


class _Direction(Record):
    """The weights and activations of one pass over the sequence."""

    recurrence: Array
    input_bias: Array
    recurrence_bias: Array
    peepholes: Array | None
    activations: Sequence[_Activation]
    form: RecurrentForm
    round_hidden: _Activation

    def clipped(self, activation: _Activation) -> _Activation:
        limit = self.form.clip
        return activation if limit is None else lambda x: activation(np.clip(x, -limit, limit))


def _rnn_cell(weights: _Direction) -> tuple[Array, _Step]:
    """Each cell gives the bias that can be added before the loop, and the step from one state to the next."""
    f, r = weights.clipped(weights.activations[0]), weights.recurrence.T
    return weights.input_bias + weights.recurrence_bias, lambda x, hidden: [f(x + product(hidden, r))]


def _gru_cell(weights: _Direction) -> tuple[Array, _Step]:
    f, g = map(weights.clipped, weights.activations)
    size = weights.recurrence.shape[1]
    gate_weights, new_weights = weights.recurrence[: 2 * size].T, weights.recurrence[2 * size :].T
    gate_bias, new_bias = np.split(weights.recurrence_bias, [2 * size])
    resets_last = weights.form.linear_before_reset

    def step(x: Array, hidden: Array) -> list[Array]:
        gates = f(x[:, : 2 * size] + product(hidden, gate_weights))
        update, reset = gates[:, :size], gates[:, size:]
        memory = (
            reset * (product(hidden, new_weights) + new_bias)
            if resets_last
            else product(reset * hidden, new_weights) + new_bias
        )
        return [(1 - update) * g(x[:, 2 * size :] + memory) + update * hidden]

    return weights.input_bias + np.concatenate([gate_bias, np.zeros_like(new_bias)]), step


def _lstm_cell(weights: _Direction) -> tuple[Array, _Step]:
    """As in ONNX Runtime, `clip` bounds what the gates are made from, and not the cell."""
    f, g, h = *map(weights.clipped, weights.activations[:2]), weights.activations[2]
    r, peepholes, is_coupled = weights.recurrence.T, weights.peepholes, weights.form.input_forget

    def step(x: Array, hidden: Array, cell: Array) -> list[Array]:
        sums = (x + product(weights.round_hidden(hidden), r)).reshape(len(x), 4, len(r)).swapaxes(0, 1)
        gates = f(sums[:3] if peepholes is None else sums[:3] + peepholes * cell)
        cell = (1 - gates[0] if is_coupled else gates[2]) * cell + gates[0] * g(sums[3])
        output = gates[1] if peepholes is None else f(sums[1] + peepholes[1] * cell)
        return [output * h(cell), cell]

    return weights.input_bias + weights.recurrence_bias, step


_CELLS = {"RNN": _rnn_cell, "GRU": _gru_cell, "LSTM": _lstm_cell}


@kernels.factory("RNN", since=1)
@kernels.factory("GRU", since=1)
@kernels.factory("LSTM", since=1)
@calls_blas
def recurrent(info: OpKernelInfo) -> Compute:
    return with_prepared_weights(info, recurrent_layer(RecurrentForm.of(info.node)), 1, 2)


def recurrent_layer(form: RecurrentForm, *, round_hidden: _Activation = np.asarray) -> Compute:
    """The function from the inputs of an RNN, GRU or LSTM to all its outputs.

    A quantized LSTM gives `round_hidden`, which is applied to the hidden state before its product with R.
    """
    make_cell, batch_first = _CELLS[form.cell], form.batch_first
    activations = [[partial(_ACTIVATIONS[own.name], **own.parameters) for own in side] for side in form.activations]

    def compute(x: Array, w: Array, r: Array, *optional: Array | None) -> tuple[Array, ...]:
        b, lengths, initial_h, initial_c, p = (*optional, None, None, None, None, None)[:5]
        shapes = form.shapes(x.shape, r.shape)
        inputs = widen(x.swapaxes(0, 1) if batch_first else x)
        operand = partial(_operand, shapes, inputs)
        (count, width, size), batch = shapes["R"], inputs.shape[1]
        w, r, b = operand("W", w), operand("R", r), operand("B", b).reshape(count, 2, width)
        p = None if p is None else operand("P", p).reshape(count, 3, 1, size)
        initial = [("initial_h", initial_h), ("initial_c", initial_c)][: form.states]
        states = [operand(name, state).copy() for name, state in initial]
        y = allocate((len(inputs), count, batch, size), inputs.dtype)
        running = _running(lengths, len(inputs), batch)
        for side, backward in enumerate(form.backwards):
            peepholes = None if p is None else p[side]
            weights = _Direction(r[side], b[side, 0], b[side, 1], peepholes, activations[side], form, round_hidden)
            bias, step = make_cell(weights)
            own_states = [state[:, side] if batch_first else state[side] for state in states]
            _unroll(step, matmul(inputs, w[side].T) + bias, own_states, y[:, side], running, backward)
        outputs = [y.transpose(2, 0, 1, 3) if batch_first else y, *states]
        return tuple(output.astype(x.dtype, copy=False) for output in outputs)

    return compute


def _unroll(
    step: _Step, inputs: Array, states: Sequence[Array], y: Array, running: Array | None, backward: bool
) -> None:
    """Fills `y`, and replaces the initial `states` by the last. An empty sequence ends in zeros."""
    current = states
    for time in stoppable(range(len(inputs))[:: -1 if backward else 1]):
        new = step(inputs[time], *current)
        y[time] = new[0]
        if running is not None:
            new = [np.where(running[time], now, before) for now, before in zip(new, current, strict=True)]
        current = new
    for state, last in zip(states, current, strict=True):
        state[...] = last if running is None else np.where(running.any(axis=0), last, 0)
    if running is not None:
        np.copyto(y, 0, where=~running)


def _running(lengths: Array | None, steps: int, batch: int) -> Array | None:
    """Whether each sequence has an element at each time step, or None if all have."""
    if lengths is None:
        return None
    if lengths.shape != (batch,) or np.any((lengths < 0) | (lengths > steps)):
        raise InvalidArgument(f"sequence_lens must be {batch} numbers from 0 to {steps}, not {lengths.tolist()}")
    return np.arange(steps)[:, None, None] < lengths[:, None]


def _operand(shapes: Mapping[str, tuple[int, ...]], like: Array, name: str, operand: Array | None) -> Array:
    shape = shapes[name]
    if operand is None:
        return filled(shape, 0, like.dtype)
    if operand.shape != shape:
        raise InvalidArgument(f"{name} must have shape {list(shape)}, not {list(operand.shape)}")
    return widen(operand)
