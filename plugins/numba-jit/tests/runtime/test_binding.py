"""Native code makes the table that the size program describes, for just the calls that fit."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from jit import install_pool
from ort_host_numba_jit.ir.size_programs import size_program
from ort_host_numba_jit.ir.sizes import Symbols
from ort_host_numba_jit.runtime.binding import Binder
from ort_host_numba_jit.runtime.resident import resident
from ort_host_numba_jit.runtime.sizes import ARITHMETIC, FLOAT_FUNCTIONS, SizeProgram, float_bits

INTEGERS = [0, 1, -1, 2, -2, 7, -7, 12, 2**31, 2**32 + 1, -(2**40), 2**62, 2**63 - 1, -(2**63)]
FLOATS = [*map(float_bits, [0, -0.0, 1, -1, 0.5, 2.5, -1.5, 1 / 3, 1e-40, 1e10, 1e30, np.inf, -np.inf, np.nan])]


@pytest.fixture(autouse=True)
def pool_with_code(cache_folder):
    install_pool()


def binder_of(program, deciding=2, kinds=()):
    executable = SimpleNamespace(sizes=program, signature=(deciding, kinds), sized_words=[(1, 0)])
    return Binder(executable, np.array([5, 100]), [0])


def operation(name, result=2):
    return SizeProgram([0, 0, 9], [(0, 1), (1, 2)], [(name, 0, 1, result)], [2])


@pytest.mark.parametrize("name", ARITHMETIC)
def test_each_operation_agrees_with_python_or_is_left_to_it(name):
    program, sure = operation(name), 0
    binder, operands = binder_of(program), FLOATS if name in (*FLOAT_FUNCTIONS, "int") else INTEGERS
    for pair in ([a, b] for a in operands for b in operands):
        if table := resident.bind(binder.plan, b"", (), 1, pair):
            assert binder.read_sizes(table)[:1] == program([1, *pair]), pair
            sure += 1
    assert sure > len(operands) ** 2 / 2


@pytest.mark.parametrize("name", ["==", "!=", ">=", "<"])
def test_each_guard_agrees_with_python(name):
    program = operation(name, -1)
    for pair in ([a, b] for a in INTEGERS for b in INTEGERS):
        assert (resident.bind(binder_of(program).plan, b"", (), 1, pair) is False) == (program([1, *pair]) is None)


def test_a_table_has_its_sizes_and_serves_again_for_the_same_numbers():
    binder = binder_of(operation("*"))
    table = resident.bind(binder.plan, b"", (), 3, [6, 7])
    words = np.frombuffer(table, np.int64)
    assert (words[:2].tolist(), binder.read_sizes(table)) == ([5, 142], (42, words.ctypes.data))
    assert binder.read_numbers(table) == [3, 6, 7]
    assert resident.bind(binder.plan, table, (), 3, [6, 7]) is True
    for threads, pair in [(2, [6, 7]), (3, [6, 8])]:
        assert binder.read_numbers(resident.bind(binder.plan, table, (), threads, pair)) == [threads, *pair]


@pytest.mark.parametrize("huge", [2**62, 2**70])
def test_values_of_over_64_bits_on_the_way_still_give_the_exact_size(huge):
    binder = binder_of(SizeProgram([0, huge, 0, 0], [(0, 1)], [("*", 0, 1, 2), ("//", 2, 1, 3)], [3]), 1)
    assert resident.bind(binder.plan, b"", (), 1, [77]) == b""
    assert binder.read_sizes(binder.bind_exactly((), 1, [77]))[0] == 77


def test_a_number_or_a_size_of_over_64_bits_is_an_overflow():
    binder = binder_of(operation("*"))
    with pytest.raises(OverflowError):
        resident.bind(binder.plan, b"", (), 1, [2**63, 1])
    with pytest.raises(OverflowError):
        binder.bind_exactly((), 1, [2**62, 4])


def test_guards_against_wrapping_need_no_python():
    symbols = Symbols()
    number = symbols.argument(1, 5)
    assert -(2**63) <= number + 1 < 2**63
    binder = binder_of(size_program(symbols, [number + 1]), 1)
    assert binder.read_sizes(resident.bind(binder.plan, b"", (), 1, [-9]))[0] == -8


X = np.zeros((2, 3), np.int64)
FITTING = [X, X.view(np.longlong), pickle.loads(pickle.dumps(X)), X.view(np.recarray)]
MISFITS = [X.T, X[0], X[None], X.astype(np.uint64), X.astype(">i8"), X.tolist(), None, np.int64(1), memoryview(X)]


def test_only_contiguous_arrays_of_the_signature_fit():
    binder = binder_of(SizeProgram([0], [(0, 2)], [], [0]), 0, [(2, X.dtype)])
    assert [binder.read_sizes(resident.bind(binder.plan, b"", (x,), 1, []))[0] for x in FITTING] == [3] * len(FITTING)
    calls = [*(((x,), []) for x in MISFITS), ((), []), ((X, X), []), ((X,), [1])]
    assert {resident.bind(binder.plan, b"", inputs, 1, deciding) for inputs, deciding in calls} == {False}
