"""What compiled code and the runtime agree on.

A kernel is `int64 kernel(const int64 *args, const int64 *bases, int64 task, void *local)`, and returns 0 or a status.
A tensor is two words of `args`: an index into `bases`, and an offset from that address in bytes.

A table of calls is int64 words: the number of calls, and for each its kernel's address, its number of tasks, and the
word of the table at which its args start.
"""

from enum import IntEnum

ALIGNMENT = 64
"""Of scratch buffers, of each thread's `local` memory, and of packed weights."""

CALL_WORDS = 3


class Base(IntEnum):
    ZERO = 0
    """Weights are given by address."""
    STOP_FLAG = 1
    """A word that is set to stop the run."""
    SCRATCH = 2
    ARGUMENTS = 3
    """The first of the inputs, which the outputs follow."""


class Status(IntEnum):
    """Any kernel may return these. A kernel's own statuses are odd: twice some number that it reports, plus 1."""

    DIVISION_BY_ZERO = 2
    NOT_FINITE = 4
    """The code is only right for finite numbers, and has met another. The next provider takes the call."""
    STOPPED = 6
    NO_CREW = 8
    """Only from the driver, before a step: there are idle cores, but other runs have all the crews."""


class Known(IntEnum):
    """What the built-in functions must know of their process. Their `self` is the address of these words."""

    DRIVER = 0
    ARRAY_TYPE = 1
    HEADER_BYTES = 2
    """Of every Python object."""
    EMPTY = 3
    """NumPy's function."""


MAX_THREADS = 1024

LINE_WORDS = 16
"""Words that different threads write are kept 128 bytes apart, since processors fetch cache lines in pairs."""

# The board on which a crew of threads meets is a line for each of these words, and then a line for each thread's share.
BUSY, FINISHED, STATUS, RUNS, THREADS, SHARES = (line * LINE_WORDS for line in range(6))
# THREADS counts the caller too. Only the first board has the RUNS that are under way, and the CORES that they share.
NEXT_BOARD, CORES = THREADS + 1, THREADS + 2
BOARD_WORDS = SHARES + MAX_THREADS * LINE_WORDS


class Share(IntEnum):
    """The words of a thread's line on the board."""

    TICKET = 0
    END = 1
    FUNCTION = 2
    ARGS = 3
    BASES = 4
    LOCAL = 5
    LOCAL_BYTES = 6
    ASLEEP = 7
    LOCK = 8
