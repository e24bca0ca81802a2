"""The register tile of every float product, and the packing of panels that are computed."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import TypeAlias

from ort_host_numba_jit.ir.arithmetic import is_fixed
from ort_host_numba_jit.ir.tiles import Tile
from ort_host_numba_jit.kernels.indices import maximum, minimum, quotient
from ort_host_numba_jit.kernels.loops import Strip, is_multiple
from ort_host_numba_jit.kernels.operands import Tensor
from ort_host_numba_jit.llvm import Builder, Index, Pointer, Value

Depth: TypeAlias = Sequence[tuple[Index, Index]]
"""The size of each summed axis, and the stride of a row along it."""

UNROLL = 4
_LATENCY = 4


def multiply_tile(
    k: Builder,
    tile: Tile,
    rows: Sequence[Pointer],
    depth: Depth,
    panel: Pointer,
    each_turn: Callable[[], None],
    copy: Pointer | None = None,
    unroll: int = UNROLL,
) -> list[list[Value]]:
    """The vectors of each of `rows` times a panel. On the way it may `copy` the panel, as it is widened."""
    # A low tile has too few sums to keep the processor busy, so it keeps several sets of them.
    units = 4 if k.target.is_arm else 2
    ways = min(max(units * _LATENCY // (len(rows) * tile.vectors), 1), unroll)
    zero = k.constant(0, tile.dtype, tile.lanes)
    sums = [[[k.variable(zero) for _ in range(tile.vectors)] for _ in rows] for _ in range(ways)]
    cursor = k.variable(panel)
    copying = k.variable(copy) if copy else None
    *outer, (length, stride) = depth

    def accumulate(offset: Index, steps: int, starts: Sequence[Index] = (0,)) -> None:
        for turn, (start, step) in enumerate(itertools.product(starts, range(steps))):
            if step == 0:
                factors = [elements(k, row + offset + start * stride, stride, steps) for row in rows]
            first = cursor.value + (start + step) * tile.width
            weights = [(first + vector * tile.lanes).load(tile.lanes) for vector in range(tile.vectors)]
            if copying:
                for vector, weight in enumerate(weights):
                    (copying.value + ((start + step) * tile.width + vector * tile.lanes)).store(weight)
            for row, totals in zip(factors, sums[turn % ways], strict=True):
                factor = next(row).splat(tile.lanes)
                for total, weight in zip(totals, weights, strict=True):
                    total.value = k.fma(factor, weight, total.value)
            k.settle([total.value for totals in sums[turn % ways] for total in totals])
        for pointer in filter(None, [cursor, copying]):
            pointer.value += steps * tile.width

    with ExitStack() as loops:
        base = sum(loops.enter_context(k.loop(size)) * step for size, step in outer)
        rest = 0 if unroll == 1 or is_multiple(length, unroll) else length & (unroll - 1)
        # One row waits for memory, which delivers faster when it is read in two places at once.
        streams = 2 if len(rows) == 1 and not copy and unroll > 1 else 1
        part = (length - rest) // streams
        with k.loop(0, part, unroll // streams) as position:
            each_turn()
            accumulate(base + position * stride, unroll // streams, [0, part][:streams])
        cursor.value += (streams - 1) * part * tile.width
        if is_fixed(rest):
            accumulate(base + (length - rest) * stride, rest)
        else:
            with k.loop(length - rest, length) as position:
                accumulate(base + position * stride, 1)
    return [
        [sum((way[row][v].value for way in sums[1:]), sums[0][row][v].value) for v in range(tile.vectors)]
        for row in range(len(rows))
    ]


def store_tile(outs: Sequence[Pointer], sums: Sequence[Sequence[Value]]) -> None:
    for out, vectors in zip(outs, sums, strict=True):
        for number, vector in enumerate(vectors):
            (out + number * vector.lanes).store(vector)


def elements(k: Builder, row: Pointer, stride: Index, count: int) -> Iterator[Value]:
    """Each is loaded when it is asked for. Arm loads them at once, as it can multiply by any lane of a register."""
    if k.target.is_arm and is_fixed(stride, 1) and count in (2, 4):
        return map(row.load(count).lane, range(count))
    return (row[step * stride] for step in range(count))


def pack_panels(
    k: Builder, tile: Tile, matrix: Tensor, shape: Sequence[Index], panels: Sequence[Index], out: Pointer
) -> None:
    """Packs a matrix that was computed, from the first of two panels up to the other."""
    (depth, columns), (first, last), lanes = shape, panels, tile.lanes
    whole: Index = 0

    def copy(strip: Strip, target: Pointer) -> None:
        with k.loop(depth) as row:
            (target + row * tile.width).store(strip.load(matrix.at([row]), matrix.strides[1]))

    if is_fixed(matrix.strides[1], 1):  # Whole panels are copied along the rows, as they lie in memory.
        whole = maximum(minimum(last, quotient(columns, tile.width)) - first, 0)
        with k.loop(depth) as row, k.loop(whole) as panel:
            source = matrix.at([row, (first + panel) * tile.width])
            (out + (panel * depth + row) * tile.width).store(source.load(tile.width))
    with k.loop((first + whole) * tile.vectors, last * tile.vectors) as vector:
        column = vector * lanes
        target = out + (vector // tile.vectors - first) * depth * tile.width + vector % tile.vectors * lanes
        if is_fixed(matrix.strides[0], 1) and is_multiple(depth, lanes):
            # Columns past the last repeat it.
            starts = [matrix.at([0, minimum(column + lane, columns - 1)]) for lane in range(lanes)]
            with k.loop(0, depth, lanes) as row:
                for number, moved in enumerate(k.transpose([(start + row).load(lanes) for start in starts])):
                    (target + (row + number) * tile.width).store(moved)
            return
        with k.when(column + lanes <= columns):
            copy(Strip(k, column, lanes), target)
        with k.otherwise():
            copy(Strip(k, column, lanes, k.first_lanes(columns - column, lanes)), target)
