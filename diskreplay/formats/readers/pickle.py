"""Pickles, plain or compressed with gzip. They are loaded whole, and none of their code is run."""

import gzip
import io
from collections.abc import Iterator
from pathlib import Path

from diskreplay.errors import InvalidInput
from diskreplay.formats.arrays import unpickler
from diskreplay.formats.arrays.memory import GZIP_SIGNATURE, is_gzip, loadable_size
from diskreplay.formats.ingest.key_roles import PICKLE_ADVICE
from diskreplay.formats.ingest.table import Job, Table
from diskreplay.formats.objects.tables import tables_of

SUFFIXES = (".pkl", ".pickle", ".pkl.gz", ".pickle.gz")


def recognises(path: Path, head: bytes) -> bool:
    if head.startswith(GZIP_SIGNATURE):
        with gzip.open(path) as file:
            head = file.read(2)
    if head[:1] == b"\x80":
        return head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")
    # Protocols 0 and 1 have no signature.
    return head.startswith((b"(", b"]", b"}", b"c")) and path.name.lower().endswith(SUFFIXES)


def read(path: Path, job: Job) -> Iterator[Table]:
    if not job.allow_pickle:
        raise InvalidInput(f"it is a pickle. {PICKLE_ADVICE}")
    size = loadable_size("a pickle", path, unpickler.MEMORY_PER_BYTE)
    with path.open("rb") as raw:
        file: io.BufferedReader = io.BufferedReader(gzip.GzipFile(fileobj=raw)) if is_gzip(path) else raw
        objects = [unpickler.load(file, size)]
        while file.peek(1):  # a recorder may append a pickle for each episode or step
            objects.append(unpickler.load(file, size))
    if len(objects) > 1:
        job.assume("the pickles that follow each other in the file are the elements of one list")
    yield from tables_of(objects if len(objects) > 1 else objects[0], "pickle", job)
