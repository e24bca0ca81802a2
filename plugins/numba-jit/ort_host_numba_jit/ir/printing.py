"""The intermediate representation as text."""

from collections.abc import Sequence
from dataclasses import fields
from textwrap import indent

from ort_host_numba_jit.ir.sizes import Atom, Guard, Symbols
from ort_host_numba_jit.ir.steps import Step

_WIDTH = 110


def format_steps(steps: Sequence[Step]) -> str:
    return "\n".join(map(_step, steps))


def format_symbols(symbols: Symbols) -> str:
    return "\n".join(map(_line, symbols.history))


def _step(step: Step) -> str:
    """On one line if it fits, and else with a line for each field."""
    if len(text := repr(step)) <= _WIDTH:
        return text
    opening = f"{type(step).__name__}("
    lines = ",\n".join(f"{each.name}={_field(getattr(step, each.name))}" for each in fields(step) if each.repr)
    return f"{opening}{indent(lines, ' ' * len(opening)).lstrip()})"


def _field(value: object) -> str:
    if isinstance(value, tuple) and value and isinstance(value[0], Step):
        return f"(\n{indent(format_steps(value), '    ')})"
    return repr(value)


def _line(entry: Atom | Guard) -> str:
    if isinstance(entry, Guard):
        return f"guard {entry}"
    if entry.operation == "given":
        return f"{entry.name} = given[{entry.a}]"
    if entry.operation.isalpha():
        return f"{entry.name} = {entry.operation}({entry.a}, {entry.b})"
    return f"{entry.name} = ({entry.a}) {entry.operation} ({entry.b})"
