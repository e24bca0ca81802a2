"""Repeats a small call in one native function, because Python would take longer over it than its kernels do.

That function is given what must stay alive for it, and int64 words: the table's address, the bytes of `local` for each
thread, the threads, the addresses of scratch memory, of `local` and of a word that tells whether those are taken, and
the number of inputs. For each input follow its rank, its dtype, the number of its deciding bytes, its shape, and a word
for each of those bytes.
"""

import ctypes
import struct
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

from ort_host.sdk import Array
from ort_host_numba_jit.runtime.blocks import take_small_block
from ort_host_numba_jit.runtime.resident import resident
from ort_host_numba_jit.runtime.variant import Call

Again: TypeAlias = Callable[[tuple[Any, ...], int], list[Array] | Literal[False]]
"""Takes inputs and the pool's board. False leaves the call to Python: they do not fit, the board has too few workers,
another thread has the memory, or the driver has stopped."""

_block, _SCRATCH = take_small_block()
_is_taken = ctypes.c_int64()


def never(inputs: tuple[Any, ...], board: int) -> Literal[False]:
    return False


def repetition(call: Call, inputs: Sequence[Array], deciders: Collection[int]) -> Again:
    """For all inputs with the shapes of these, and with their elements at the positions of the `deciders`."""
    memory = _SCRATCH, _SCRATCH + call.scratch_bytes, ctypes.addressof(_is_taken)
    words = [call.address, call.local_bytes, call.threads, *memory, len(inputs)]
    for position, (kind, array) in enumerate(zip(call.variant.binder.kinds, inputs, strict=True)):
        deciding = array.tobytes() if position in deciders else b""
        words += [*kind, len(deciding), *array.shape, *deciding]
    again = partial(resident.again, (call, _block, _is_taken), struct.pack(f"{len(words)}q", *words), call.outputs)
    return partial(_finishing, again, call) if call.variant.finishers else again


def _finishing(again: Again, call: Call, inputs: tuple[Any, ...], board: int) -> list[Array] | Literal[False]:
    if outputs := again(inputs, board):
        for finish in call.variant.finishers:
            finish(outputs)
    return outputs
