"""Content hashes at the speed of memory: XXH3-128 of each piece of 2 MiB, and then of those digests in order."""

import os
import threading
from collections.abc import Callable, Iterable
from itertools import product
from typing import TypeAlias

from xxhash import xxh3_128, xxh3_128_digest, xxh3_128_hexdigest

from ort_host._process.interruptions import ignoring
from ort_host._process.mappings import HUGE_PAGE, FileMapping
from ort_host._process.threads import default_thread_count

PIECE = HUGE_PAGE

_READ_BYTES = PIECE // 8  # So much stays in the cache until it is hashed.
_PIECES_A_THREAD = 4
_MOST_THREADS = 8

_Share: TypeAlias = Callable[[range], list[bytes]]


def digest_of_pieces(pieces: Iterable[bytes | memoryview]) -> str:
    return xxh3_128_hexdigest(b"".join(map(xxh3_128_digest, pieces)))


def digest(data: bytes | memoryview) -> str:
    view = memoryview(data)
    return digest_of_pieces(view[start : start + PIECE] for start in range(0, len(view), PIECE))


def file_digest(path: str) -> str:
    """It reads the file, because a mapping would kill the process if the file were cut short."""
    size = os.path.getsize(path)

    def share(starts: range) -> list[bytes]:
        buffer, pieces = memoryview(bytearray(min(size, _READ_BYTES))), [xxh3_128() for _ in starts]
        with open(path, "rb") as file:
            file.seek(starts.start)
            for piece, _ in product(pieces, range(PIECE // _READ_BYTES)):
                piece.update(buffer[: file.readinto(buffer)])
        return [piece.digest() for piece in pieces]

    return _in_threads(share, size)


def mapping_digest(mapping: FileMapping) -> str:
    """It leaves none of the mapping resident."""

    def share(starts: range) -> list[bytes]:
        digests = []
        for start in starts:
            digests.append(xxh3_128_digest(memoryview(mapping)[start : start + PIECE]))
            mapping.evict(start, PIECE)
        return digests

    return _in_threads(share, len(mapping))


def _in_threads(share: _Share, size: int) -> str:
    starts = range(0, size, PIECE)
    count = min(len(starts) // _PIECES_A_THREAD, _MOST_THREADS)
    count = min(count, default_thread_count()) if count > 1 else 1
    shares = [starts[len(starts) * index // count : len(starts) * (index + 1) // count] for index in range(count)]
    done: dict[range, list[bytes]] = {}

    def assist(own: range) -> None:
        with ignoring(OSError):
            done[own] = share(own)

    helpers = []
    for own in shares[1:]:
        with ignoring(RuntimeError):  # The caller does whatever a helper could not.
            helper = threading.Thread(target=assist, args=(own,), name="ort-host-digest")
            helper.start()
            helpers.append(helper)
    done[shares[0]] = share(shares[0])
    for helper in helpers:
        helper.join()
    return xxh3_128_hexdigest(b"".join(piece for own in shares for piece in done.get(own) or share(own)))
