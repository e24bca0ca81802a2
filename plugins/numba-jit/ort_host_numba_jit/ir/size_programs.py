"""Turns the guards of a lowering, and some of its sizes, into the program that the runtime evaluates."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial, reduce

from ort_host_numba_jit.ir.sizes import Dim, Guard, Size, Symbols, identity
from ort_host_numba_jit.runtime.sizes import SizeProgram

_HUGE = 2**62


def size_program(symbols: Symbols, results: Sequence[Dim]) -> SizeProgram:
    code = _Assembler()
    for entry in symbols.history:
        if isinstance(entry, Guard):
            code.instructions.append((entry.comparison, *code.sides(entry.size), -1))
        elif entry.operation == "given":
            code.atoms.append(code.new_register())
            code.arguments.append((code.atoms[-1], int(entry.a)))
        else:
            code.atoms.append(code.apply(entry.operation, code.size(entry.a), code.size(entry.b)))
    registers = [*map(code.size, results)]
    return SizeProgram(code.registers, code.arguments, code.instructions, registers)


class _Assembler:
    """Each method gives a register, and computes nothing twice."""

    def __init__(self) -> None:
        self.registers: list[int] = []
        self.arguments: list[tuple[int, int]] = []
        self.instructions: list[tuple[str, int, int, int]] = []
        self.atoms: list[int] = []
        self._computed: dict[Hashable, int] = {}

    def new_register(self, value: int = 0) -> int:
        self.registers.append(value)
        return len(self.registers) - 1

    def apply(self, operation: str, a: int, b: int) -> int:
        if (operation, a, b) not in self._computed:
            self._computed[operation, a, b] = self.new_register()
            self.instructions.append((operation, a, b, self._computed[operation, a, b]))
        return self._computed[operation, a, b]

    def size(self, size: Dim) -> int:
        key = identity(size)
        if key not in self._computed:
            self._computed[key] = (
                self._polynomial(size.terms) if isinstance(size, Size) else self.new_register(int(size))
            )
        return self._computed[key]

    def sides(self, size: Size) -> tuple[int, int]:
        """Two whose difference it is. Most guards compare one dimension with another, and so need no arithmetic."""
        left, right = ({term: sign * n for term, n in size.terms.items() if sign * n > 0} for sign in (1, -1))
        if abs(constant := size.terms.get((), 0)) > _HUGE:  # Guards against wrapping must not overflow themselves.
            left[()], right[()] = constant // 2, constant // 2 - constant
        return self._polynomial(left), self._polynomial(right)

    def _polynomial(self, terms: Mapping[tuple[int, ...], int]) -> int:
        monomials = []
        for term, factor in sorted(terms.items(), reverse=True):
            factors = [self.atoms[atom] for atom in term] + ([self.size(factor)] if factor != 1 or not term else [])
            monomials.append(reduce(partial(self.apply, "*"), factors))
        return reduce(partial(self.apply, "+"), monomials or [self.size(0)])
