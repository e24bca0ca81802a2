"""Settles each step's loop order and blocking, once fusion is over. The number of threads is a symbolic size."""

from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatch

from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed, product, round_up
from ort_host_numba_jit.ir.formulas import Result
from ort_host_numba_jit.ir.sizes import Dim, at_least, hint, maximum, minimum, typical
from ort_host_numba_jit.ir.steps import (
    Attention,
    BlockProduct,
    ByPatches,
    Dots,
    Gather,
    IntegerBlockProduct,
    Map,
    Product,
    Recurrence,
    Reduce,
    ShallowProduct,
    Step,
    ThinBlockProduct,
    TransposingMap,
    TreeWalk,
)
from ort_host_numba_jit.ir.target import Target
from ort_host_numba_jit.ir.tiles import IntegerTile, RunTile
from ort_host_numba_jit.ir.types import HALVES
from ort_host_numba_jit.ir.views import View, merge_axes

_BLOCK_BYTES = 128 << 10  # A block of panels, and the next one that is being fetched, stay in the second-level cache.
_FEWEST_SLABS = 3
_TILES_PER_CHUNK = 32
_SHALLOW_DEPTH, _SHALLOW_SUMS = 64, 16
_LEAST_WINOGRAD_COLUMNS = 64
_CYCLES_PER_PART = 5000  # Threads that share a time step wait for each other after it.
_KEY_BYTES = 64 << 10
_FEWEST_TREE_ROWS = 8


def shares(threads: Dim, per_thread: int) -> Dim:
    """How many pieces of work let the threads balance their load. One thread has nothing to balance."""
    return minimum(per_thread * threads, 1 + 2 * per_thread * (threads - 1))


def tile(step: Step, target: Target, threads: Dim) -> list[Step]:
    tiled = _tile(step, target, threads)
    return _split_off_one_row(tiled) if isinstance(tiled, BlockProduct) else [tiled]


def _split_off_one_row(step: BlockProduct) -> list[Step]:
    """Where there may be a single row, two steps of which only one has any units."""
    rows = product(step.rows)
    if at_least(rows, 2):
        return [step]
    is_one, axes = maximum(2 - rows, 0), [step.result.out.rank - 1]
    left, *views = (view.transpose(axes) for view in (step.left, *step.result.views))
    thin = ThinBlockProduct(step.result.with_views(views), left, step.weights, step.tile, is_one, nodes=step.nodes)
    return [thin, replace(step, chunks=step.chunks * (1 - is_one))]


@singledispatch
def _tile(step: Step, target: Target, threads: Dim) -> Step:
    return step


def _with_rank(view: View, rank: int) -> View:
    return view if view.rank >= rank else view.insert(view.rank)


@_tile.register
def _map(step: Map, target: Target, threads: Dim) -> Step:
    views = merge_axes([view.transpose(step.result.out.order) for view in step.result.views])
    result = step.result.with_views([_with_rank(view, 1) for view in views])
    if transposed := _in_square_blocks(result, target):
        return TransposingMap(transposed, nodes=step.nodes)
    return replace(step, result=_with_long_rows(result, target))


def _in_square_blocks(result: Result, target: Target) -> Result | None:
    """With the two axes at its end across which some operand is laid out, if there are such."""
    out = result.out
    if not is_fixed(out.strides[-1], 1) or typical(out.shape[-1]) < target.lanes:
        return None
    for axis in range(out.rank - 1):
        moved = result.with_views([view.move_to_end([axis, out.rank - 1]) for view in result.views])
        if typical(out.shape[axis]) >= target.lanes and any(map(TransposingMap.transposes, moved.formula.views)):
            return moved
    return None


