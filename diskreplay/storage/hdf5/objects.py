"""The HDF5 structures that show a store's rows to other programs. They are written here and never read.

libhdf5 changes its structures in place, so a crash can leave them half done. These are made whole in memory instead,
and take effect when the superblock points to them. They are the oldest forms in the HDF5 File Format Specification
that will do (superblock 0, object header 1, B-tree 1), which HDF5 1.8 and later read.
"""

from collections.abc import Mapping
from struct import pack

import numpy as np

from diskreplay.storage.manifest import Field

_NOWHERE = 2**64 - 1
_FANOUT = 64
"""Children of a B-tree node. Superblock 0 implies this number."""
_DATASPACE, _LINK_INFO, _DATATYPE, _FILL_VALUE, _LINK, _LAYOUT, _GROUP_INFO = 1, 2, 3, 5, 6, 8, 10


def superblock(root: int, end: int) -> bytes:
    """The first 96 bytes of a file of `end` bytes."""
    versions_and_sizes = pack("<5xBBxHH4x", 8, 8, 4, 16)
    return b"\x89HDF\r\n\x1a\n" + versions_and_sizes + pack("<6Q24x", 0, _NOWHERE, end, _NOWHERE, 0, root)


class Objects:
    """Collects the bytes that will lie at `offset` in the file. Each method adds an object and returns its address."""

    def __init__(self, offset: int):
        self._offset = offset
        self.content = bytearray()

    def group(self, members: Mapping[str, int]) -> int:
        links = [(_LINK, pack(f"<BxB{len(name)}sQ", 1, len(name), name.encode(), at)) for name, at in members.items()]
        return self._header((_LINK_INFO, pack("<2x2Q", _NOWHERE, _NOWHERE)), (_GROUP_INFO, bytes(2)), *links)

    def text(self, content: bytes) -> int:
        return self._scalar(pack("<BB2xI", 0x13, 1, len(content)), self._add(content), len(content))

    def flag(self, address: int) -> int:
        """A boolean whose value is the byte at `address`."""
        return self._scalar(_datatype(np.dtype(bool)), address, 1)

    def array(self, row: Field, length: int, chunk: int, firsts: np.ndarray, addresses: np.ndarray) -> int:
        """A dataset whose chunks of `chunk` rows start at the rows `firsts`. Rows in none of them read as zeros."""
        sizes = chunk, *row.shape, row.dtype.itemsize
        keys = np.zeros((len(firsts) + 1, 1 + len(sizes)), "<u8")  # a chunk's bytes, then where in the dataset it is
        keys[:-1, 0] = chunk * row.nbytes
        keys[:, 1] = np.append(firsts, firsts[-1] + chunk)
        layout = pack(f"<3BQ{len(sizes)}I", 3, 2, len(sizes), self._tree(keys, addresses), *sizes)
        return self._dataset((length, *row.shape), _datatype(row.dtype), layout)

    def _tree(self, keys: np.ndarray, children: np.ndarray, level: int = 0) -> int:
        """Add one level of a B-tree, then those above it. A child lies between the key before and the key after."""
        size = 24 + (_FANOUT + 1) * keys[0].nbytes + _FANOUT * 8  # of a node: its head, its keys and its children
        starts = range(0, len(children), _FANOUT)
        nodes = self._offset + len(self.content) + size * np.arange(len(starts))
        siblings = [_NOWHERE, *nodes.tolist(), _NOWHERE]
        entries = np.column_stack([keys[:-1], children.astype("<u8")])
        for number, start in enumerate(starts):
            own = entries[start : start + _FANOUT]
            head = pack("<4sBBH2Q", b"TREE", 1, level, len(own), siblings[number], siblings[number + 2])
            self._add((head + own.tobytes() + keys[start + len(own)].tobytes()).ljust(size, b"\0"))
        if len(nodes) == 1:
            return int(nodes[0])
        return self._tree(keys[[*starts, -1]], nodes, level + 1)

    def _scalar(self, datatype: bytes, address: int, size: int) -> int:
        return self._dataset((), datatype, pack("<2B2Q", 3, 1, address, size))

    def _dataset(self, shape: tuple[int, ...], datatype: bytes, layout: bytes) -> int:
        dataspace = pack(f"<2B6x{len(shape)}Q", 1, len(shape), *shape)
        zeros = pack("<4B4x", 2, 2, 2, 1)
        return self._header((_DATASPACE, dataspace), (_DATATYPE, datatype), (_FILL_VALUE, zeros), (_LAYOUT, layout))

    def _header(self, *messages: tuple[int, bytes]) -> int:
        body = b"".join(pack("<2H4x", kind, len(_padded(content))) + _padded(content) for kind, content in messages)
        return self._add(pack("<BxH2I4x", 1, len(messages), 1, len(body)) + body)

    def _add(self, content: bytes) -> int:
        address = self._offset + len(self.content)
        self.content += _padded(content)
        return address


def _datatype(dtype: np.dtype) -> bytes:
    """Booleans and complex numbers are spelled as h5py does: an enum of FALSE and TRUE, and a pair of r and i."""
    size = dtype.itemsize
    bits = 8 * size
    if dtype.kind == "b":
        return pack("<BHxI", 0x18, 2, size) + _datatype(np.dtype(np.int8)) + pack("8s8s2B", b"FALSE", b"TRUE", 0, 1)
    if dtype.kind == "c":
        half = _datatype(np.finfo(dtype).dtype)
        members = pack("<8sI28x", b"r", 0) + half + pack("<8sI28x", b"i", size // 2) + half
        return pack("<BHxI", 0x16, 2, size) + members
    if dtype.kind == "f":
        exponent = np.finfo(dtype).nexp
        mantissa = np.finfo(dtype).nmant
        properties = pack("<2H4BI", 0, bits, mantissa, exponent, 0, mantissa, 2 ** (exponent - 1) - 1)
        return pack("<3BxI", 0x11, 0x20, bits - 1, size) + properties
    return pack("<2B2xI2H", 0x10, 8 * (dtype.kind == "i"), size, 0, bits)


def _padded(content: bytes) -> bytes:
    return content + bytes(-len(content) % 8)
