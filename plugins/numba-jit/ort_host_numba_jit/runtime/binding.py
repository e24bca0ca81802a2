"""What native code needs to make a variant's table for a call.

A plan is int64 words: how many numbers are deciding ones, and then five lists, each after its number of rows. They are
the rank and dtype of each input, the registers, the instructions, the sized words with their registers, and the table.
The first registers take the call's numbers. After its calls, a table has some sizes, its own address and those numbers.

Native `bind` gives False if the inputs do not fit, True if their numbers are those of the last table, and otherwise a
new table. That is empty if 64 bits may have been too few.
"""

import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from ort_host.sdk import Array
from ort_host_numba_jit.runtime.executable import Executable
from ort_host_numba_jit.runtime.resident import resident
from ort_host_numba_jit.runtime.sizes import OPERATION_CODES, SizeProgram, describe

_ALWAYS_UNSURE = SizeProgram([0], (), [("//", 0, 0, 0)], ())


class Binder:
    """`read_sizes` gives the `wanted` results of the size program, and then the table's address."""

    def __init__(self, executable: Executable, table: Array, wanted: Sequence[int]) -> None:
        self._sizes, (self._deciding_count, kinds) = executable.sizes, executable.signature
        # NumPy's own instances compare fastest, and live for ever.
        self.kinds = [(rank, id(np.dtype(dtype.type))) for rank, dtype in kinds]
        self._count = 1 + sum(rank for rank, _ in kinds) + self._deciding_count
        self._table = np.concatenate([table, np.zeros(len(wanted) + 1 + self._count, np.int64)])
        self._sized_words = _rows([*executable.sized_words, *enumerate(wanted, len(table))], 2)
        self._layout, self._start = struct.Struct(f"{len(wanted) + 1}q"), table.nbytes
        try:
            self.plan = self._plan(self._sizes, self._sized_words)
        except OverflowError:
            self.plan = self._plan(_ALWAYS_UNSURE, self._sized_words[:0])

    def read_sizes(self, table: bytes) -> tuple[int, ...]:
        return self._layout.unpack_from(table, self._start)

    def read_numbers(self, table: bytes) -> list[int]:
        numbers: list[int] = np.frombuffer(table, np.int64)[-self._count :].tolist()
        return numbers

    def bind_exactly(self, inputs: tuple[Any, ...], threads: int, deciding: list[int]) -> bytes | None:
        """With Python's integers. It raises OverflowError if even a result has more than 64 bits."""
        if (results := self._sizes(describe(inputs, threads, deciding))) is None:
            return None
        plan = self._plan(SizeProgram(results, (), (), range(len(results))), self._sized_words)
        table = resident.bind(plan, b"", inputs, threads, deciding)
        assert isinstance(table, bytes)
        return table

    def _plan(self, program: SizeProgram, sized_words: Array) -> bytes:
        count, arguments = self._count, _rows(program.arguments, 2)
        registers, places = np.array([0] * count + [*program.registers], np.int64), np.arange(len(program.registers))
        places += count
        places[arguments[:, 0]] = arguments[:, 1]
        instructions = _rows([(OPERATION_CODES[name], *rest) for name, *rest in program.instructions], 4)
        instructions[:, 1:] = places[instructions[:, 1:]]
        numbers = np.stack([np.arange(count) + (len(self._table) - count), np.arange(count)], 1)
        sized = np.stack([sized_words[:, 0], places[[*program.results]][sized_words[:, 1]]], 1)
        lists = _rows(self.kinds, 2), registers, instructions, np.concatenate([sized, numbers]), self._table
        parts = [part for rows in lists for part in ([len(rows)], rows.ravel())]
        return np.concatenate([[self._deciding_count], *parts], dtype=np.int64).tobytes()


def _rows(rows: Sequence[Sequence[int]], width: int) -> Array:
    return np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, width)
