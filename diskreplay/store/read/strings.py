"""Text extras on their way out: from the hashes in their rows to strings."""

from collections import defaultdict

import numpy as np

from diskreplay.storage import records as r
from diskreplay.storage import run_text
from diskreplay.store.read.episode_info import read_run_texts, string_array
from diskreplay.store.read.overlays import StagedValues
from diskreplay.store.read.rows import Rows, damaged_index

_MOST_KNOWN = 1 << 12
_LONGEST_KNOWN = 1 << 12
_RUNS_AT_ONCE = 64


def read_strings(rows: Rows, values: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    """Return the strings of a text extra's `values`, which were read at `addresses`."""
    hashes, firsts, which = np.unique(values.view(np.uint64).ravel(), return_index=True, return_inverse=True)
    tables = [{0: ""}, rows.known_strings, rows.edits.strings()]
    tables += [buffer.strings.by_hash for buffer in rows.staged]
    tables += [edit.strings.by_hash for edit in rows.staged_edits if isinstance(edit, StagedValues)]
    found = {number: table[number] for table in tables for number in hashes.tolist() if number in table}

    missing = [position for position, number in enumerate(hashes.tolist()) if number not in found]
    if missing:
        per_row = values.size // addresses.size
        listed = _listed_by_runs(rows, hashes[missing], addresses.ravel()[firsts[missing] // per_row])
        found |= listed
        if len(rows.known_strings) > _MOST_KNOWN:
            rows.known_strings.clear()
        rows.known_strings |= {number: string for number, string in listed.items() if len(string) <= _LONGEST_KNOWN}
    return string_array([found[number] for number in hashes.tolist()])[which].reshape(values.shape)


def _listed_by_runs(rows: Rows, hashes: np.ndarray, addresses: np.ndarray) -> dict[int, str]:
    """Look each hash up in the text of the run that holds the step at its address."""
    spans = np.sort(rows.spans, order="step_start")
    spans = spans[spans["step_start"].searchsorted(addresses, "right") - 1]
    numbers = rows.scan(r.WORDS, addresses) >> 2
    run_addresses = numbers + spans["run_offset"]
    if ((run_addresses < spans["run_start"]) | (run_addresses >= spans["run_stop"])).any():
        raise damaged_index(rows)
    by_run = defaultdict(list)
    for run, number in zip((spans["part"] << r.RUN_BITS | numbers).tolist(), hashes.tolist(), strict=True):
        by_run[run].append(number)

    found: dict[int, str] = {}
    runs = np.array(sorted(by_run))
    for first in range(0, len(runs), _RUNS_AT_ONCE):
        some = runs[first : first + _RUNS_AT_ONCE]
        texts, which = read_run_texts(rows, some)
        for run, position in zip(some.tolist(), which.tolist(), strict=True):
            try:
                found |= run_text.strings_in(texts[position], by_run[run])
            except (ValueError, TypeError, KeyError):
                raise damaged_index(rows) from None
    return found
