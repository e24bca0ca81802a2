"""Loops and branches, as `with` blocks.

A value made inside a block cannot be used after it. Carry it out in a variable.
Invariant sums, products and broadcasts are hoisted out of loops. Divisions and loads stay where they are written.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ort_host_numba_jit.llvm.function import Function
from ort_host_numba_jit.llvm.values import BOOL, INT64, Value, as_index, as_value


class ControlFlow:
    def __init__(self, function: Function) -> None:
        self.function = function
        self._length_after_when = -1
        self.each_turn: Callable[[], None] = lambda: None
        """Emits what every loop does first in each of its turns."""
        self.hides_counters = False
        """From LLVM's strength reduction, which takes a quarter of its time and gains little where x86 can index."""

    @contextmanager
    def loop(self, start: int | Value, stop: int | Value | None = None, step: int | Value = 1) -> Iterator[Value]:
        """Count in int64 as `range` does. The step must be positive."""
        if isinstance(step, int) and step <= 0:
            raise ValueError(f"a loop's step must be positive, not {step}")
        if stop is None:
            start, stop = 0, start
        function = self.function
        first, limit, stride = (as_index(function, bound) for bound in (start, stop, step))
        before, body, latch, after, following = (function.new_name() for _ in range(5))
        self._branch(first < limit, before, after)
        function.continue_at(body)
        index = first.derive(f"phi i64 [{first.name}, {before}], [{following}, {latch}]")
        self.each_turn()
        yield index
        function.continue_at(latch)
        step_on = f"add nsw {index}, {stride.name}"
        if self.hides_counters:
            step_on = f'call i64 asm "", "=r,0"(i64 {function.compute(step_on)}) nounwind memory(none)'
        function.do(f"{following} = {step_on}")
        self._branch(Value(function, following, INT64) >= limit, after, body)

    @contextmanager
    def loops(self, shape: Sequence[int | Value]) -> Iterator[list[Value]]:
        """A loop for each axis, one inside the other."""
        with ExitStack() as nest:
            yield [nest.enter_context(self.loop(size)) for size in shape]

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Repeat while `condition()` holds. It is called once, to emit the test."""
        test, body, after = (self.function.new_name() for _ in range(3))
        self.function.continue_at(test)
        self._branch(condition(), body, after)
        self.each_turn()
        yield
        self.function.do(f"br label {test}")
        self.function.start_block(after)

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        """Run the block if a scalar condition holds."""
        body, after = self.function.new_name(), self.function.new_name()
        self._branch(condition, body, after)
        yield
        self.function.continue_at(after)
        self._length_after_when = len(self.function.lines)

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The `else` of the `when` block that has just ended."""
        lines = self.function.lines
        if len(lines) != self._length_after_when:
            raise ValueError("`otherwise` must directly follow a `when` block")
        after = self.function.new_name()
        lines[-2] = f"br label {after}"  # the `when` block now jumps over this one
        yield
        self.function.continue_at(after)

    def fail(self, status: int | Value) -> None:
        """Return from the kernel at once. Any status but 0 stops the run."""
        self.function.do(f"ret {as_index(self.function, status)}")
        self.function.start_block(self.function.new_name())

    def _branch(self, condition: Value | bool, taken: str, not_taken: str) -> None:
        """End the present block with a branch, and go on in the block that is taken."""
        self.function.do(f"br {as_value(self.function, condition, BOOL)}, label {taken}, label {not_taken}")
        self.function.start_block(taken)
