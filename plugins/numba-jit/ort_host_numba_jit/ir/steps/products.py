"""Matrix products. A convolution is one whose left operand is a view of overlapping windows."""

from ort_host.sdk import Record
from ort_host_numba_jit.ir.arithmetic import ceil_div, is_fixed, product
from ort_host_numba_jit.ir.sizes import Dim, at_least, is_multiple
from ort_host_numba_jit.ir.steps.base import FusingStep, Step
from ort_host_numba_jit.ir.tiles import Dot, IntegerTile, RunTile, Tile
from ort_host_numba_jit.ir.views import Shape, View

_BLOCK_COLUMNS = 384


class Product(FusingStep):
    """The result is [batch..., rows..., columns], and `left` is [batch..., rows..., depth...].

    `right` is [batch..., panels, depth, width] if `is_packed`, and otherwise [batch..., depth, columns].
    With an `IntegerTile`, `left` holds 8-bit codes of either sign, which are likely to lie near `centre`. So does a
    `right` that is not packed, of which one stride is 1.

    A unit is one of the `chunks` of the rows times one of the `blocks` of the panels. Where a panel is too deep for the
    cache, it is a block by itself, and all of a chunk's rows go through one of its `slabs` before the next.
    """

    left: View
    right: View
    tile: Tile
    is_packed: bool
    batch_axes: int = 0
    chunks: Dim = 1
    blocks: Dim = 1
    centre: View | None = None
    slabs: int = 1
    """They divide the first axis of the depth."""

    @property
    def operands(self) -> list[View]:
        return [self.left, self.right, *filter(None, [self.centre])]

    @property
    def batch(self) -> Shape:
        return self.result.out.shape[: self.batch_axes]

    @property
    def rows(self) -> Shape:
        return self.result.out.shape[self.batch_axes : -1]

    @property
    def depth(self) -> Dim:
        """The rows of a panel."""
        rows = self.right.shape[-2]
        return self.tile.groups(rows) if isinstance(self.tile, IntegerTile) and not self.is_packed else rows

    @property
    def panels(self) -> Dim:
        return ceil_div(self.result.out.shape[-1], self.tile.width)

    @property
    def multiply_adds(self) -> Dim:
        terms = self.result.out.size * product(self.left.shape[self.result.out.rank - 1 :])
        return terms // self.tile.dot.group if isinstance(self.tile, IntegerTile) else terms

    @property
    def cycles(self) -> Dim:
        """Loading the weights takes about as long as using them for three more rows."""
        return product(self.batch) * (product(self.rows) + 3) * self.panels * self.tile.vectors * (self.depth // 2 + 4)

    @property
    def left_depth(self) -> list[tuple[Dim, Dim]]:
        """The size and the stride of each summed axis."""
        kept = self.result.out.rank - 1
        return list(zip(self.left.shape[kept:], self.left.strides[kept:], strict=True))

    @property
    def tile_depth(self) -> list[tuple[Dim, Dim]] | None:
        """The same as the tile counts it, or None if that cannot take the rows of `left` where they lie."""
        tile, (*outer, (length, stride)) = self.tile, self.left_depth
        if not isinstance(tile, IntegerTile):
            return self.left_depth
        if isinstance(tile, RunTile) and (outer or tile.groups(length) * tile.dot.group != length):
            return None
        fits = is_multiple(length, tile.dot.group) and is_fixed(stride, 1) and self.left.dtype == tile.dot.codes
        return [*outer, (length // tile.dot.group, 1)] if fits else None

    @property
    def most_panels_per_block(self) -> int:
        return _BLOCK_COLUMNS // self.tile.width

    @property
    def may_be_one_row(self) -> bool:
        """And is then multiplied by `right` where that lies."""
        is_dense = is_fixed(self.left.strides[-1], 1) and any(is_fixed(stride, 1) for stride in self.right.strides[-2:])
        is_plain = (type(self), type(self.tile)) == (Product, Tile) and self.left.rank == self.result.out.rank
        return is_dense and is_plain and not self.is_packed and not at_least(product(self.rows), 2)


class ShallowProduct(Product):
    """Its weights are packed, and its epilogue takes the sums of a tile in their registers."""


class Dots(FusingStep):
    """A product with too few columns to fill a vector. Its vectors run along the depth, and then along the rows.

    `left` is [batch..., rows, depth...], and `right` is [batch..., columns, depth...].
    The result is [batch..., rows * columns], so that its epilogue works on whole vectors.
    """

    left: View
    right: View

    @property
    def operands(self) -> list[View]:
        return [self.left, self.right]


class Blocks(Record, eq=False):
    """Weights of a few bits, which have a scale and a zero point for each block of their depth.

    Each view is [panels, rows, width]. An int32 of `words` holds codes that follow one another in depth.
    `scales` has a row for each block. So have float `zero_points`, and those of uint8 are packed like the codes.
    """

    words: View
    scales: View
    zero_points: View | None
    bits: int

    @property
    def views(self) -> list[View]:
        return [self.words, self.scales, *filter(None, [self.zero_points])]

    @property
    def depth(self) -> int:
        return int(self.words.shape[1]) * 32 // self.bits


class BlockProduct(Product, kw_only=True):
    """For many rows: each unit expands its panels into local memory. `right` is the words of `weights`."""

    weights: Blocks

    @property
    def operands(self) -> list[View]:
        return [self.left, *self.weights.views]

    @property
    def depth(self) -> Dim:
        return self.weights.depth


class ThinBlockProduct(FusingStep):
    """For a small fixed number of rows: weights are expanded in registers."""

    left: View
    weights: Blocks
    tile: Tile
    is_wanted: Dim = 1
    """If 0, it does nothing."""

    @property
    def operands(self) -> list[View]:
        return [self.left, *self.weights.views]


class QuantizeBlocks(Step):
    """Rounds each block of the rows of `values` to int8, for weights of so many `bits`, whose blocks are as long.

    In `out`, which is int32, a block has its codes, then its float32 scale, and then its sum times minus the middle
    code of the weights. Codes are in the order in which shifting and masking a word of weights brings those out.
    """

    out: View
    values: View
    block_size: int
    bits: int

    @property
    def reads(self) -> list[View]:
        return [self.values]

    @property
    def writes(self) -> list[View]:
        return [self.out]


class IntegerBlockProduct(Product, kw_only=True):
    """`left` comes from `QuantizeBlocks`, and `right` is the words of `weights`. Each block's sum is exact."""

    weights: Blocks
    dot: Dot

    @property
    def multiply_adds(self) -> Dim:
        return self.result.out.size * self.weights.depth // self.dot.group

    @property
    def operands(self) -> list[View]:
        return [self.left, *self.weights.views]


class ExpertProduct(FusingStep):
    """Each row of `left`, [tokens, chosen, depth], times the weights of the expert that `choices` names for it.

    The panels of one expert follow those of another. A unit is a block of them, and finds its expert's rows itself.
    """

    left: View
    choices: View
    weights: View | Blocks
    tile: Tile
    experts: int

    @property
    def operands(self) -> list[View]:
        return [self.left, self.choices, *(self.weights.views if isinstance(self.weights, Blocks) else [self.weights])]
