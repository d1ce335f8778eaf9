"""Text extras on their way out: from the hashes in their rows to strings."""

import numpy as np

from diskreplay.storage import records as r
from diskreplay.storage import run_text
from diskreplay.store.read.episode_info import read_run_texts, string_array
from diskreplay.store.read.overlays import StagedValues
from diskreplay.store.read.rows import Rows, damaged_index

_MOST_KNOWN = 1 << 16
_MOST_CHARACTERS = 1 << 24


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
        listed = _listed_by_runs(rows, addresses.ravel()[firsts[missing] // per_row])
        if not listed.keys() >= set(hashes[missing].tolist()):
            raise damaged_index(rows)
        found |= listed
        _remember(rows, listed)
    return string_array([found[number] for number in hashes.tolist()])[which].reshape(values.shape)


def _listed_by_runs(rows: Rows, addresses: np.ndarray) -> dict[int, str]:
    """The strings of the runs that hold these steps, by their hashes."""
    spans = np.sort(rows.spans, order="step_start")
    spans = spans[spans["step_start"].searchsorted(addresses, "right") - 1]
    numbers = rows.scan(r.WORDS, addresses) >> 2
    run_addresses = numbers + spans["run_offset"]
    if ((run_addresses < spans["run_start"]) | (run_addresses >= spans["run_stop"])).any():
        raise damaged_index(rows)
    texts, _ = read_run_texts(rows, np.unique(spans["part"] << r.RUN_BITS | numbers))
    try:
        return {run_text.hash_of(string): string for text in texts for string in run_text.strings_of(text)}
    except (ValueError, TypeError):
        raise damaged_index(rows) from None


def _remember(rows: Rows, strings: dict[int, str]) -> None:
    known = rows.known_strings
    known.update(strings)
    if len(known) > _MOST_KNOWN or sum(map(len, known.values())) > _MOST_CHARACTERS:
        known.clear()