def _with_long_rows(result: Result, target: Target) -> Result:
    """Rows that fill little of a vector are slower than strided ones along a longer axis."""
    long = [axis for axis, size in enumerate(result.out.shape) if typical(size) >= 2 * target.lanes]
    if not (long and _is_short(result.out.shape[-1], target)):
        return result
    turned = result.with_views([view.move_to_end(long[-1:]) for view in result.views])
    return turned if result.formula.is_plain or _lie_near(turned.views, target) else result


def _is_short(size: Dim, target: Target) -> bool:
    return is_fixed(size) and 2 * size <= target.lanes


def _lie_near(views: Sequence[View], target: Target, axis: int = -1) -> bool:
    """Whether a few vectors hold a vector's worth of the elements along an axis."""
    return all(_is_short(view.strides[axis], target) and view.strides[axis] >= 0 for view in views)


@_tile.register
def _gather(step: Gather, target: Target, threads: Dim) -> Step:
    data, *views = (_with_rank(view, 1) for view in merge_axes([*step.operands, *step.result.views]))
    lookups = tuple(replace(lookup, indices=view) for lookup, view in zip(step.lookups, views, strict=False))
    return replace(step, result=step.result.with_views(views[len(lookups) :]), data=data, lookups=lookups)


@_tile.register
def _reduce(step: Reduce, target: Target, threads: Dim) -> Step:
    kept, count = step.result.out.rank, len(step.result.views)
    main = max(step.source.views, key=lambda view: hint(view.buffer.size))
    order = [axis for axis in main.order if axis >= kept]
    sources = merge_axes([view.transpose([*range(kept), *order]) for view in step.source.views], kept)
    merged = merge_axes([*step.result.views, *sources], 0, kept)
    if not merged[0].rank:
        merged = [view.insert(0) for view in merged]
    kept = merged[0].rank
    sources = [_with_rank(view, kept + 1) for view in merged[count:]]
    across = main.order[-1] < step.result.out.rank
    near, far = (kept - 1, -1) if across else (-1, kept - 1)
    if _is_short(sources[0].shape[near], target) and typical(sources[0].shape[far]) >= 2 * target.lanes:
        across ^= _lie_near(sources, target, far)
    if across:
        sources = [view.move_to_end([kept - 1]) for view in sources]
    extent = sources[0].shape[kept - 1 : -1] if across else sources[0].shape[kept:]
    result, source = step.result.with_views(merged[:count]), step.source.with_views(sources)
    return replace(step, result=result, source=source, extent=extent, across=across)


