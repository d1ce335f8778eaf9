"""Reading rows that are not mapped: a system call for each stretch of neighbours, on several cores if that pays."""

import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from diskreplay.errors import CorruptStore
from diskreplay.storage import threads, zstd
from diskreplay.storage.backend import WIDE, damaged
from diskreplay.storage.locks import Descriptor
from diskreplay.storage.stretches import ABSENT, CODED, RAW, Locator, Stretches, groups, jumps

_MOST_TARGETS = 1024
"""What one `preadv` takes."""
_PORTION_BYTES = 512 << 10
"""About this much is decoded in one call, and is still in the processor's cache when it is copied to its place."""
_FRAME_COST = 24
"""Decoding takes about as long for a byte of a frame that shrank as copying this many bytes."""


def fetch(locator: Locator, addresses: np.ndarray, out: np.ndarray, cold: bool) -> None:
    """Fill a row of `out` for each address. A repeated row is read once. `cold`: announce them all first."""
    content, width = out.reshape(-1).view(np.uint8).data, locator.width
    for kind, places, homes in locator.by_kind(addresses):
        if kind == ABSENT:
            out[places] = 0
        elif kind == RAW and width < WIDE:  # finding a narrow row's repeats does not pay
            for stretches in locator.locate(addresses[places], homes, kind, cold):
                _read_into(content, width, stretches, places)
        else:
            order = (own := addresses[places]).argsort(kind="stable")
            own, places = own[order], places[order]
            firsts, stops = groups(own[1:] != own[:-1])
            numbers = np.arange(len(firsts)).repeat(stops - firsts)
            for stretches in locator.locate(own[firsts], homes[order[firsts]], kind, cold):
                if kind == CODED:
                    _decode_into(content, width, stretches, places, numbers)
                else:
                    _read_into(content, width, stretches, places[firsts])
            if kind == RAW and len(firsts) < len(own):
                _copy(content, width, places[firsts][numbers], places)


def _read_into(content: memoryview, width: int, stretches: Stretches, places: np.ndarray) -> None:
    """Straight into the result, with a target for each run of places."""
    files, paths, offsets, sizes, edges, _ = stretches
    places, cuts = places[edges[0] : edges[-1]], np.array(edges) - edges[0]
    breaks = jumps(places)
    breaks[cuts[1:-1] - 1] = True
    starts, stops = groups(breaks)
    bounds = (places[starts] * width).tolist(), ((places[stops - 1] + 1) * width).tolist()
    views, shares = list(map(content.__getitem__, map(slice, *bounds))), starts.searchsorted(cuts).tolist()
    targets = map(views.__getitem__, map(slice, shares, shares[1:]))
    threads.share(_read, list(zip(files, paths, offsets, sizes, targets, strict=True)), sum(sizes))


def _read(file: Descriptor, path: str, offset: int, size: int, targets: list[memoryview]) -> None:
    """A call may read less than it is asked to. Only one that reads nothing has met the file's end."""
    if len(targets) <= _MOST_TARGETS and os.preadv(file.number, targets, offset) == size:
        return
    for target in targets:
        while len(target):
            if not (done := os.preadv(file.number, [target], offset)):
                raise damaged(path, "is short")
            target, offset = target[done:], offset + done


def _copy(content: memoryview, width: int, sources: np.ndarray, targets: np.ndarray) -> None:
    sources, targets = sources[apart := sources != targets], targets[apart]
    starts, stops = groups(jumps(sources) | jumps(targets))
    for source, target, size in (np.array([sources[starts], targets[starts], stops - starts]).T * width).tolist():
        content[target : target + size] = content[source : source + size]


def _decode_into(
    content: memoryview, width: int, stretches: Stretches, places: np.ndarray, numbers: np.ndarray
) -> None:
    """`numbers` do not go down, and say for each of `places` which of the located rows it gets."""
    files, paths, offsets, sizes, edges, lengths = stretches

    def decoded(first: int, stop: int) -> Sequence[Any]:
        some, own = slice(first, stop), slice(edges[first] - edges[0], edges[stop] - edges[0])
        frames = b"".join(map(os.pread, [file.number for file in files[some]], sizes[some], offsets[some]))
        return zstd.decode(paths[first], frames, lengths[own], width)

    def fill(first: int, stop: int) -> None:
        try:
            rows, low, high = decoded(first, stop), edges[first], edges[stop]
        except CorruptStore:
            for alone in range(first, stop):  # to name the right file
                decoded(alone, alone + 1)
            raise
        some = slice(*numbers.searchsorted([low, high]).tolist())
        for place, number in zip((places[some] * width).tolist(), (numbers[some] - low).tolist(), strict=True):
            content[place : place + width] = rows[number]

    size = len(lengths) * width
    work = size + _FRAME_COST * int(lengths.sum(where=lengths < width))
    cores = threads.count_for(work)
    portions = min(cores * -(-size // (cores * _PORTION_BYTES)), len(files))
    threads.share(fill, list(pairwise(len(files) * n // portions for n in range(portions + 1))), work)
