"""Col2Im, which adds blocks to the places of an image that they cover."""

from collections.abc import Sequence
from functools import partial, reduce

from ort_host.sdk import Array, InvalidArgument, windows
from ort_host_numba_jit.frontend.operators.images import channels_last, split
from ort_host_numba_jit.frontend.operators.padding import Margins, padded
from ort_host_numba_jit.frontend.operators.reductions import total
from ort_host_numba_jit.frontend.operators.transposed_convolution import interleaved, strided_or_dilated
from ort_host_numba_jit.frontend.rules import FLOATS, lowers
from ort_host_numba_jit.frontend.tracer import Tracer
from ort_host_numba_jit.ir.arithmetic import ceil_div, product
from ort_host_numba_jit.ir.sizes import typical
from ort_host_numba_jit.ir.views import View
from ort_host_numba_jit.runtime.variant import Unsupported

_MOST_GROWTH = 64
_MOST_TERMS = 9


@lowers("Col2Im", since=18, dtypes=FLOATS, known=(1, 2), check=strided_or_dilated)
def col2im(t: Tracer, x: View, image_shape: Array, block_shape: Array) -> View:
    """Places a stride apart share a phase. Each gets one tap in every stride's worth of a block, from another block."""
    if image_shape.ndim != 1 or block_shape.ndim != 1 or any(size < 1 for size in image_shape):
        raise Unsupported("the image has no size")
    sizes, block = image_shape.tolist(), [*map(int, block_shape)]
    geometry, rank = windows(sizes, block, t.node.attributes), len(sizes)
    counts, strides = [window.output for window in geometry], [window.stride for window in geometry]
    if x.rank != 3 or x.shape[1] % product(block) != 0 or x.shape[2] != product(counts):
        raise InvalidArgument(f"an input of shape {list(x.shape)} does not hold {counts} blocks of shape {block}")
    leading, turns = [x.shape[0], x.shape[1] // product(block)], [*map(ceil_div, block, strides)]
    places = [ceil_div(window.before + size, window.stride) for window, size in zip(geometry, sizes, strict=True)]
    reaches = [(count - 1) * window.dilation for count, window in zip(turns, geometry, strict=True)]
    room = product(turns + strides) * product(map(sum, zip(places, reaches, strict=True)))
    if room > _MOST_GROWTH * (product(block + counts) + product(sizes)):
        raise Unsupported("its blocks are too few for their size")
    margins: Margins = {2 + axis: (0, turns[axis] * strides[axis] - block[axis]) for axis in range(rank)}
    margins |= {2 + rank + axis: (reaches[axis], places[axis] - counts[axis]) for axis in range(rank)}
    is_deep = typical(leading[1]) >= t.target.lanes and max(strides) > 1  # Rows would be written with gaps.
    blocks = padded(t, split(x, [*leading, *block, *counts]), margins, channels_last(2 + 2 * rank) if is_deep else None)

    # From [leading..., taps..., blocks...] to [leading..., phases..., places..., turns...].
    for axis, window in enumerate(geometry):
        tap, place = 2 + axis, 2 + rank + axis
        step = window.stride * blocks.strides[tap] - window.dilation * blocks.strides[place]
        blocks = blocks.slice(tap, 0, window.stride).slice(place, reaches[axis], places[axis])
        blocks = blocks.insert(blocks.rank, turns[axis], step)
    sums = _sum_of_turns(t, blocks, turns)
    shape = [*leading, *(count * stride for count, stride in zip(places, strides, strict=True))]
    y = t.empty(x.dtype, shape, channels_last(2 + rank) if is_deep else None)
    by_phase = sums.transpose([0, 1, *interleaved(range(2 + rank, 2 + 2 * rank), range(2, 2 + rank))])
    t.assign(split(y, by_phase.shape), by_phase)
    for axis, (window, size) in enumerate(zip(geometry, sizes, strict=True), 2):
        y = y.slice(axis, window.before, size)
    return y


def _sum_of_turns(t: Tracer, blocks: View, turns: Sequence[int]) -> View:
    """A few are added sooner by a formula than by a loop."""
    kept = blocks.rank - len(turns)
    if product(turns) > _MOST_TERMS:
        return total(t, blocks, range(kept, blocks.rank))
    terms = [blocks]
    for count in turns:
        terms = [term.select(kept, turn) for term in terms for turn in range(count)]
    return reduce(partial(t.apply, "add"), terms)
