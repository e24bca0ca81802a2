"""Calls a user's compiled function."""

from dataclasses import dataclass, field

import numpy as np

from ort_host.sdk import Fail, InvalidArgument
from ort_host_numba_jit.native import Builder, Value
from ort_host_numba_jit.native.foreign import WRONG_SHAPE, Entry
from ort_host_numba_jit.steps.step import Step
from ort_host_numba_jit.tensors.sizes import Dim
from ort_host_numba_jit.tensors.views import View
from ort_host_numba_jit.trace import Unsupported


@dataclass(frozen=True, eq=False)
class UserCall(Step):
    """All views are contiguous. The entry's `address` is an argument, so the kernel holds nothing of the user's."""

    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    address: Dim
    entry: Entry = field(repr=False)

    @property
    def writes(self) -> tuple[View, ...]:
        return self.outputs

    def emit(self, k: Builder, unit: Value) -> None:
        views = (*self.inputs, *self.outputs)
        words = [*(view.at([]).address() for view in views), *(size for view in views for size in view.shape)]
        addresses = k.stack(np.int64, len(words))
        for position, word in enumerate(words):
            addresses[position] = word
        function, sizes = k.pointer_at(self.address, np.uint8), addresses + len(views)
        status = unit.derive(f"call i64 {function.name}(ptr {addresses.name}, ptr {sizes.name})")
        with k.when(status != 0):
            k.fail(status)

    def error(self, status: int) -> Exception:
        if status == WRONG_SHAPE:
            return Unsupported(
                "its function returned another shape than that of its output type, which is by default that of its "
                "first input. Declare the shape, with None for a size that cannot be foreseen"
            )
        cause = self.entry.exception(status)
        kind = InvalidArgument if isinstance(cause, IndexError) else Fail
        error = kind(str(cause) if isinstance(cause, IndexError | ValueError) else repr(cause))
        error.__cause__ = cause
        return error
