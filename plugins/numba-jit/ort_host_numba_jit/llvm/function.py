"""The text of one LLVM function while it is being written.

Kernels are written as text because llvmlite's object model takes about as long to build as LLVM takes to compile it.
"""

from collections.abc import Sequence
from itertools import count

from ort_host_numba_jit.ir.target import Target

_ATTRIBUTES = 'nounwind "no-jump-tables"="true"'  # Those would need relocations of their own.
# Windows grows a stack only page by page, which LLVM knows of x86 from the triple. macOS wants a chain of frames.
_ARM_ATTRIBUTES = '"probe-stack"="inline-asm" "frame-pointer"="all"'
# Tuning for AMD's Zen schedules all code a second time. That is a tenth of LLVM's time, and no kernel is faster for it.
_ZEN_ATTRIBUTES = '"tune-cpu"="generic"'


class Function:
    """Instructions in order. Those in the prologue run first, so their results can be used anywhere."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: list[str] = []
        self.prologue: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers = count()

    def new_name(self) -> str:
        return f"%v{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self.lines.append(instruction)

    def compute(self, instruction: str, *, in_prologue: bool = False) -> str:
        """Append an instruction and return the name of its result."""
        name = self.new_name()
        (self.prologue if in_prologue else self.lines).append(f"{name} = {instruction}")
        return name

    def call(self, name: str, result: str, *arguments: tuple[str, str]) -> str:
        """Call an intrinsic or a C function with (type, operand) pairs, and return the name of any result."""
        self._declarations[name] = f"declare {result} @{name}({', '.join(kind for kind, _ in arguments)})"
        instruction = f"call {result} @{name}({_listed(arguments)})"
        if result != "void":
            return self.compute(instruction)
        self.do(instruction)
        return ""

    def start_block(self, label: str) -> None:
        self.do(f"{label.removeprefix('%')}:")

    def continue_at(self, label: str) -> None:
        """End the present block by falling into a new one."""
        self.do(f"br label {label}")
        self.start_block(label)

    def module(self) -> str:
        own = _ARM_ATTRIBUTES if self.target.is_arm else _ZEN_ATTRIBUTES if self.target.cpu.startswith("znver") else ""
        attributes = f"{_ATTRIBUTES} {own}".rstrip()
        header = f"define i64 @kernel(ptr %args, ptr %bases, i64 %task, ptr %local) {attributes} {{"
        body = [*self.prologue, *self.lines, "ret i64 0"]
        return "\n".join([f'target triple = "{self.target.triple}"', header, *body, "}", *self._declarations.values()])


def _listed(arguments: Sequence[tuple[str, str]]) -> str:
    return ", ".join(f"{kind} {operand}" for kind, operand in arguments)
