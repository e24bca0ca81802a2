"""What the compiler makes and the runtime runs. It is plain data, with no address and no thread count in it."""

from collections.abc import Sequence
from typing import NamedTuple

from ort_host.sdk import Record
from ort_host_numba_jit.runtime.sizes import Signature, SizeProgram

CODE = "code"
"""The symbol of an executable's own machine code. The others are weights, and users' functions."""

WORK = "multiply_adds", "bytes", "weight_bytes"


class Code(Record):
    """Machine code that runs at any page's address."""

    image: bytes
    entries: Sequence[int]
    """Where each kernel starts."""
    imports: Sequence[tuple[int, str]]
    """Where the address of a C function must be written, and its name."""


class CallSite(Record):
    """What a kernel call is to the user."""

    step: str
    nodes: Sequence[str]
    """The names of the nodes that it computes, for profiles."""
    subject: str
    """The same nodes, for errors."""
    error: str = ""
    """What a status of the kernel's own means. `{}` stands for the number that it reports."""
    function: str = ""
    """The symbol of the user's function that it calls, which explains its statuses itself."""


class Output(NamedTuple):
    dtype: str
    strings: Sequence[str] = ()
    """If there are any, the kernels compute positions among them."""
    is_ragged: bool = False
    """Whether the kernels fill only a part of it, as the front end's `Ragged` describes."""
    length: int | None = None
    """The position of the output that has its length. Those come last, and are no results of the partition."""
    updates: int | None = None
    """The position of an input in whose memory it may be computed."""

    @property
    def is_final(self) -> bool:
        """Whether the result is just what the kernels write."""
        return not (self.strings or self.is_ragged)


class Executable(Record):
    """One variant of a partition. It serves every call that has its `signature` and passes the guards in `sizes`.

    The first results of `sizes` are the bytes of scratch memory, the bytes of each thread's local memory, and the
    most cycles and the most tasks of any kernel call.
    """

    code: Code
    pool_code: Code
    """That of the thread pool and the built-in functions, which a process loads once."""
    signature: Signature
    sizes: SizeProgram
    table: Sequence[int]
    """The table of calls, with 0 for what is not known yet."""
    sized_words: Sequence[tuple[int, int]]
    """A word of the table, and the result of `sizes` that is added to it."""
    relocations: Sequence[tuple[int, str]]
    """A word of the table, and the symbol whose address is added to it."""
    calls: Sequence[CallSite]
    outputs: Sequence[Output]
    shapes: Sequence[tuple[int, ...]]
    """For each output, the results of `sizes` that are its dimensions."""
    work: SizeProgram
    """For profiles: the `WORK` of each call in turn."""
