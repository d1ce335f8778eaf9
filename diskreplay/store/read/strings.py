"""Text fields on their way out: from the hashes in their rows to strings."""

from collections import defaultdict

import numpy as np

from diskreplay.block import portions
from diskreplay.storage import records as r
from diskreplay.storage import run_text
from diskreplay.storage.manifest import space_of
from diskreplay.store.read.episode_info import read_run_texts, string_array
from diskreplay.store.read.overlays import StagedValues
from diskreplay.store.read.rows import Rows, damaged_index
from diskreplay.tree import Key

_MOST_KNOWN = 1 << 12
_LONGEST_KNOWN = 1 << 12
_RUNS_AT_ONCE = 64


def read_strings(rows: Rows, key: Key, values: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    """Return the strings of a text field's `values`, which were read at `addresses`."""
    hashes, firsts, which = np.unique(values.view(np.uint64).ravel(), return_index=True, return_inverse=True)
    tables = [{0: ""}, rows.known_strings, rows.edits.strings()]
    tables += [buffer.strings.by_hash for buffer in rows.staged]
    tables += [edit.strings.by_hash for edit in rows.staged_edits if isinstance(edit, StagedValues)]
    found = {number: table[number] for table in tables for number in hashes.tolist() if number in table}

    missing = [position for position, number in enumerate(hashes.tolist()) if number not in found]
    if missing:
        per_row = values.size // addresses.size
        find_runs = _runs_of_steps if space_of(key) == "steps" else _runs_of_observations
        listed = _listed_by_runs(rows, hashes[missing], find_runs(rows, addresses.ravel()[firsts[missing] // per_row]))
        found |= listed
        if len(rows.known_strings) > _MOST_KNOWN:
            rows.known_strings.clear()
        rows.known_strings |= {number: string for number, string in listed.items() if len(string) <= _LONGEST_KNOWN}
    return string_array([found[number] for number in hashes.tolist()])[which].reshape(values.shape)


def _spans_at(rows: Rows, start: str, addresses: np.ndarray) -> np.ndarray:
    spans = np.sort(rows.spans, order=start)
    return spans[spans[start].searchsorted(addresses, "right") - 1]


def _runs_of_steps(rows: Rows, addresses: np.ndarray) -> np.ndarray:
    spans = _spans_at(rows, "step_start", addresses)
    numbers = rows.scan(r.WORDS, addresses) >> 2
    run_addresses = numbers + spans["run_offset"]
    if ((run_addresses < spans["run_start"]) | (run_addresses >= spans["run_stop"])).any():
        raise damaged_index(rows)
    return spans["part"] << r.RUN_BITS | numbers


def _runs_of_observations(rows: Rows, addresses: np.ndarray) -> np.ndarray:
    """Nothing leads from an observation to its run, so bisect for the last run that starts at or before it."""
    spans = _spans_at(rows, "observation_start", addresses)
    wanted = addresses - spans["observation_offset"]
    low, high = spans["run_start"], spans["run_stop"]
    while (high - low > 1).any():
        middle = (low + high) // 2
        records = rows.scan(r.RUNS, middle)
        has_started = records[:, r.START] + records[:, r.SHIFT] <= wanted
        low, high = np.where(has_started, middle, low), np.where(has_started, high, middle)
    return spans["part"] << r.RUN_BITS | low - spans["run_offset"]


def _listed_by_runs(rows: Rows, hashes: np.ndarray, holders: np.ndarray) -> dict[int, str]:
    """Look each hash up in the text of the run that holds it."""
    by_run = defaultdict(list)
    for run, number in zip(holders.tolist(), hashes.tolist(), strict=True):
        by_run[run].append(number)

    found: dict[int, str] = {}
    for some in portions(np.array(sorted(by_run)), _RUNS_AT_ONCE):
        texts, which = read_run_texts(rows, some)
        for run, position in zip(some.tolist(), which.tolist(), strict=True):
            try:
                found |= run_text.strings_in(texts[position], by_run[run])
            except (ValueError, TypeError, KeyError):
                raise damaged_index(rows) from None
    return found
