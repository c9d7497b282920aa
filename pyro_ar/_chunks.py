"""How much work goes in a chunk."""

import functools

import numpy as np

CELLS = 2**21  # numbers in a chunk's widest array
COST = 2**31  # multiply-adds in a chunk


def chunk_size(width: int, cost: int = 0) -> int:
    """How many rows, draws or steps to work on at once: at least one.

    A chunk should be large, so that the calls into torch take a small share of its time. Two things
    bound it. Its arrays stay near 10 MB each, so that memory does not grow with the data. And its
    arithmetic takes a fraction of a second, since Ctrl-C has to wait for a kernel to return.

    Args:
        width: The numbers that one row takes in the widest array of the work.
        cost: The multiply-adds that one row takes, if they are many more than its width.
    """
    by_memory = CELLS // max(width, 1)
    by_time = COST // max(cost, 1)
    return max(min(by_memory, by_time), 1)


@functools.cache
def reuse_freed_memory() -> None:
    """Let one chunk's arrays take the memory that the last one's have freed.

    glibc hands free memory back to the system once it exceeds twice the largest block that was ever
    freed, counting blocks of up to 32 MB. Faulting it in again for each chunk can take as long as
    the work. A block that is never written to costs nothing, with any allocator.
    """
    np.empty(31 * 2**20, np.uint8)
