"""Steps that slide a window over [batch, positions..., channels]."""

from dataclasses import field
from typing import ClassVar

from ort_host.sdk import Window
from ort_host_numba_jit.ir.arithmetic import ceil_div, product
from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps.base import FusingStep, ReadingStep
from ort_host_numba_jit.ir.tiles import Dot, Tile
from ort_host_numba_jit.ir.toom_cook import ToomCook
from ort_host_numba_jit.ir.views import Shape, View

_LEAST_PATCHES, _MOST_PATCHES = 12, 48


class Stencil(FusingStep):
    """A pool or a depthwise convolution, in which each channel is combined only with itself.

    It sums products with `weights`, which are [taps..., channels], or without any combines elements by `operation`,
    from `neutral` on. Taps outside the source are skipped. A source of codes is converted to the type of the weights.

    With `turns`, so many neighbouring channels are a group, and the weights have a first axis for the turns. Before
    each, every channel takes over the sum of the next in its group. So each sum visits all the channels of its group.
    """

    source: View
    windows: tuple[Window, ...]
    weights: View | None = None
    operation: str = "add"
    neutral: float = 0
    turns: int = 1

    @property
    def operands(self) -> list[View]:
        return [self.source, *filter(None, [self.weights])]

    @property
    def multiply_adds(self) -> Dim:
        return self.result.out.size * self.turns * product(window.kernel for window in self.windows)


class CodeStencil(Stencil, kw_only=True):
    """A depthwise convolution of an image of codes in integers. Taps outside the source read the code in `fill`.

    An int32 of `weights`, which are [groups, columns, channels], holds the taps of a `dot.group` of rows.
    """

    dot: Dot
    fill: View

    @property
    def operands(self) -> list[View]:
        return [*super().operands, self.fill]

    @property
    def multiply_adds(self) -> Dim:
        down, across = self.windows
        return self.result.out.size * ceil_div(down.kernel, self.dot.group) * across.kernel


class ByPatches(ReadingStep):
    """A convolution of stride 1 that trades most multiplications for transforms of small patches.

    A unit takes one of the `chunks` of the patches through one of the `blocks` of the panels.
    """

    sizes: Shape
    windows: tuple[Window, ...]
    filters: View
    """[panels, points, channels, width]"""
    axes: tuple[ToomCook, ...]
    tile: Tile
    chunks: Dim = field(default=1, kw_only=True)
    blocks: Dim = field(default=1, kw_only=True)

    @property
    def operands(self) -> list[View]:
        return [*self.source.views, self.filters]

    @property
    def patches(self) -> list[Dim]:
        """How many there are along the batch and each spatial axis."""
        return [self.result.out.shape[0], *map(patch_count, self.windows, self.axes)]

    @property
    def multiply_adds(self) -> Dim:
        return product([*self.patches, *self.filters.shape[1:3], self.result.out.shape[-1]])

    @property
    def tiles(self) -> Dim:
        return ceil_div(product(self.patches), self.tile.rows)

    @property
    def most_tiles_per_chunk(self) -> int:
        """Enough that reading the filters once for each chunk costs little."""
        return ceil_div(min(max(int(self.result.out.shape[-1]) // 4, _LEAST_PATCHES), _MOST_PATCHES), self.tile.rows)


class Winograd(ByPatches):
    """In floats, whose rounding errors a transform spreads over the positions of a patch.

    So a patch in which one position is far larger than some output's window is multiplied directly, with
    `plain_filters`. A position's size is the sum of its squares, scaled by `importances`.
    """

    plain_filters: View
    """[panels, taps * channels, width]"""
    importances: View

    @property
    def operands(self) -> list[View]:
        return [*super().operands, self.plain_filters, self.importances]


class IntegerWinograd(ByPatches):
    """Exact, for 3x3 taps and patches of 6x6. The source has 9 bits, and an element of the filters is two channels.

    The points are 0, 1, -1, 2, -2 and infinity. With `TAPS` along each axis, both operands fit 16 bits and the results
    are 24 * 24 times too large. They wrap around, which loses nothing if the true ones stay below `LIMIT`.
    """

    TAPS: ClassVar = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6))
    LIMIT: ClassVar = 2**25


def patch_count(window: Window, axis: ToomCook) -> Dim:
    output: Dim = window.output
    return ceil_div(output, axis.outputs * window.dilation) * window.dilation