@_tile.register
def _product(step: Product, target: Target, threads: Dim) -> Step:
    rank = step.result.out.rank
    left = _with_rank(merge_axes([step.left], rank - 1)[0], rank)
    left, *views = merge_axes([left, *step.result.views], step.batch_axes, rank - 1)
    # Each block gathers and measures rows of codes again, so those come in fewer and wider ones.
    per_thread, fewest_panels = (4, 4) if isinstance(step.tile, IntegerTile) else (16, 1)
    wanted = ceil_div(shares(threads, per_thread), product(step.batch))
    fitting = maximum(_BLOCK_BYTES // (step.tile.dtype.itemsize * step.tile.width * step.depth), fewest_panels)
    if step.may_be_one_row:  # Nothing stays in the cache then, and wide blocks are read fastest.
        is_one = maximum(2 - product(step.rows), 0)
        fitting, wanted = maximum(fitting, is_one * step.panels), maximum(wanted // (1 + 7 * is_one), 1)
    blocks = ceil_div(step.panels, minimum(fitting, step.most_panels_per_block))
    tiles = ceil_div(product(step.rows), step.tile.rows)
    chunks = maximum(ceil_div(tiles, _TILES_PER_CHUNK), minimum(tiles // 8, ceil_div(wanted, blocks)))
    # With too few panels to balance the threads, chunks are smaller than is otherwise worthwhile.
    balancing = ceil_div(shares(threads, 3), product(step.batch) * step.panels)
    chunks = maximum(chunks, minimum(balancing, minimum(tiles // 2, round_up(tiles // 3, threads))))
    blocks = maximum(blocks, minimum(step.panels, ceil_div(wanted, chunks)))
    slabs = _slabs(step, left.shape[views[0].rank - 1])
    step = replace(step, result=step.result.with_views(views), left=left, chunks=chunks, blocks=blocks, slabs=slabs)
    return _if_shallow(step) or step


def _if_shallow(step: Product) -> ShallowProduct | None:
    """Its epilogue is compiled for each row of a tile. So a long one must gain more, which a narrow tile does."""
    tile, result = step.tile, step.result
    if type(step) is not Product or not (step.is_packed and step.rows and step.tile_depth) or isinstance(tile, RunTile):
        return None
    rows = min(tile.rows, _SHALLOW_SUMS // tile.vectors)
    pays = step.depth * (1 if result.formula.is_short else tile.vectors) <= _SHALLOW_DEPTH
    has_tiles = typical(step.rows[-1]) >= 4 * rows and step.right.buffer.dtype not in HALVES
    can_repeat_rows = all(view.buffer is not result.out.buffer for view in result.formula.views)
    if pays and has_tiles and can_repeat_rows and is_fixed(result.out.strides[-1], 1):
        return ShallowProduct(**vars(replace(step, tile=replace(tile, rows=rows))))
    return None


def _slabs(step: Product, first_axis: Dim) -> int:
    """Integer tiles take their rows whole, and so does a single row."""
    is_whole = isinstance(step.tile, IntegerTile) or isinstance(step, IntegerBlockProduct) or step.may_be_one_row
    if is_whole or not is_fixed(step.depth):
        return 1
    slabs = ceil_div(step.tile.dtype.itemsize * step.tile.width * step.depth, _BLOCK_BYTES)
    return min(slabs, int(first_axis)) if slabs >= _FEWEST_SLABS else 1


@_tile.register
def _dots(step: Dots, target: Target, threads: Dim) -> Step:
    kept = step.result.out.rank
    left, right = (_with_rank(view, kept + 1) for view in merge_axes([step.left, step.right], kept))
    return replace(step, left=left, right=right)


@_tile.register
def _winograd(step: ByPatches, target: Target, threads: Dim) -> Step:
    chunks = ceil_div(step.tiles, step.most_tiles_per_chunk)
    # Each block transforms its patches again, so there are no more blocks than it takes to busy all threads.
    most_blocks = maximum(step.result.out.shape[-1] // max(_LEAST_WINOGRAD_COLUMNS, step.tile.width), 1)
    blocks = minimum(ceil_div(threads, chunks), most_blocks)
    return replace(step, chunks=minimum(round_up(chunks, ceil_div(threads, blocks)), step.tiles), blocks=blocks)


@_tile.register
def _attention(step: Attention, target: Target, threads: Dim) -> Step:
    *heads, rows, _ = step.queries.shape
    blocks = rows // (step.TILES_PER_BLOCK * step.height)
    return replace(step, chunks=maximum(minimum(ceil_div(shares(threads, 4), product(heads)), blocks), 1))


@_tile.register
def _recurrence(step: Recurrence, target: Target, threads: Dim) -> Step:
    worthwhile = step.cycles_per_time_step // (_CYCLES_PER_PART * step.cell.products)
    most = minimum(worthwhile, minimum(step.MOST_PARTS, step.weights.shape[2]))
    return replace(step, parts=maximum(minimum(threads // product(step.counters.shape[:2]), most), 1))


@_tile.register
def _tree_walk(step: TreeWalk, target: Target, threads: Dim) -> Step:
    # Each block reads all the trees, so there are as few as the cache and the threads allow.
    count = step.rows.shape[0]
    blocks = round_up(ceil_div(count, max(_KEY_BYTES // step.key_bytes_per_row, _FEWEST_TREE_ROWS)), threads)
    return replace(step, blocks=maximum(minimum(blocks, count // _FEWEST_TREE_ROWS), 1))
