"""The loop over tokens of linear attention."""

from ort_host_numba_jit.ir.sizes import Dim
from ort_host_numba_jit.ir.steps.base import Step
from ort_host_numba_jit.ir.views import View


class LinearAttention(Step):
    """Each head has a state, which starts as `past`. A token changes it and then reads it with each of its queries.

    The rows of the state are first scaled by `kept`. Then the outer product of the key and the value is added. With
    `rates`, that value is only this share of what the state does not yet give for the key.
    """

    out: View
    """[batch, heads, tokens, queries, value size]"""
    present: View
    """[batch, heads, key size, value size]"""
    past: View
    queries: View
    """[batch, heads, tokens, queries, key size]"""
    keys: View
    """[batch, heads, tokens, key size]"""
    values: View
    """[batch, heads, tokens, value size]"""
    kept: View | None
    """Like `keys`."""
    rates: View | None
    """[batch, heads, tokens]"""

    @property
    def reads(self) -> list[View]:
        return [self.past, self.queries, self.keys, self.values, *filter(None, [self.kept, self.rates])]

    @property
    def writes(self) -> list[View]:
        return [self.out, self.present]

    @property
    def multiply_adds(self) -> Dim:
        *_, tokens, queries, _ = self.out.shape
        return self.present.size * tokens * (1 + queries + bool(self.rates))
