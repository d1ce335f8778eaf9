"""Actions that were saved as words, such as "left" and "right", which are stored as numbers."""

import re
import unicodedata

import numpy as np

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays.lazy import Array, as_text, chunks_of, mapped
from diskreplay.formats.ingest.table import Job

LABELS = "action_labels"
"""The store attribute that lists the words, in the order of their numbers."""
MAX_LABELS = 1000
_LABEL = re.compile(r"""[^\W\d][\w +-]*|[(\[].*['"][^\W\d][^'"]*['"].*[)\]]""")


def _normal(text: str) -> str:
    """Give one spelling to words that look the same, such as the two ways to write an accent."""
    return unicodedata.normalize("NFKC", text).strip()


def is_label(text: str) -> bool:
    """Whether this is a few words, or a tuple with a word in it: not a number, a file name, an array or a gap."""
    text = _normal(text)
    if text.lower() in ("n/a", "na", "nan", "null", "inf"):
        return False
    return len(text) <= 100 and bool(_LABEL.fullmatch(text))


def numbered(name: str, array: Array, job: Job) -> Array | None:
    """Return each word's number, or None if the text is not made of a few distinct words.

    A word keeps its number across files and across imports into one store. New words are numbered in sorted order.
    """
    found: set[str] = set()
    for chunk in chunks_of(array, 1 << 14):
        found.update(map(_normal, set(as_text(chunk).ravel().tolist())))
        if len(found) > MAX_LABELS or not all(map(is_label, found)):
            return None
    if job.store_attrs is not None and LABELS not in job.store_attrs:
        raise InvalidInput(
            f"{name} holds words, and the store holds actions that are numbers with no words attached. "
            "Replace the words with the store's numbers, or use another store."
        )
    known = job.updated_attrs.get(LABELS) or (job.store_attrs or {}).get(LABELS, [])
    labels = [*known, *sorted(found.difference(known))]
    if len({label.lower() for label in labels}) < len(labels):
        raise InvalidInput(
            f"{name} has words that differ only in letter case, among {', '.join(labels[:40])}. Spell each one way."
        )
    job.updated_attrs[LABELS] = job.attrs[LABELS] = labels
    numbers = {label: number for number, label in enumerate(labels)}
    shown = ", ".join(f"{label} = {number}" for number, label in enumerate(labels[:20]))
    job.assume(f"the words in {name} are numbered as the attribute {LABELS} lists them: {shown}")

    def look_up(rows: np.ndarray) -> np.ndarray:
        words = as_text(rows).ravel().tolist()
        number_of = {word: numbers[_normal(word)] for word in set(words)}
        return np.array([number_of[word] for word in words], np.int64).reshape(rows.shape)

    return mapped(array, look_up, array.shape[1:], np.int64)
