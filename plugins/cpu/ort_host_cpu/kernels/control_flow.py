"""Operators that run a subgraph."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ort_host.sdk import Array, Compute, InvalidArgument, OpKernelInfo, ValueType, current_run, normalize_axis
from ort_host_cpu.operands import integers, scalar, zero_of
from ort_host_cpu.pacing import stoppable
from ort_host_cpu.registry import kernels


@kernels.factory("If", since=1)
def branch(info: OpKernelInfo) -> Compute:
    then_branch, else_branch = info.subgraphs["then_branch"], info.subgraphs["else_branch"]

    def compute(condition: Array, *outer: Any) -> tuple[Any, ...]:
        return then_branch(*outer) if scalar(condition, "the condition") else else_branch(*outer)

    return compute


@kernels.factory("Loop", since=1)
def loop(info: OpKernelInfo) -> Compute:
    """The body's condition counts even if the node has none, because that is how onnxscript writes `break`."""
    body, input_count = info.subgraphs["body"], len(info.node.inputs)
    state_count = max(input_count - 2, 0)
    row_types = _body_types(info, "outputs")[1 + state_count :]
    counter_rank, condition_rank = (1 if found.shape else 0 for found in _body_types(info, "inputs")[:2])

    def compute(*arguments: Any) -> tuple[Any, ...]:
        trips, condition = (*arguments[:input_count], None, None)[:2]
        state, outer = arguments[2:input_count], arguments[input_count:]
        limit = np.inf if trips is None else scalar(trips, "the trip count")
        condition = np.array(condition is None or scalar(condition, "the condition"), ndmin=condition_rank)
        run, rows = current_run(), list[Sequence[Array]]()
        while len(rows) < limit and scalar(condition, "the condition"):
            run.raise_if_terminated()
            results = body(np.array(len(rows), np.int64, ndmin=counter_rank), condition, *state, *outer)
            condition, state = results[0], results[1 : 1 + state_count]
            rows.append(results[1 + state_count :])
        return *state, *_stack(rows, row_types)

    return compute


@kernels.factory("Scan", since=9)
def scan(
    info: OpKernelInfo,
    *,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Compute:
    input_count = len(info.node.inputs)
    state_count = input_count - num_scan_inputs
    row_types = _body_types(info, "outputs")[state_count:]
    input_axes = _one_each(scan_input_axes, num_scan_inputs, "scan_input_axes")
    input_directions = _one_each(scan_input_directions, num_scan_inputs, "scan_input_directions")
    output_axes = _one_each(scan_output_axes, len(row_types), "scan_output_axes")
    output_directions = _one_each(scan_output_directions, len(row_types), "scan_output_directions")

    def compute(*arguments: Any) -> tuple[Any, ...]:
        scanned = [
            _directed(np.moveaxis(x, normalize_axis(axis, x.ndim), 0), backward)
            for x, axis, backward in zip(arguments[state_count:input_count], input_axes, input_directions, strict=True)
        ]
        state, rows = _scan(info, arguments[:state_count], scanned, arguments[input_count:])
        stacked = [
            np.moveaxis(_directed(y, backward), 0, normalize_axis(axis, y.ndim))
            for y, axis, backward in zip(_stack(rows, row_types), output_axes, output_directions, strict=True)
        ]
        return *state, *stacked

    return compute


@kernels.factory("Scan", since=8, until=8)
def scan_batches(info: OpKernelInfo, *, num_scan_inputs: int, directions: Sequence[int] = ()) -> Compute:
    state_count = len(info.node.inputs) - 1 - num_scan_inputs
    types = _body_types(info, "outputs")
    directions = _one_each(directions, num_scan_inputs, "directions")

    def compute(lengths: Array | None, *arguments: Any) -> tuple[Any, ...]:
        states, inputs = arguments[:state_count], arguments[state_count : state_count + num_scan_inputs]
        batch, longest = inputs[0].shape[:2]
        steps = [longest] * batch if lengths is None else integers(lengths)
        if len(steps) != batch or not all(0 <= length <= longest for length in steps):
            raise InvalidArgument(f"sequence_lens must be {batch} numbers from 0 to {longest}, not {steps}")
        results = []
        for item, length in enumerate(steps):
            scanned = [_directed(x[item, :length], back) for x, back in zip(inputs, directions, strict=True)]
            initial = [state[item, ...] for state in states]
            final, rows = _scan(info, initial, scanned, arguments[state_count + num_scan_inputs :])
            results.append([*final, *(_lengthened(y, longest) for y in _stack(rows, types[state_count:]))])
        return tuple(_stack(results, [*map(_without_batch, info.output_types)]))

    return compute


@kernels.factory("SequenceMap", since=17)
def sequence_map(info: OpKernelInfo) -> Compute:
    body, input_count = info.subgraphs["body"], len(info.node.inputs)

    def compute(*arguments: Any) -> tuple[list[Array], ...]:
        inputs, outer = arguments[:input_count], arguments[input_count:]
        columns = [value if isinstance(value, list) else [value] * len(inputs[0]) for value in inputs]
        _check_same_length(columns)
        rows = [body(*items, *outer) for items in stoppable(zip(*columns, strict=True))]
        return tuple([row[position] for row in rows] for position in range(len(info.node.outputs)))

    return compute


def _scan(
    info: OpKernelInfo, state: Sequence[Any], scanned: Sequence[Array], outer: Sequence[Any]
) -> tuple[Sequence[Any], list[Sequence[Array]]]:
    """The final state, and what each step along axis 0 of the scanned arrays put out."""
    _check_same_length(scanned)
    body, run, rows = info.subgraphs["body"], current_run(), list[Sequence[Array]]()
    for step in range(len(scanned[0])):
        run.raise_if_terminated()
        results = body(*state, *(x[step, ...] for x in scanned), *outer)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return state, rows


def _stack(rows: Sequence[Sequence[Array]], types: Sequence[ValueType]) -> list[Array]:
    """One array for each column. With no rows, only the types can tell what they would have been like."""
    if rows:
        return [np.stack(column) for column in zip(*rows, strict=True)]
    return [
        np.empty([0, *(size if isinstance(size, int) else 0 for size in row.shape or ())], row.dtype or np.float32)
        for row in types
    ]


def _without_batch(batched: ValueType) -> ValueType:
    return ValueType(batched.dtype, batched.shape and batched.shape[1:])


def _body_types(info: OpKernelInfo, side: Literal["inputs", "outputs"]) -> list[ValueType]:
    body = info.node.subgraphs["body"]
    return [body.model.types.get(name, ValueType()) for name in getattr(body, side)]


def _one_each(values: Sequence[int], count: int, name: str) -> Sequence[int]:
    if values and len(values) != count:
        raise InvalidArgument(f"{name} must be {count} numbers, not {list(values)}")
    return values or [0] * count


def _check_same_length(inputs: Sequence[Any]) -> None:
    lengths = [len(value) for value in inputs]
    if len(set(lengths)) > 1:
        raise InvalidArgument(f"the inputs that are stepped through together differ in length: {lengths}")


def _directed(x: Array, backward: int) -> Array:
    return x[::-1] if backward else x


def _lengthened(x: Array, length: int) -> Array:
    return np.concatenate([x, np.full((length - len(x), *x.shape[1:]), zero_of(x), x.dtype)])
