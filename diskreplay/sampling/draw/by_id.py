"""`steps.locate` as one kernel, for index arrays that are mapped and cached."""

import numpy as np

from diskreplay.compiling import allow_in_kernels, kernel
from diskreplay.sampling.fetch.copying import WIDTH, copy_rows
from diskreplay.searching import last_at_most
from diskreplay.store.read.steps import addresses_as_added, addresses_of_runs, episodes_and_numbers

allow_in_kernels(addresses_as_added, addresses_of_runs, episodes_and_numbers, allocate=True)


@kernel
def locate_mapped(
    spans: np.ndarray, reordered: bool, order: np.ndarray, words: np.ndarray, runs: np.ndarray, packed_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The steps' episodes and their numbers there, given the pointers of three index arrays."""
    first_ids = spans["first_id"]
    span = np.empty(len(packed_ids), np.int64)
    for row in range(len(span)):
        span[row] = last_at_most(first_ids, packed_ids[row])
    addresses = addresses_as_added(spans, span, packed_ids)
    if reordered:
        addresses += _read(order, addresses).view(np.int32)
    entries = _read(words, addresses).view(np.int64)
    records = _read(runs, addresses_of_runs(spans, span, entries)).view(np.int64)
    return episodes_and_numbers(spans, span, addresses, records.reshape(len(span), runs[WIDTH] // 8))


@kernel
def _read(pointers: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    content = np.empty(len(addresses) * pointers[WIDTH], np.uint8)
    copy_rows(pointers, addresses, np.empty_like(addresses), content)
    return content
