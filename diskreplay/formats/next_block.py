"""Read the next block on another thread while the caller writes this one."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def read_ahead(blocks: Iterator[T]) -> Iterator[T]:
    """Yield the same blocks. The first is read on this thread, and an error is raised where its block would be."""
    block = next(blocks, None)
    with ThreadPoolExecutor(1, "diskreplay read-ahead") as pool:
        while block is not None:
            coming = pool.submit(next, blocks, None)
            yield block
            block = coming.result()
