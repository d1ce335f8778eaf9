"""Mapping files into memory: what may be mapped, ranges with files side by side, and which pages come next."""

import ctypes
import mmap
import os
import resource
import sys
import weakref
from collections.abc import Hashable
from contextlib import suppress

import numpy as np

from diskreplay.block import portions

PAGE = mmap.PAGESIZE
MAX_MAPS = 32_768
"""Of the 65,530 that Linux allows a process."""
MAX_BYTES = 8 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
"""A larger range would seldom be cached, and its page tables, a 512th of its size, would crowd out the cache."""

_NETWORK_FILE_SYSTEMS = {
    0x6969: "NFS",
    0x65735546: "FUSE",
    0x517B: "SMB",
    0xFE534D42: "SMB2",
    0xFF534D42: "CIFS",
    0x01021997: "9P",
    0x5346414F: "OpenAFS",
    0x6B414653: "AFS",
    0x00C36400: "Ceph",
    0x0BD00BD0: "Lustre",
    0x47504653: "GPFS",
    0x19830326: "BeeGFS",
}
"""By the number that Linux's `statfs` gives them."""
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_PAGEOUT = 21
_MADV_POPULATE_READ = 22
_LONGEST_PREFETCH = 128 << 10
"""Linux cuts a longer request short, unless the disk is set up to read further ahead."""
_PROCESS_MADVISE = 440
_MAX_VECTORS = 1024

_maps: set[Hashable] = set()
"""A token for each map of a file that the process has."""
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def is_on_network(path: str | os.PathLike[str]) -> bool:
    """Whether another host can take a mapped file away, so that touching it would kill this process with SIGBUS.

    A user who knows that no other host changes the store can set DISKREPLAY_MAP_NETWORK=1 to map it anyway.
    """
    if sys.platform != "linux" or os.environ.get("DISKREPLAY_MAP_NETWORK") == "1":
        return False
    status = (ctypes.c_ulong * 32)()  # a struct statfs, which starts with the type
    return _libc.statfs(os.fsencode(path), status) == 0 and status[0] & 0xFFFFFFFF in _NETWORK_FILE_SYSTEMS


def fits_well_in_ram(size: int) -> bool:
    """Whether so many bytes of images are likely to stay cached. Those that do not are read faster without a map."""
    return size <= MAX_BYTES // 16  # half the RAM


def can_spare_addresses(size: int) -> bool:
    """Whether one array may take so much address space. Under `ulimit -v`, most is left to the program."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return size <= (1 << 42 if limit == resource.RLIM_INFINITY else limit // 8)


class Reservation:
    """Addresses that hold zeros until a file is mapped over them. They last as long as `bytes` does.

    Making one, and `place`, raise `OSError` if the system refuses.
    """

    def __init__(self, size: int, writable: bool = False):
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        self.bytes = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE, protection), np.uint8)
        self.address = self.bytes.ctypes.data
        self._own_maps: set[Hashable] = set()
        weakref.finalize(self, _maps.difference_update, self._own_maps)

    def place(self, name: Hashable, start: int, size: int, descriptor: int, offset: int) -> None:
        """Map a file at byte `start`. `name` tells the map from others here. The descriptor need not stay open."""
        if len(_maps) >= MAX_MAPS:
            raise OSError("the process has too many maps")
        try:
            self._map(start, size, mmap.MAP_SHARED, descriptor, offset)
        except OSError:
            self.clear(name, start, size)  # a failed call may have left the range with no map at all
            raise
        _libc.madvise(self.address + start, size, mmap.MADV_RANDOM)  # else a fault reads hundreds of KiB around it
        self._own_maps.add((self.address, name))
        _maps.add((self.address, name))

    def clear(self, name: Hashable, start: int, size: int) -> None:
        """Turn whole pages back into zeros."""
        self._map(start, size, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
        self._own_maps.discard((self.address, name))
        _maps.discard((self.address, name))

    def prefetch(self, starts: np.ndarray, sizes: np.ndarray) -> None:
        """Start reading these byte ranges from disk, all at once, without waiting for them."""
        prefetch_ranges(self.address + starts, sizes)

    def load(self, starts: np.ndarray, sizes: np.ndarray) -> None:
        """Read these byte ranges and, on Linux, wait until they can be touched without a fault."""
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            for first in range(start, start + size, _LONGEST_PREFETCH):
                self._advise(first, min(start + size - first, _LONGEST_PREFETCH), mmap.MADV_WILLNEED)
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            self._advise(start, size, _MADV_POPULATE_READ)

    def unload(self, starts: np.ndarray, sizes: np.ndarray) -> None:
        """Take byte ranges of mapped files out of the process's memory, and out of the page cache.

        A cache that filled up with them would drop pages that are in use. Those at a range's ends may be, and so may
        those that another process has mapped, and they stay.
        """
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            if size > 4 * PAGE:
                self._advise(start + 2 * PAGE, size - 4 * PAGE, _MADV_PAGEOUT)
            self._advise(start, size, mmap.MADV_DONTNEED)

    def _advise(self, start: int, size: int, advice: int) -> None:
        """A system that does not know the advice refuses it, which does no harm."""
        _libc.madvise(self.address + start // PAGE * PAGE, size + start % PAGE, advice)

    def _map(self, start: int, size: int, flags: int, descriptor: int, offset: int) -> None:
        assert 0 <= start < start + size <= len(self.bytes)
        address = self.address + start
        if _libc.mmap(address, size, mmap.PROT_READ, flags | _MAP_FIXED, descriptor, offset) == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def prefetch_ranges(pointers: np.ndarray, sizes: np.ndarray) -> None:
    """`Reservation.prefetch` for ranges of any maps."""
    vectors = np.empty((len(pointers), 2), np.int64)
    vectors[:, 0] = pointers - pointers % PAGE
    vectors[:, 1] = sizes + pointers % PAGE
    if not _advise_many(vectors):
        for address, size in vectors.tolist():
            _libc.madvise(address, size, mmap.MADV_WILLNEED)


def _advise_many(vectors: np.ndarray) -> bool:
    """One system call for up to 1,024 ranges, where the system has it and allows it."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError), open(os.pidfd_open(os.getpid()), "rb", 0) as process:
            for some in portions(vectors, _MAX_VECTORS):
                arguments = _PROCESS_MADVISE, process.fileno(), some.ctypes.data, len(some), mmap.MADV_WILLNEED, 0
                if _libc.syscall(*map(ctypes.c_long, arguments)) < 0:
                    return False
            return True
    return False
